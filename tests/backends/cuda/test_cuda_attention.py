"""decode_attention.cu passes the attention cases: on a GPU, or on the host and under sanitizers."""

import re
import shutil
from functools import partial

import numpy as np
import pytest

from ringserve.backends.cuda.choices import Tuning
from ringserve.backends.cuda.nvrtc import SOURCES, CudaLaunch
from tests.backends.cases import attention
from tests.backends.cases.attention import AttentionCases
from tests.backends.cases.scenes import Scene, Sequence, count_tokens
from tests.backends.cuda.emulator import Emulator
from tests.backends.cuda.subjects import interpreter_only, subject_for
from tests.backends.rig import assert_within

slow = partial(pytest.param, marks=pytest.mark.slow)
CUDA = {"cuda_decode": True}
KERNEL = (SOURCES / "decode_attention.cu").read_text()
BARRIERS = list(re.finditer(r"__sync(threads|warp)\(\);  // (.*)|wait_for_copies<.*;", KERNEL))


@pytest.fixture
def launches(monkeypatch):
    seen, run = [], CudaLaunch.__call__
    monkeypatch.setattr(CudaLaunch, "__call__", lambda call: (seen.append(call), run(call)))
    return seen


def decode_over_sinks_and_a_ring(
    cache="bfloat16", dtype="bfloat16", head_size=64, stages=3, capability=90, **scene
):
    """One block walks every segment and several runs of keys; then two blocks share them."""
    scene = {"kv_heads": 1, "sharing": 4, "window": None, "groups": 1} | scene
    scene = Scene(np.random.default_rng(3), cache, head_size=head_size, **scene)
    case = f"CUDA decode attention, heads of {head_size}, {dtype} over {cache}"
    splits = {"programs_per_multiprocessor": 1}
    choices = CUDA | {"tuning": Tuning({case: {"stages": stages}, "decode splits": splits})}
    subject = subject_for(dtype, choices=choices, capability=capability, multiprocessors=1)
    rigs = subject.beside_reference(scene.build, **scene.cache)
    sinks = Sequence(scene, 4)
    ring = Sequence(scene, 400, 270, [sinks])
    steps = [scene.step(sinks.chunk(4))]
    steps += [scene.step(ring.chunk(count)) for count in (80, 80, 80, 80, 6, 1)]
    for step in steps:
        qkv = scene.qkv(count_tokens(step))
        assert_within(*(rig.run(step, qkv=qkv)["y"] for rig in rigs), 0.04)


VARIANTS = [
    {"cache": "fp8", "head_size": 128, "sink_logits": True},
    slow({"head_size": 128, "kv_heads": 2, "sharing": 3, "soft_cap": 2.0, "stages": 2}),
    slow({"cache": "fp8", "capability": 80, "window": 150, "stages": 6}),
    slow({"cache": "float16", "dtype": "float16", "sharing": 16, "uses_rope": False}),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_sinks_and_a_ring(variant, launches):
    decode_over_sinks_and_a_ring(**variant)
    assert launches


@pytest.mark.parametrize("head_size", [slow(64), slow(128)])
class TestAttentionCases(AttentionCases):
    """Formats that the kernel lacks run on Triton, and would only repeat its tests."""

    @pytest.fixture
    def subject(self, head_size, monkeypatch, launches):
        def scene(*args, **fixed):
            return Scene(*args, **fixed | {"head_size": head_size})

        monkeypatch.setattr(attention, "Scene", scene)
        subject = subject_for("bfloat16", choices=CUDA)
        skipped = []

        def need(_, cache):
            if cache not in ("bfloat16", "float16", "fp8"):
                skipped.append(cache)
                pytest.skip("Triton serves this cache")

        monkeypatch.setattr(type(subject), "need", need)
        yield subject
        assert launches or skipped

    test_attention_at_a_head_size = None


@interpreter_only
@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_it_runs_clean_under_a_sanitizer(monkeypatch, sanitizer, variant):
    monkeypatch.setattr(Emulator, "sanitizer", sanitizer)
    decode_over_sinks_and_a_ring(**variant)


@interpreter_only
@pytest.mark.slow
@pytest.mark.parametrize("barrier", BARRIERS, ids=lambda barrier: barrier[2] or "the copies")
def test_without_any_one_barrier_it_fails(monkeypatch, tmp_path, barrier):
    sources = shutil.copytree(SOURCES, tmp_path / "kernels")
    (sources / "decode_attention.cu").write_text(KERNEL.replace(barrier[0], ""))
    monkeypatch.setattr(Emulator, "sources", sources)
    monkeypatch.setattr(Emulator, "sanitizer", "thread")
    with pytest.raises(AssertionError, match="data race" if barrier[2] else "times its bound"):
        decode_over_sinks_and_a_ring()
