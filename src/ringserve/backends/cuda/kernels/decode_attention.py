"""How `decode_attention.cu` is compiled for a model's shapes."""

import torch

from ringserve.backends.cuda.kernels import records
from ringserve.backends.cuda.nvrtc import CudaKernel

ROWS, RUN_KEYS, WARPS = 16, 64, 4  # the kernel's kRows, kRunKeys and kWarps
_PADDING = 16
_TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
_STORED = {"bfloat16": "BFloat16", "float16": "Float16", "fp8": "Fp8"}
_COLUMNS = {
    name: int(column)
    for name, column in vars(records).items()
    if name.startswith(("SEGMENT_", "TILE_"))
}


def supports(head_size: int, group: int, cache_dtype: str, dtype: str) -> bool:
    """`group` is the number of query heads for each KV head."""
    formats_fit = cache_dtype in _STORED and dtype != "float32"
    return formats_fit and head_size in (64, 128) and group <= ROWS


def shared_bytes(head_size: int, cache_dtype: str, stages: int) -> int:
    """The size of the kernel's `Shared`, which it asserts."""
    vector_bytes = head_size * (1 if cache_dtype == "fp8" else 2)
    pipeline = stages * 2 * RUN_KEYS * (vector_bytes + _PADDING)
    results = WARPS * ROWS * (head_size + 2) * 4
    return ROWS * (2 * head_size + _PADDING) + max(pipeline, results)


def specialize(
    head_size: int,
    cache_dtype: str,
    query_dtype: torch.dtype,
    out_dtype: torch.dtype,
    stages: int,
    hardware_fp8: bool,
) -> CudaKernel:
    size, stored = shared_bytes(head_size, cache_dtype, stages), _STORED[cache_dtype]
    defines = _COLUMNS | {
        "HEAD": head_size,
        "STAGES": stages,
        "SHARED_BYTES": size,
        "HARDWARE_FP8": int(hardware_fp8),
        "QUERY": _TYPES[query_dtype],
        "OUTPUT": _TYPES[out_dtype],
        "STORED": stored,
        "OPERAND": "Float16" if cache_dtype == "fp8" else stored,
    }
    options = tuple(f"-D{name}={value}" for name, value in defines.items())
    return CudaKernel("decode_attention", options, threads=32 * WARPS, shared_bytes=size)
