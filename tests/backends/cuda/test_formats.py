"""What the shared cases lack: FP8 activations, GPUs without FP8, and 64-bit offsets."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ringserve.backends.cuda.interpreter import Interpreter
from ringserve.backends.cuda.kernels import rows, sampling
from ringserve.backends.cuda.kernels.launch import Launch
from ringserve.backends.protocol import HostExpert, QuantizedMatrix
from ringserve.backends.torch.formats import encode_fp8
from ringserve.errors import StartupError
from ringserve.step import LogitsRequest
from tests.backends.cases.experts import Moe
from tests.backends.cases.products import FINITE_CODES, ProductCases, decode, fp8_matrix
from tests.backends.cases.sampling import answer, random_sampling, sampler
from tests.backends.cases.scenes import Scene, Sequence
from tests.backends.cuda.subjects import ON_GPU, open_device, subject_for
from tests.backends.rig import assert_within, normal, plain_step


@pytest.mark.parametrize("scale", [1.0, *np.random.default_rng(0).lognormal(0, 5, 6).tolist()])
@pytest.mark.parametrize("capability", [80, 90])
def test_encoding_is_torchs_at_every_code_and_on_both_sides_of_every_tie(capability, scale):
    values = np.sort(decode(FINITE_CODES)) * np.float32(scale)
    ties = (values[1:] + values[:-1]) / 2
    beside = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
    extremes = np.float32([1e-30, 465 * scale, -1e30, 3e38, -np.inf])
    x = torch.tensor(np.concatenate([values, ties, *beside, extremes]))[None]
    device = open_device(capability=capability)
    codes, scales = device.zeros(x.shape, device.gpu.fp8), device.zeros((1, 1), torch.float32)
    encoding = rows.Encoding(codes, scales, x.shape[1], static_scale=scale)
    device.enqueue([rows.convert(x.to(device.torch_device), None, encoding)])
    device.record_event()()
    assert codes.view(torch.uint8).cpu().equal(encode_fp8(x, scale))


def _name(call):
    return call.kernel.fn.__name__ if isinstance(call, Launch) else call.func.__name__


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "activations, group, width",
    [("dynamic", 256, 256), ("static", 256, 256), ("dynamic", 128, 272), ("dynamic", 48, 100)],
)
def test_w8a8(capability, activations, group, width):
    rng = np.random.default_rng(0)
    scales = rng.uniform(1e-4, 1e-3, (80, -(-width // group))).astype(np.float32)
    matrix = QuantizedMatrix(
        codes=rng.choice(FINITE_CODES, (80, width)),
        **{"scales": scales, "group": group, "activations": activations, "input_scale": 2**-6},
        input_bound=1.5 if group == 48 else None,
    )
    bias, norm = normal(rng, 80), normal(rng, width)

    def build(backend):
        weight, vector = backend.load_linear([matrix], bias), backend.load_vector(norm)

        def forward(ops, rig):
            normed, _ = ops.add_norm(rig.feed(ops, "x", width), None, vector, 1e-5)
            rig.tap(ops, "y", ops.linear(normed, weight))

        return forward

    rigs = subject_for("bfloat16", capability=capability).beside_reference(build)
    for tokens in (1, 70):
        x = normal(rng, tokens, width)
        x[1:2] = 0
        actual, expected = (rig.run(plain_step([0] * tokens), x=x)["y"] for rig in rigs)
        # Unquantised activations would be off by 0.02 of the size on average.
        assert np.abs(actual - expected).mean() < 0.004 * np.abs(expected).mean()
        assert_within(actual, expected, 0.02 * np.abs(expected).max())

    steps = rigs[0].backend.steps
    has_fp8 = open_device(capability=capability).gpu.capability >= 90
    library = "_scaled_mm" if has_fp8 and group == width else "scaled_matmul"
    for tokens, product in ((1, "scaled_matmul"), (70, library)):
        calls = steps.record(steps.shapes.fit([tokens], 0, (16,))).calls
        assert [_name(call) for call in calls[1:-1]] == ["add_norm_rows", product]


def test_a_gpu_without_fp8_widens_weights_and_cache_by_hand():
    subject = subject_for("bfloat16", capability=80)
    ProductCases().test_every_finite_fp8_code_is_exact(subject, "bfloat16")
    scene = Scene(np.random.default_rng(0), "fp8", head_size=32, kv_heads=1)
    step, qkv = scene.step(Sequence(scene, 40).chunk(40)), scene.qkv(40)
    rigs = subject.beside_reference(scene.build, **scene.cache)
    assert_within(*(rig.run(step, qkv=qkv)["y"] for rig in rigs), 0.06)


@pytest.mark.parametrize("activations, group", [("dynamic", 64), ("dynamic", 32), ("static", 64)])
def test_experts_in_w8a8(activations, group):
    subject, rng = subject_for("bfloat16"), np.random.default_rng(0)
    moe = Moe(rng, subject, "fp8", top_k=2)
    moe.activation, moe.x, moe.seen = "silu", *normal(rng, 2, 20, moe.hidden)

    def matrix(outputs, inputs):
        plain = fp8_matrix(rng, outputs, inputs, inputs if group == 64 else group)
        return replace(plain, activations=activations, input_scale=2**-5)

    shapes = {"gate": (64, moe.hidden), "up": (64, moe.hidden), "down": (moe.hidden, 64)}
    moe.experts = [
        HostExpert(**{name: matrix(*shape) for name, shape in shapes.items()}) for _ in moe.experts
    ]
    actual, expected = map(moe.run, subject.beside_reference(moe.build))
    # Unquantised activations would be off by 0.04 of the size on average.
    assert np.abs(actual - expected).mean() < 0.02 * np.abs(expected).mean()

    moe.experts[1] = replace(moe.experts[1], down=normal(rng, moe.hidden, 64))
    with pytest.raises(StartupError, match="quantised in different ways"):
        subject.rig(moe.build)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_sampling_over_many_slices(monkeypatch, seed):
    monkeypatch.setattr(sampling, "_WIDEST_SLICE", 128)
    rng, vocab_size = np.random.default_rng(seed), 600
    logits = normal(rng, 16, vocab_size, scale=(3, 0.3)[seed % 2])
    requests = [
        LogitsRequest(row, random_sampling(rng, vocab_size), logprobs=row % 6) for row in range(16)
    ]
    rigs = subject_for("bfloat16").beside_reference(sampler(vocab_size))
    actual, expected = (
        [(t.token_id, t.rank, [i for i, _ in t.top]) for t in answer(rig, logits, requests)]
        for rig in rigs
    )
    assert actual == expected


def test_offsets_into_the_pool_have_64_bits(monkeypatch):
    """Each layer holds over 2^31 numbers. On the CPU only the pages that are touched exist."""
    if not ON_GPU:
        zeros = Interpreter.zeros

        def untouched(device, shape, dtype):
            if dtype == torch.uint8:
                return torch.from_numpy(np.zeros(shape, np.uint8))
            return zeros(device, shape, dtype)

        monkeypatch.setattr(Interpreter, "zeros", untouched)
    scene = Scene(np.random.default_rng(0), "fp8", head_size=64, kv_heads=1, block_size=16)
    far = (1 << 31) // (2 * 64 * 16)
    rig = subject_for("bfloat16").rig(scene.build, **scene.cache | {"num_blocks": far + 8})
    near, distant, copied = (Sequence(scene, 41) for _ in range(3))
    for i in range(3):
        distant.blocks[i], copied.blocks[i] = far + i, far + 3 + i

    qkv = scene.qkv(40)
    y = rig.run(scene.step(near.chunk(40), distant.chunk(40)), qkv=np.tile(qkv, (2, 1)))["y"]
    assert np.array_equal(y[:40], y[40:])
    rig.backend.copy_slots(range(far * 16, far * 16 + 40), range(far * 16 + 48, far * 16 + 88))
    assert rig.backend.read_blocks(copied.blocks) == rig.backend.read_blocks(near.blocks)
    rig.backend.zero_blocks(distant.blocks)
    assert not any(rig.backend.read_blocks([*distant.blocks, 0, 1, 2]))
    copied.position = 40
    y = rig.run(scene.step(near.chunk(1), copied.chunk(1)), qkv=np.tile(qkv[:1], (2, 1)))["y"]
    assert np.array_equal(y[0], y[1])
