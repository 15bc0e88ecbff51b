"""Opens the device, checks the kernels on it, and chooses what will serve."""

import gc
import logging
import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import triton

from ringserve.backends.cuda import checks
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.choices import KernelChoices, Tuning
from ringserve.backends.cuda.fallback import FallbackBackend
from ringserve.backends.cuda.gpu import Device, Gpu
from ringserve.backends.cuda.interpreter import PROPERTIES, Interpreter
from ringserve.backends.cuda.self_check import Check, find_failure, model_layout, run_check
from ringserve.backends.cuda.tiling import FLASH_TOKENS, cuda_decode_supports, flash_supports
from ringserve.backends.cuda.timing import AttentionLoad, attention_seconds
from ringserve.backends.device import DISABLE_VARIABLE, disabled_fast_paths
from ringserve.backends.protocol import Backend, BackendOptions
from ringserve.errors import StartupError

logger = logging.getLogger("ringserve")


@dataclass(frozen=True)
class FastPath:
    """A switch of `KernelChoices`. If it fails its check, the backend serves without it."""

    description: str
    check: Check
    loads: tuple[AttentionLoad, ...] = ()  # on which it must also be faster than Triton


FAST_PATHS = {
    "scaled_mm": FastPath("torch._scaled_mm", Check(partial(checks.fp8_matmul, group=256))),
    "cuda_decode": FastPath(
        "CUDA C++ decode attention",
        Check(checks.decode_at_many_lengths, True),
        (AttentionLoad(), AttentionLoad(sequences=16)),
    ),
    "flash_prefill": FastPath(
        "flash attention", Check(checks.prefill, True), (AttentionLoad(tokens=512, passes=2),)
    ),
    "dependent_launch": FastPath("programmatic dependent launch", Check(checks.whole_layer)),
}
GRAPHS = Check(checks.replay)


def start_backend(options: BackendOptions) -> Backend:
    if options.threads is not None:
        torch.set_num_threads(options.threads)
    if not triton.knobs.runtime.interpret:
        return checked_backend(options, Gpu(options.device_index))
    if options.dtype == "bfloat16" or options.attention_backend == "cuda":
        raise StartupError(
            "TRITON_INTERPRET is set, and Triton's interpreter can neither multiply bfloat16 nor "
            "run CUDA C++. Unset it, or use --dtype float16 and no --attention-backend."
        )
    # The interpreter rounds to FP8 wrongly, so it poses as a GPU without that conversion.
    return CudaBackend(options, Interpreter(replace(PROPERTIES, capability=80)), KernelChoices())


def checked_backend(options: BackendOptions, device: Device) -> Backend:
    wanted = wanted_fast_paths(options, device)
    choices = KernelChoices(tuning=Tuning.read(device.gpu.name))
    if failure := find_failure(options, device, choices):
        instead = "FALLING BACK to the torch backend, which is many times slower"
        _report(device, failure, instead, "Use --backend cpu")
        return FallbackBackend(options, device, failure)
    if not options.enforce_eager and (symptom := run_check(GRAPHS, options, device, choices)):
        failure = f"CUDA graph replay {symptom}"
        _report(device, failure, "Running as --enforce-eager", "Use --enforce-eager")
        options = replace(options, enforce_eager=True)
    for name in wanted:
        choices = _try_fast_path(name, options, device, choices)
    device.memory()  # returns what the checks and timings took to the driver
    return CudaBackend(options, device, choices)


def wanted_fast_paths(options: BackendOptions, device: Device) -> list[str]:
    """Those that this GPU and this model can use, and that the operator has not disabled."""
    disabled = disabled_fast_paths()
    layout, hopper = model_layout(options), device.gpu.capability >= 90
    spec = layout.groups[0]
    group = (options.num_heads or spec.num_kv_heads) // spec.num_kv_heads
    cuda = cuda_decode_supports(spec, group, layout.dtype, options.dtype)
    if options.attention_backend == "cuda" and not cuda:
        logger.warning(
            "--attention-backend cuda needs a 16-bit dtype, a 16-bit or FP8 cache, heads of 64 or "
            "128, no latent attention, and at most 16 query heads for each KV head. Triton serves "
            "this model."
        )
    possible = {
        # Before Hopper, and for other dtypes, torch's versions differ in whether rows have scales.
        "scaled_mm": hopper and options.dtype == "bfloat16",
        "cuda_decode": cuda and options.attention_backend != "triton",
        "flash_prefill": flash_supports(spec, options.dtype) and options.max_tokens >= FLASH_TOKENS,
        "dependent_launch": hopper,
    }
    return [name for name in FAST_PATHS if possible[name] and name not in disabled]


def _try_fast_path(
    name: str, options: BackendOptions, device: Device, choices: KernelChoices
) -> KernelChoices:
    """Return `choices`, with this switch on if it is right and not slower."""
    path, switched = FAST_PATHS[name], replace(choices, **{name: True})  # type: ignore[arg-type]
    remedy = f"Set {DISABLE_VARIABLE}={name}"
    if symptom := run_check(path.check, options, device, switched):
        _report(device, f"{path.description} {symptom}", "Serving without it", remedy)
        return choices
    if name == "cuda_decode" and options.attention_backend == "cuda":
        return switched

    def seconds(timed: KernelChoices, load: AttentionLoad) -> float:
        load = replace(load, tokens=min(load.tokens, options.max_tokens))
        try:
            return attention_seconds(options, device, timed, load)
        finally:
            gc.collect()  # its graph must go now, and not in the middle of a later capture

    try:
        ratio = math.prod(seconds(switched, load) / seconds(choices, load) for load in path.loads)
    except Exception as error:  # such as too little free memory
        message = f"Timing {path.description} raised {type(error).__name__}."
        _require_context(device, message, remedy)
        logger.warning("%s Serving without it.", message)
        return choices
    return switched if ratio <= 1 else choices


def _report(device: Device, failure: str, instead: str, remedy: str) -> None:
    message = f"GPU SELF-CHECK FAILED on {device.gpu.name}: {failure}."
    _require_context(device, message, remedy)
    logger.error("%s %s. Run `make test-gpu` for details.", message, instead)


def _require_context(device: Device, message: str, remedy: str) -> None:
    """After an illegal memory access, CUDA refuses every call of this process."""
    try:
        device.memory()
    except RuntimeError:
        raise StartupError(f"{message} That has ended the CUDA context. {remedy}.") from None
