"""FP8 matrices on the host: encoding, decoding and cutting them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import FP8_MAX, HostArray, HostMatrix, QuantizedMatrix

GROUP_MULTIPLE = 16
_SLAB = 1 << 16  # numbers encoded at a time, so that each pass finds them in the CPU's cache
_SMALLEST_SCALE = 2.0**-24  # the smallest that float16 holds
_MAGNITUDES = [(code & 7 | 8 * (code > 7)) * 2.0 ** (max(code >> 3, 1) - 10) for code in range(127)]
_VALUES = np.outer((1, -1), (*_MAGNITUDES, np.nan)).astype(np.float32).ravel()  # by code


def encode(values: npt.NDArray[np.float32]) -> npt.NDArray[np.uint8]:
    """The nearest codes; NaN gets any. A table makes this much faster than ml_dtypes' cast."""
    # The code depends on a float's top 13 bits, and on whether any bit below them is set.
    bits = values.view(np.uint32)
    return _codes_by_top_bits().take((bits >> 19) + ((bits + 0x7FFFF) >> 19))


@functools.cache
def _codes_by_top_bits() -> npt.NDArray[np.uint8]:
    values = (np.arange(1 << 14, dtype=np.uint32) << 18).view(np.float32)
    ties = (_VALUES[:126] + _VALUES[1:127]) / 2
    down, up = ties.searchsorted(abs(values), "left"), ties.searchsorted(abs(values), "right")
    return np.array(np.where(down % 2, up, down) + 0x80 * np.signbit(values), dtype=np.uint8)


def is_finite(matrix: QuantizedMatrix) -> bool:
    # The two codes for NaN are the largest signed and the largest unsigned byte.
    finite_codes = matrix.codes.view(np.int8).max() < 0x7F and matrix.codes.max() < 0xFF
    return bool(finite_codes and np.isfinite(matrix.scales).all())


def quantize(matrix: HostArray) -> QuantizedMatrix:
    """Encode with one scale for each output. A row that is not finite gets a scale that is not."""
    outputs, inputs = matrix.shape
    codes = np.empty((outputs, inputs), np.uint8)
    scales = np.empty((outputs, 1), np.float32)
    step = max(_SLAB // inputs, 1)
    with np.errstate(invalid="ignore"):
        for first in range(0, outputs, step):
            rows = slice(first, first + step)
            slab = matrix[rows].astype(np.float32)
            # Checkpoints hold scales in the model's precision, so the codes are fitted to those.
            exact = np.abs(slab).max(axis=1, keepdims=True) / np.float32(FP8_MAX)
            scales[rows] = np.maximum(exact, _SMALLEST_SCALE).astype(matrix.dtype)
            slab /= scales[rows]
            codes[rows] = encode(slab)
    return QuantizedMatrix(codes=codes, scales=scales, group=inputs, activations="dynamic")


def widen(matrix: QuantizedMatrix) -> npt.NDArray[np.float32]:
    return _VALUES[matrix.codes] * matrix.scales[:, np.arange(matrix.shape[1]) // matrix.group]


def cut(matrix: QuantizedMatrix, rows: slice, columns: slice) -> HostMatrix:
    """The same weights for some rows and columns. Groups shrink until one starts at the cut."""
    codes, scales = matrix.codes[rows], matrix.scales[rows]
    start, stop, _ = columns.indices(matrix.shape[1])
    if start // matrix.group == (stop - 1) // matrix.group:
        group = stop - start
    else:
        group = math.gcd(matrix.group, start)
        if group % GROUP_MULTIPLE:
            return widen(replace(matrix, codes=codes, scales=scales))[:, columns]
    kept = np.ascontiguousarray(scales[:, np.arange(start, stop, group) // matrix.group])
    return replace(matrix, codes=codes[:, columns], scales=kept, group=group)


def fuse(parts: Sequence[HostMatrix]) -> Sequence[HostMatrix]:
    """Make matrices that share their input agree as `QuantizedMatrix` asks. No weight changes."""
    encoded = [part for part in parts if isinstance(part, QuantizedMatrix)]
    if len(encoded) < len(parts) or len({(p.group, p.activations) for p in encoded}) > 1:
        return [widen(part) if isinstance(part, QuantizedMatrix) else part for part in parts]
    input_scale = max(part.input_scale for part in encoded)
    return [replace(part, input_scale=input_scale) for part in encoded]
