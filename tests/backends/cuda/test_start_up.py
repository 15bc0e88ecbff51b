"""The self-check, its fallbacks, and the choice of a backend."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ringserve import backends
from ringserve.backends.cuda import self_check
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.fallback import FallbackBackend
from ringserve.backends.cuda.kernels.launch import Launch
from ringserve.backends.cuda.self_check import CHECKS, GRAPHS, SCALED_MM, find_failures
from ringserve.backends.cuda.startup import checked_backend
from ringserve.backends.device import DeviceBackend
from ringserve.backends.torch import TorchBackend
from ringserve.backends.torch.operators import TorchOperators
from ringserve.errors import StartupError
from tests.backends.cuda.subjects import interpreter_only, open_device
from tests.backends.cuda.tiny import LAYOUT, OPTIONS, Tiny, assert_same

BF16 = replace(OPTIONS, dtype="bfloat16", layout=replace(LAYOUT, dtype="bfloat16"))
slow = partial(pytest.param, marks=pytest.mark.slow)


def only(monkeypatch, *names):
    monkeypatch.setattr(self_check, "CHECKS", {name: CHECKS[name] for name in names})


def disable(monkeypatch, name):
    """Make a kernel, or one phase of it, do nothing."""
    kernel, _, phase = name.partition(" ")
    run = Launch.__call__

    def run_others(launch):
        marks = {"(decode)": "partials", "(block scales)": "x_scales"}
        own = [mark for mark, key in marks.items() if launch.arguments.get(key) is not None]
        if launch.kernel.fn.__name__ != kernel or phase not in ("", *(own or ["(prefill)"])):
            run(launch)

    monkeypatch.setattr(Launch, "__call__", run_others)


@pytest.mark.parametrize(
    "options",
    [
        BF16,
        slow(replace(BF16, layout=replace(LAYOUT, dtype="fp8", block_size=128), rotary_size=16)),
        slow(replace(OPTIONS, quantization="int8", layout=replace(LAYOUT, dtype="int8"))),
        slow(replace(OPTIONS, dtype="float32", layout=replace(LAYOUT, head_size=256))),
    ],
)
def test_sound_kernels_pass(options, caplog):
    backend = checked_backend(options, open_device())
    assert isinstance(backend, CudaBackend) and "CUDA graphs" in backend.description
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKS if name not in (SCALED_MM, GRAPHS)])
def test_a_kernel_that_does_nothing_is_the_first_to_be_named(monkeypatch, name):
    disable(monkeypatch, name)
    assert next(find_failures(BF16, open_device(), scaled_mm=True)).name == name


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


def test_the_triton_kernel_serves_in_place_of_a_failing_scaled_mm(monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    if open_device().gpu.capability < 90:
        pytest.skip("torch._scaled_mm is not used on this GPU")
    only(monkeypatch, SCALED_MM)
    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    backend = checked_backend(replace(BF16, max_tokens=256, enforce_eager=True), open_device())
    assert "torch._scaled_mm raised RuntimeError (CUBLAS_STATUS_NOT_SUPPORTED)" in caplog.text
    assert CHECKS[SCALED_MM](self_check.Harness(backend, BF16.layout, 32))[0].any()


def test_steps_run_eagerly_if_a_graph_replays_wrongly(monkeypatch, caplog):
    only(monkeypatch, GRAPHS)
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
