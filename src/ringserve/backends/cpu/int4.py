"""Rounds a matrix to int4 with the native scale search, whichever backend will multiply it."""

import numpy as np
import numpy.typing as npt

from ringserve.backends.cpu import _native
from ringserve.backends.cpu.machine import choose_kernel_set, default_threads
from ringserve.backends.protocol import INT4_GROUP, HostArray, QuantizedMatrix


def quantize_int4(
    matrix: HostArray, importance: npt.NDArray[np.float32] | None = None
) -> QuantizedMatrix:
    """Each group gets the zero point and the bfloat16 scale of least squared error.

    `importance` is the expected square of each input, and weighs that input's errors.
    """
    outputs, inputs = matrix.shape
    codes = np.empty((outputs, inputs), np.uint8)
    scales = np.empty((outputs, -(-inputs // INT4_GROUP)), np.float32)
    zero_points = np.empty(scales.shape, np.uint8)
    source = np.ascontiguousarray(matrix).view(np.uint8)  # bfloat16 exports no buffer itself
    weights = np.ones(inputs, np.float32) if importance is None else np.array(importance, "f")
    _native.quantize_int4(
        choose_kernel_set(),
        default_threads(),
        matrix.dtype.name,
        (source, weights, codes, scales, zero_points),
    )
    return QuantizedMatrix(
        format="int4", codes=codes, scales=scales, group=INT4_GROUP, zero_points=zero_points
    )
