"""Opens the device, checks the kernels on it, and chooses what will serve."""

import logging
from dataclasses import replace

import torch
import triton

from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.fallback import FallbackBackend
from ringserve.backends.cuda.gpu import Device, Gpu
from ringserve.backends.cuda.interpreter import Interpreter
from ringserve.backends.cuda.self_check import GRAPHS, SCALED_MM, find_failures
from ringserve.backends.protocol import Backend, BackendOptions
from ringserve.errors import StartupError

logger = logging.getLogger("ringserve")


def start_backend(options: BackendOptions) -> Backend:
    if options.threads is not None:
        torch.set_num_threads(options.threads)
    if not triton.knobs.runtime.interpret:
        return checked_backend(options, Gpu(options.device_index))
    if options.dtype == "bfloat16":
        raise StartupError(
            "TRITON_INTERPRET is set, and Triton's interpreter cannot multiply bfloat16. "
            "Unset it, or use --dtype float16."
        )
    return CudaBackend(options, Interpreter(), scaled_mm=True)


def checked_backend(options: BackendOptions, device: Device) -> Backend:
    # Before Hopper, and for other dtypes, torch's versions differ in whether rows may have scales.
    scaled_mm = device.gpu.capability >= 90 and options.dtype == "bfloat16"
    for failure in find_failures(options, device, scaled_mm):
        if failure.name == SCALED_MM:
            scaled_mm, instead = False, "FP8 is multiplied by the Triton kernel instead"
        elif failure.name == GRAPHS:
            options, instead = replace(options, enforce_eager=True), "Running as --enforce-eager"
        else:
            instead = "FALLING BACK to the torch backend, which is many times slower"
        logger.error(
            "GPU SELF-CHECK FAILED on %s: %s %s. %s. Run `make test-gpu` for details.",
            *(device.gpu.name, failure.name, failure.symptom, instead),
        )
        if failure.name not in (SCALED_MM, GRAPHS):
            return FallbackBackend(options, device, failure.name)
    return CudaBackend(options, device, scaled_mm=scaled_mm)
