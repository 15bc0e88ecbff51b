"""Encodes FP8 on the host."""

import functools

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import FP8_MAX, HostArray, QuantizedMatrix

_SLAB = 1 << 16  # numbers encoded at a time, so that each pass finds them in the CPU's cache
_SMALLEST_SCALE = 2.0**-24  # the smallest that float16 holds
_MAGNITUDES = [(code & 7 | 8 * (code > 7)) * 2.0 ** (max(code >> 3, 1) - 10) for code in range(127)]
VALUES = np.outer((1, -1), (*_MAGNITUDES, np.nan)).astype(np.float32).ravel()  # by code


def encode(values: npt.NDArray[np.float32]) -> npt.NDArray[np.uint8]:
    """The nearest codes; NaN gets any. A table makes this much faster than ml_dtypes' cast."""
    # The code depends on a float's top 13 bits, and on whether any bit below them is set.
    bits = values.view(np.uint32)
    return _codes_by_top_bits().take((bits >> 19) + ((bits + 0x7FFFF) >> 19))


@functools.cache
def _codes_by_top_bits() -> npt.NDArray[np.uint8]:
    values = (np.arange(1 << 14, dtype=np.uint32) << 18).view(np.float32)
    ties = (VALUES[:126] + VALUES[1:127]) / 2
    down, up = ties.searchsorted(abs(values), "left"), ties.searchsorted(abs(values), "right")
    return np.array(np.where(down % 2, up, down) + 0x80 * np.signbit(values), dtype=np.uint8)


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
