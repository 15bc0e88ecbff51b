"""The self-check, its fallbacks, and the choice of a backend."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ringserve import backends
from ringserve.backends.cuda import self_check, startup
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.choices import KernelChoices
from ringserve.backends.cuda.fallback import FallbackBackend
from ringserve.backends.cuda.kernels.launch import Launch
from ringserve.backends.cuda.self_check import CHECKS, Check, find_failure
from ringserve.backends.cuda.startup import DISABLE_VARIABLE, FAST_PATHS, checked_backend
from ringserve.backends.cuda.timing import AttentionLoad, attention_seconds
from ringserve.backends.device import DeviceBackend
from ringserve.backends.torch import TorchBackend
from ringserve.backends.torch.operators import TorchOperators
from ringserve.config import BLOCK_SIZES, StateSpec
from ringserve.errors import StartupError
from tests.backends.cuda.subjects import interpreter_only, open_device
from tests.backends.cuda.tiny import LAYOUT, OPTIONS, Tiny, assert_same

slow = partial(pytest.param, marks=pytest.mark.slow)


def layout(dtype, *head_sizes, block_size=16, latent=0):
    spec = replace(LAYOUT.groups[0], latent_size=latent)
    groups = tuple(replace(spec, head_size=size) for size in head_sizes)
    return replace(LAYOUT, groups=groups, dtype=dtype, block_size=block_size)


BF16 = replace(OPTIONS, dtype="bfloat16", layout=layout("bfloat16", 64), max_tokens=128)
SHORT_CONV = StateSpec(num_layers=10, channels=1024, taps=3, lag=2)
DELTA_NET = replace(SHORT_CONV, taps=4, key_heads=16, value_heads=32, key_size=32, value_size=16)


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """What the timings will find. The fast paths win unless a test says otherwise."""
    times = {"Triton": 2.0, "other": 1.0}

    def timed(options, device, choices, load):
        other = choices.flash_prefill if load.tokens > 1 else choices.cuda_decode
        return times["other" if other else "Triton"]

    monkeypatch.setattr(startup, "attention_seconds", timed)
    return times


def only(monkeypatch, *names):
    """Check these fast paths, or graphs, and nothing else."""
    monkeypatch.setattr(self_check, "CHECKS", {})
    monkeypatch.setenv(DISABLE_VARIABLE, ",".join(set(FAST_PATHS) - set(names)))
    if "graphs" not in names:
        monkeypatch.setattr(startup, "GRAPHS", Check(lambda harness: []))


def disable(monkeypatch, name):
    """Make a kernel, or one phase of it, do nothing."""
    kernel, _, phase = name.partition(" ")
    run = Launch.__call__

    def run_others(launch):
        marks = {"(decode)": "partials", "(block scales)": "x_scales", "(4 bits)": "CODES"}
        own = [mark for mark, key in marks.items() if launch.arguments.get(key) is not None]
        if launch.kernel.fn.__name__ != kernel or phase not in ("", *(own or ["(prefill)"])):
            run(launch)

    monkeypatch.setattr(Launch, "__call__", run_others)


@pytest.mark.parametrize("block_size", [slow(min(BLOCK_SIZES)), max(BLOCK_SIZES)])
def test_the_self_check_passes_at_either_end_of_the_block_sizes(block_size):
    options = replace(BF16, layout=layout("bfloat16", 32, block_size=block_size))
    assert find_failure(options, open_device(), KernelChoices()) is None


def test_the_kernels_that_every_step_needs_pass():
    options = replace(BF16, layout=layout("bfloat16", 32), has_experts=True, has_four_bits=True)
    assert find_failure(options, open_device(), KernelChoices()) is None


@pytest.mark.parametrize("state", [SHORT_CONV, DELTA_NET], ids=["convolution", "DeltaNet"])
def test_the_recurrent_kernels_pass(state):
    options = replace(BF16, layout=replace(BF16.layout, state=state, state_blocks=99))
    check = CHECKS["the recurrent kernels"]
    assert self_check.run_check(check, options, open_device(), KernelChoices()) is None


@pytest.mark.parametrize(
    "options",
    [
        slow(BF16),
        slow(replace(BF16, layout=replace(BF16.layout, state=DELTA_NET, state_blocks=99))),
        slow(replace(BF16, layout=layout("fp8", 128, block_size=128), rotary_sizes=(16,))),
        slow(
            replace(OPTIONS, quantization="int8", layout=layout("int8", 32, 512), has_experts=True)
        ),
        slow(replace(OPTIONS, dtype="float32", layout=layout("float32", 256))),
        slow(replace(BF16, layout=layout("int8", 64, latent=128))),
        slow(replace(BF16, layout=layout("bfloat16", 64, block_size=256))),
    ],
)
def test_sound_kernels_pass(options, caplog):
    backend = checked_backend(options, open_device())
    assert not caplog.records
    assert isinstance(backend, CudaBackend) and "CUDA graphs" in backend.description
    fast = options.dtype == "bfloat16" and not options.layout.groups[0].latent_size
    assert ("CUDA C++ decode" in backend.description) == fast
    assert ("Triton prefill" in backend.description) != fast


SEVERAL = {
    "the experts' kernels": ["select_experts", "sort_by_expert", "grouped_matmul", "sum_experts"],
    "the recurrent kernels": ["causal_conv", "gated_delta_rule"],
    "the sampling kernels": ["adjust_logits", "filter_logits", "sample_rows"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kernel", [(name, kernel) for name in CHECKS for kernel in SEVERAL.get(name, [name])]
)
def test_a_kernel_that_does_nothing_is_the_first_to_be_named(monkeypatch, name, kernel):
    disable(monkeypatch, kernel)
    cache = layout("bfloat16", 32, latent=32 * (name == "head_matmul"))
    if name == "the recurrent kernels":
        cache = replace(cache, state=DELTA_NET, state_blocks=99)
    options = replace(BF16, layout=cache, has_experts=True, has_four_bits=True)
    failure = find_failure(options, open_device(), KernelChoices())
    assert failure.startswith(f"{name} differs")


def test_the_torch_backend_serves_in_place_of_a_wrong_kernel(monkeypatch, caplog):
    disable(monkeypatch, "add_norm_rows")
    backend = checked_backend(OPTIONS, open_device())
    (record,) = caplog.records
    assert record.levelname == "ERROR"
    assert "add_norm_rows differs" in record.message and "FALLING BACK" in record.message
    assert backend.description.startswith("torch") and "add_norm_rows" in backend.description
    assert isinstance(backend, DeviceBackend) and backend.measure_pool(LAYOUT, print) > 0

    tiny, reference = Tiny(backend), Tiny(TorchBackend(OPTIONS))
    first, second = (backend.launch(tiny.batch(ids)) for ids in ([1, 2, 3], [~0]))
    (token,) = reference.run([1, 2, 3])
    assert_same(first().tokens + second().tokens, [token, *reference.run([token.token_id])])


@interpreter_only
def test_the_fallback_keeps_every_tensor_on_its_device(monkeypatch):
    """The meta device, like a GPU, refuses to compute with a tensor that was left on the CPU."""
    seen = []
    monkeypatch.setattr(TorchOperators, "sample", lambda _, logits, cap: seen.append(logits.device))
    device = open_device()
    device.torch_device = torch.device("meta")
    tiny = Tiny(FallbackBackend(OPTIONS, device, "a kernel"))
    tiny.run([1, 2, 3], [4])
    tiny.backend.copy_slots([0], [1])
    tiny.backend.zero_blocks([0])
    assert seen == [device.torch_device]


def refuse(*_, **__):
    raise RuntimeError("NOT_SUPPORTED")


@pytest.mark.parametrize("name", ["scaled_mm", "cuda_decode", "flash_prefill", "dependent_launch"])
def test_triton_serves_in_place_of_a_fast_path_that_fails(monkeypatch, caplog, name):
    device = open_device()
    if name not in startup.wanted_fast_paths(BF16, device):
        pytest.skip("it is not used on this GPU")
    only(monkeypatch, name)
    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    monkeypatch.setattr(Launch, "make_dependent", refuse)
    device.launch_cuda = device.flash_attention = refuse
    backend = checked_backend(replace(BF16, enforce_eager=True), device)
    assert f"{FAST_PATHS[name].description} raised RuntimeError (NOT_SUPPORTED)" in caplog.text
    assert isinstance(backend, CudaBackend) and not getattr(backend.choices, name)
    assert "Triton decode attention, Triton prefill" in backend.description


def test_triton_serves_if_there_is_no_room_to_time_the_other(monkeypatch, caplog):
    only(monkeypatch, "cuda_decode")
    monkeypatch.setattr(startup, "run_check", lambda *_: None)
    monkeypatch.setattr(startup, "attention_seconds", refuse)
    assert "Triton decode" in checked_backend(BF16, open_device()).description
    assert "Timing CUDA C++ decode attention raised RuntimeError" in caplog.text


def test_a_failure_that_ends_the_context_names_the_way_round_it(monkeypatch):
    only(monkeypatch, "cuda_decode")
    device = open_device()
    device.launch_cuda = device.memory = refuse
    with pytest.raises(StartupError, match=f"decode attention.*{DISABLE_VARIABLE}=cuda_decode"):
        checked_backend(BF16, device)
    monkeypatch.setenv(DISABLE_VARIABLE, "cuda")
    with pytest.raises(StartupError, match="'cuda'; choose from"):
        checked_backend(BF16, device)


@pytest.mark.parametrize(
    "flag, other_seconds, head_size, decode",
    [
        ("auto", 1, 64, "CUDA C++"),
        ("auto", 3, 64, "Triton"),
        ("cuda", 3, 64, "CUDA C++"),
        ("triton", 1, 64, "Triton"),
        ("cuda", 1, 96, "Triton"),
    ],
)
def test_the_faster_kernel_serves_unless_the_flag_chooses(
    monkeypatch, caplog, seconds, flag, other_seconds, head_size, decode
):
    only(monkeypatch, "cuda_decode", "flash_prefill")
    monkeypatch.setattr(startup, "run_check", lambda *_: None)
    seconds["other"], device = other_seconds, open_device()
    options = replace(BF16, attention_backend=flag, layout=layout("bfloat16", head_size))
    prefill = device.flash_name if other_seconds < 2 else "Triton"
    description = checked_backend(options, device).description
    assert f"{decode} decode attention, {prefill} prefill" in description
    assert ("heads of 64 or 128" in caplog.text) == (head_size == 96)


@pytest.mark.parametrize("tokens, kernel", [(1, "paged_attention"), (128, "gather_keys")])
def test_a_timing_runs_the_kernel_that_was_chosen(monkeypatch, tokens, kernel):
    names = []
    monkeypatch.setattr(Launch, "__call__", lambda launch: names.append(launch.kernel.fn.__name__))
    load = AttentionLoad(sequences=2, tokens=tokens, window=40, layers=2, passes=1)
    choices = KernelChoices(flash_prefill=True)
    assert attention_seconds(replace(BF16, enforce_eager=True), open_device(), choices, load) > 0
    assert names.count(kernel) == 13 * 2 * (4 if tokens > 1 else 1)  # steps, layers, segments


def test_vllms_attention_backends_are_taken_for_ours(caplog):
    assert backends.resolve_attention_backend("CUDA") == "cuda" and not caplog.text
    assert backends.resolve_attention_backend("TRITON_ATTN") == "triton"
    assert backends.resolve_attention_backend("FLASHINFER") == "auto"
    assert "FLASHINFER is one of vLLM's kernels" in caplog.text
    with pytest.raises(StartupError, match="use auto, triton or cuda"):
        backends.resolve_attention_backend("tirton")


def test_steps_run_eagerly_if_a_graph_replays_wrongly(monkeypatch, caplog):
    only(monkeypatch, "graphs")
    device = open_device()
    device.graph_pool = lambda: lambda calls: calls[0]
    backend = checked_backend(BF16, device)
    assert "CUDA graph replay differs" in caplog.text and "--enforce-eager" in caplog.text
    assert isinstance(backend, CudaBackend) and "eager" in backend.description


@pytest.mark.parametrize(
    "driver, installed, usable, expected, warning",
    [
        (False, True, True, "cpu", ""),
        (True, True, True, "cuda", ""),
        (True, False, True, "cpu", "ringserve[cuda] is not installed"),
        (True, True, False, "cpu", "finds no GPU"),
    ],
)
def test_auto(monkeypatch, caplog, tmp_path, driver, installed, usable, expected, warning):
    monkeypatch.setattr(backends, "_DRIVER_FILES", [tmp_path if driver else tmp_path / "none"])
    monkeypatch.setattr(backends, "find_spec", lambda _: installed)
    monkeypatch.setattr("ringserve.backends.cuda.gpu.has_gpu", lambda: usable)
    assert backends._best_backend.__wrapped__() == expected
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


@interpreter_only
def test_refusals_name_the_remedy(monkeypatch):
    with pytest.raises(StartupError, match="--dtype float16"):
        backends.create_backend("cuda", BF16)
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match=r"no GPU.*--backend cpu"):
        backends.create_backend("cuda", BF16)
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    with pytest.raises(StartupError, match=r"install ringserve\[cuda\]"):
        backends.create_backend("cuda", BF16)
