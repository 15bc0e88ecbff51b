"""The backends, which supply the operators that a model is written over."""

import logging
import os
import re
from functools import cache
from importlib.util import find_spec

from ringserve.backends.protocol import Backend, BackendOptions
from ringserve.errors import StartupError

_EXTRAS = {"torch": ("torch",), "cuda": ("torch", "triton")}
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
_ATTENTION_BACKENDS = ("auto", "triton", "cuda")
_VLLM_ATTENTION_BACKEND = re.compile("attn|attention|flash|mla|sdpa|xformers")


def create_backend(name: str, options: BackendOptions) -> Backend:
    """Make the backend that `--backend` names, importing only that one."""
    name = resolve_backend(name)
    if not _is_installed(name):
        needs = "PyTorch and Triton" if name == "cuda" else "PyTorch"
        raise StartupError(
            f"--backend {name} needs {needs}: install ringserve[{name}], or use --backend cpu."
        )
    if name == "cpu":
        from ringserve.backends.cpu import CpuBackend

        return CpuBackend(options)
    if name == "torch":
        from ringserve.backends.torch import TorchBackend

        return TorchBackend(options)
    if name == "cuda":
        from ringserve.backends.cuda import start_backend

        return start_backend(options)
    raise StartupError(f"There is no backend {name!r}; use auto, cpu, cuda or torch.")


def default_threads() -> int:
    """The cores that this process may use."""
    from ringserve.backends.cpu import machine

    return machine.default_threads()


def resolve_backend(name: str) -> str:
    """The backend that `--backend` means on this host."""
    return _best_backend() if name == "auto" else name


def resolve_attention_backend(name: str) -> str:
    """What `--attention-backend` means. vLLM's kernels are taken for the nearest of ours."""
    if name.lower() in _ATTENTION_BACKENDS:
        return name.lower()
    if not _VLLM_ATTENTION_BACKEND.search(name.lower()):
        raise StartupError(f"There is no --attention-backend {name!r}; use auto, triton or cuda.")
    nearest = "triton" if name.lower().startswith("triton") else "auto"
    logging.getLogger("ringserve").warning(
        "--attention-backend %s is one of vLLM's kernels, and acts as %s.", name, nearest
    )
    return nearest


@cache
def _best_backend() -> str:
    if not any(map(os.path.exists, _DRIVER_FILES)):  # so a host without a GPU never imports torch
        return "cpu"
    reason = "ringserve[cuda] is not installed"
    if _is_installed("cuda"):
        from ringserve.backends.cuda.gpu import has_gpu

        if has_gpu():
            return "cuda"
        reason = "PyTorch finds no GPU of sm_80 or later"
    logging.getLogger("ringserve").warning(
        "This host has a GPU driver, but %s, so the CPU serves. --backend cpu silences this.",
        reason,
    )
    return "cpu"


def _is_installed(name: str) -> bool:
    return all(find_spec(package) for package in _EXTRAS.get(name, ()))
