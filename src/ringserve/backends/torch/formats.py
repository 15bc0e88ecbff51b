"""Number formats. Values are stored in a format, but all arithmetic is done in float32."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ringserve.backends.protocol import (
    FP4_VALUES,
    FP8_MAX,
    INT4_MIDPOINT,
    HostArray,
    HostMatrix,
    QuantizedMatrix,
)

INT8_GROUP = 32
# Rows that are widened to float32 at a time, so that no whole matrix ever is.
_SLAB_ROWS = 512


def to_tensor(values: HostArray) -> Tensor:
    """A float32 copy."""
    return torch.tensor(np.asarray(values, dtype=np.float32))


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values, and one scale for each vector along the last dimension."""
    scales = x.abs().amax(dim=-1, keepdim=True) / 127
    values = torch.where(scales > 0, x / scales, 0).round()
    return values.to(torch.int8), scales


def encode_fp8(x: Tensor, scales: Tensor | float) -> Tensor:
    return (x / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def decode_fp8(codes: Tensor, scales: Tensor | float) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float() * scales


def _in_groups(x: Tensor, size: int) -> Tensor:
    """[rows, groups, size], the last group filled up with zeros."""
    return torch.unflatten(pad(x, (0, -x.shape[1] % size)), 1, (-1, size))


class Rows:
    """A matrix in a float format, or in int8 with a scale for each 32 numbers of a row."""

    def __init__(self, x: Tensor, dtype: torch.dtype) -> None:
        self._width = x.shape[1]
        self._scales: Tensor | None = None
        if dtype == torch.int8:
            self._values, self._scales = quantize(_in_groups(x, INT8_GROUP))
        else:
            self._values = x.to(dtype)

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + (0 if self._scales is None else self._scales.nbytes)

    def __len__(self) -> int:
        return len(self._values)

    def widen(self, rows: slice = slice(None)) -> Tensor:
        if self._scales is None:
            return self._values[rows].float()
        return (self._values[rows] * self._scales[rows]).flatten(1)[:, : self._width]


class Fp8Rows:
    """Some rows of a `QuantizedMatrix`."""

    def __init__(self, matrix: QuantizedMatrix, rows: slice) -> None:
        self._width = matrix.shape[1]
        self._codes = _in_groups(torch.tensor(matrix.codes[rows]), matrix.group)
        self._scales = torch.tensor(matrix.scales[rows])[..., None]
        self.nbytes = self._codes.nbytes + self._scales.nbytes

    def __len__(self) -> int:
        return len(self._codes)

    def widen(self, rows: slice = slice(None)) -> Tensor:
        return decode_fp8(self._codes[rows], self._scales[rows]).flatten(1)[:, : self._width]


class FourBitRows:
    """Some rows of a `QuantizedMatrix`. Its columns keep their order; see `Linear`."""

    def __init__(self, matrix: QuantizedMatrix, rows: slice) -> None:
        self._columns, self._group = matrix.codes.shape[1], matrix.group
        pairs = _in_groups(torch.tensor(matrix.codes[rows]).contiguous(), 2)
        self._pairs = pairs[..., 0] | pairs[..., 1] << 4
        self._scales = torch.tensor(matrix.scales[rows])[..., None]
        self.nbytes = self._pairs.nbytes + self._scales.nbytes
        self._zero_points: Tensor | int = INT4_MIDPOINT if matrix.format == "int4" else 0
        if matrix.zero_points is not None:
            self._zero_points = torch.tensor(matrix.zero_points[rows])[..., None]
            self.nbytes += self._zero_points.nbytes
        self._values = torch.arange(16.0) if matrix.format == "int4" else torch.tensor(FP4_VALUES)

    def __len__(self) -> int:
        return len(self._pairs)

    def widen(self, rows: slice = slice(None)) -> Tensor:
        codes = torch.stack([self._pairs & 15, self._pairs >> 4], dim=2).flatten(1)
        values = _in_groups(self._values[codes[:, : self._columns].int()], self._group)
        return ((values - self._zero_points) * self._scales).flatten(1)[rows, : self._columns]


class Linear:
    """Matrices [outputs, inputs], stacked by outputs, and their bias."""

    def __init__(
        self, parts: Sequence[HostMatrix], bias: HostArray | None, dtype: torch.dtype
    ) -> None:
        self._dtype = dtype
        self._bias = None if bias is None else to_tensor(bias)
        self._slabs = [slab for part in parts for slab in _slabs(part, dtype)]
        first = parts[0]
        self._fp8_inputs: tuple[int, float | None, float | None] | None = None  # see _round_fp8
        if isinstance(first, QuantizedMatrix) and first.activations:
            static = first.activations == "static"
            self._fp8_inputs = first.group, first.input_scale if static else None, first.input_bound
        self._input_order: Tensor | None = None
        if isinstance(first, QuantizedMatrix) and first.input_order is not None:
            self._input_order = torch.tensor(first.input_order)

    @property
    def nbytes(self) -> int:
        bias_bytes = 0 if self._bias is None else self._bias.nbytes
        return sum(slab.nbytes for slab in self._slabs) + bias_bytes

    def __call__(self, x: Tensor) -> Tensor:
        # Activations are rounded to the weights' format.
        x = _round_fp8(x, *self._fp8_inputs) if self._fp8_inputs else Rows(x, self._dtype).widen()
        if self._input_order is not None:
            x = pad(x, (0, 1))[:, self._input_order]  # -1 picks the zero
        y = torch.cat([x @ slab.widen().T for slab in self._slabs], dim=1)
        return y if self._bias is None else y + self._bias

    def row(self, index: int) -> Tensor:
        for slab in self._slabs:
            if index < len(slab):
                return slab.widen(slice(index, index + 1))[0]
            index -= len(slab)
        raise IndexError("the matrix has no such row")


def _slabs(part: HostMatrix, dtype: torch.dtype) -> Iterator[Rows | Fp8Rows | FourBitRows]:
    for first in range(0, len(part), _SLAB_ROWS):
        rows = slice(first, first + _SLAB_ROWS)
        if isinstance(part, QuantizedMatrix):
            yield Fp8Rows(part, rows) if part.format == "fp8" else FourBitRows(part, rows)
        else:
            yield Rows(to_tensor(part[rows]), dtype)


def _round_fp8(x: Tensor, group: int, static_scale: float | None, bound: float | None) -> Tensor:
    groups = _in_groups(x, group)
    largest = groups.abs().amax(dim=-1, keepdim=True).clamp(0, bound)
    scales = static_scale or (largest / FP8_MAX).clamp(min=torch.finfo().tiny)
    return decode_fp8(encode_fp8(groups, scales), scales).flatten(1)[:, : x.shape[1]]
