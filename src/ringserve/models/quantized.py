"""Quantised matrices on the host: widening, cutting and fusing them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import (
    FP4_VALUES,
    INT4_MIDPOINT,
    HostArray,
    HostMatrix,
    QuantizedMatrix,
)
from ringserve.models import fp8

GROUP_MULTIPLE = 16

_VALUES = {
    "fp8": fp8.VALUES,
    "fp4": np.array(FP4_VALUES, np.float32),
    "int4": np.arange(16, dtype=np.float32),
}
_FP8_NAN = np.array(0x7F, np.uint8)
_Indices = npt.NDArray[np.intp]


def is_finite(matrix: HostMatrix) -> bool:
    if not isinstance(matrix, QuantizedMatrix):
        return _bits_below(matrix, np.array(np.inf, matrix.dtype))
    finite_codes = matrix.format != "fp8" or _bits_below(matrix.codes, _FP8_NAN)
    return finite_codes and bool(np.isfinite(matrix.scales).all())


def _bits_below(floats: HostArray, limit: HostArray) -> bool:
    """Whether all magnitudes are below `limit`. Integers are compared many times faster."""
    signed, unsigned = (f"{kind}{floats.itemsize}" for kind in "iu")
    bits, sign = int(limit.view(unsigned)), 1 << (8 * floats.itemsize - 1)
    return bool(floats.view(signed).max() < bits and floats.view(unsigned).max() < sign + bits)


def widen(matrix: QuantizedMatrix) -> npt.NDArray[np.float32]:
    """The weights, as [outputs, inputs] in the inputs' own order."""
    groups = _groups_of_columns(matrix)
    weights = _VALUES[matrix.format][matrix.codes]
    if matrix.format == "int4":
        weights -= _zero_points(matrix)[:, groups]
    weights *= matrix.scales[:, groups]
    if matrix.input_order is None:
        return weights
    return weights[:, matrix.input_order.argsort()[-matrix.shape[1] :]]  # padding sorts first


def cut(matrix: QuantizedMatrix, inputs: slice) -> HostMatrix:
    """The same weights for some inputs. Groups shrink until one starts at the cut."""
    start, stop, _ = inputs.indices(matrix.shape[1])
    if stop - start == matrix.shape[1]:
        return matrix
    if (order := matrix.input_order) is not None:
        own = np.flatnonzero((start <= order) & (order < stop))
        own = own[order[own].argsort()]
        part = replace(matrix, codes=matrix.codes.take(own, axis=1), input_order=None)
        return _pad_groups(part, _groups_of_columns(matrix)[own])
    if start // matrix.group == (stop - 1) // matrix.group:
        group = stop - start
    else:
        group = math.gcd(matrix.group, start)
        if group % GROUP_MULTIPLE:
            return widen(matrix)[:, inputs]
    part = replace(matrix, codes=matrix.codes[:, inputs], group=group)
    return _with_groups(part, np.arange(start, stop, group) // matrix.group)


def sort_by_group(matrix: QuantizedMatrix, groups: _Indices) -> QuantizedMatrix:
    """For activation order, where input i lies in group `groups[i]`: bring each group together."""
    order = groups.argsort(kind="stable")
    if not np.array_equal(groups[order], _groups_of_columns(matrix)):
        return _pad_groups(matrix, groups)
    codes = matrix.codes.take(order, axis=1)
    return replace(matrix, codes=codes, input_order=order.astype(np.int32))


def fuse(parts: Sequence[HostMatrix]) -> Sequence[HostMatrix]:
    """Make matrices that share their input agree as `QuantizedMatrix` asks. No weight changes."""
    encoded = [part for part in parts if isinstance(part, QuantizedMatrix)]
    if len(encoded) < len(parts) or len(set(map(_layout, encoded))) > 1:
        return [widen(part) if isinstance(part, QuantizedMatrix) else part for part in parts]
    if any(part.zero_points is not None for part in encoded):
        encoded = [replace(part, zero_points=_zero_points(part)) for part in encoded]
    input_scale = max(part.input_scale for part in encoded)
    return [replace(part, input_scale=input_scale) for part in encoded]


def _layout(matrix: QuantizedMatrix) -> tuple[object, ...]:
    order = None if matrix.input_order is None else matrix.input_order.tobytes()
    return matrix.format, matrix.group, matrix.activations, order


def _pad_groups(matrix: QuantizedMatrix, groups: _Indices) -> QuantizedMatrix:
    """`sort_by_group` for groups of uneven sizes: each is padded to whole runs of 16 columns.

    There are as many runs as the worst order would need, so all experts get the same shape.
    """
    count, inputs = matrix.scales.shape[1], len(groups)
    sizes = np.bincount(groups, minlength=count)
    runs = -(-sizes // GROUP_MULTIPLE)
    most_runs = (inputs + (GROUP_MULTIPLE - 1) * min(count, inputs)) // GROUP_MULTIPLE
    runs[-1] += most_runs - runs.sum()
    padding = runs * GROUP_MULTIPLE - sizes
    places = np.arange(inputs) + np.repeat(padding.cumsum() - padding, sizes)
    order = np.full(most_runs * GROUP_MULTIPLE, -1, np.int32)
    order[places] = groups.argsort(kind="stable")
    codes = matrix.codes.take(order, axis=1)
    padded = replace(matrix, codes=codes, group=GROUP_MULTIPLE, input_order=order)
    return _with_groups(padded, np.repeat(np.arange(count), runs))


def _with_groups(matrix: QuantizedMatrix, groups: _Indices) -> QuantizedMatrix:
    zero_points = None if matrix.zero_points is None else matrix.zero_points.take(groups, axis=1)
    return replace(matrix, scales=matrix.scales.take(groups, axis=1), zero_points=zero_points)


def _groups_of_columns(matrix: QuantizedMatrix) -> _Indices:
    return np.arange(matrix.codes.shape[1]) // matrix.group


def _zero_points(matrix: QuantizedMatrix) -> npt.NDArray[np.uint8]:
    if matrix.zero_points is None:
        return np.full(matrix.scales.shape, INT4_MIDPOINT, np.uint8)
    return matrix.zero_points
