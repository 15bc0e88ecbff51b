"""Triton kernels and CUDA graphs, for NVIDIA GPUs from sm_80 on."""

from ringserve.backends.cuda.startup import start_backend

__all__ = ["start_backend"]
