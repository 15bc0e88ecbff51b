"""Matrices on the device, in the format that the checkpoint or `--quantization` chose."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ringserve.backends.cuda.gpu import Device
from ringserve.backends.protocol import HostArray, HostExpert, HostMatrix, QuantizedMatrix
from ringserve.backends.torch.formats import INT8_GROUP, quantize
from ringserve.errors import StartupError

_SLAB_NUMBERS = 1 << 24  # copied at a time, so that no whole matrix is ever held twice
# 4-bit columns are padded to whole runs. A run's first half lies in the low bits of its bytes and
# its second half in the high bits, so a kernel gets two tiles from one load without a shuffle.
PACKED_RUN = 128


@dataclass(frozen=True, kw_only=True)
class DeviceMatrix:
    """The tensors of a layer's experts have one more dimension in front."""

    values: Tensor  # [outputs, inputs], or [outputs, columns / 2] in 4 bits
    scales: Tensor | None = None  # [groups, outputs]
    group: int  # inputs under one scale
    bias: Tensor | None
    # The codes that activations are multiplied as: int8, FP8, or None for plain numbers.
    input_codes: torch.dtype | None = None
    input_scale: float | None = None  # None: one is found for each token and group
    input_bound: float | None = None
    packed: str | None = None  # "int4" or "fp4"
    zero_points: Tensor | None = None  # uint8, shaped like the scales
    input_order: Tensor | None = None  # int32 [columns]; see `QuantizedMatrix`

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True)
class DeviceExperts:
    gate_up: DeviceMatrix
    down: DeviceMatrix

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes


def load_vector(device: Device, values: HostArray, dtype: torch.dtype) -> Tensor:
    return device.zeros(values.shape, dtype).copy_(_to_tensor(values))


def load_matrix(
    device: Device,
    parts: Sequence[HostMatrix],
    bias: HostArray | None,
    dtype: torch.dtype,
    int8: bool,
) -> DeviceMatrix:
    shape = sum(map(len, parts)), parts[0].shape[1]
    biases = None if bias is None else load_vector(device, bias, dtype)
    if encoded := [part for part in parts if isinstance(part, QuantizedMatrix)]:
        if encoded[0].format == "fp8":
            return _load_fp8(device, encoded, shape, biases)
        return _load_four_bits(device, encoded, biases, dtype)
    plain = [part for part in parts if not isinstance(part, QuantizedMatrix)]
    if int8:
        return _load_int8(device, plain, shape, biases)
    return DeviceMatrix(values=_stack(device, plain, shape, dtype), group=shape[1], bias=biases)


def load_experts(
    device: Device, count: int, read: Callable[[int], HostExpert], dtype: torch.dtype, int8: bool
) -> DeviceExperts:
    gate_up = down = None
    for number in range(count):
        expert = read(number)
        first = load_matrix(device, [expert.gate, expert.up], expert.gate_up_bias, dtype, int8)
        gate_up = _insert(device, gate_up, count, number, first)
        second = load_matrix(device, [expert.down], expert.down_bias, dtype, int8)
        down = _insert(device, down, count, number, second)
    assert gate_up is not None and down is not None
    return DeviceExperts(gate_up, down)


def _insert(
    device: Device, stack: DeviceMatrix | None, count: int, number: int, matrix: DeviceMatrix
) -> DeviceMatrix:
    """Copy one expert's matrix into the stack of all `count`, which the first one allocates."""
    if stack is None:
        empty: dict[str, Any] = {
            name: device.zeros((count, *tensor.shape), tensor.dtype)
            for name, tensor in matrix.tensors.items()
        }
        stack = replace(matrix, **empty)
    elif _layout(stack, axes=1) != _layout(matrix):
        raise StartupError(
            "The experts of one layer are quantised in different ways, which --backend cuda does "
            "not support; use a checkpoint that treats them alike, or --backend cpu."
        )
    for name, tensor in matrix.tensors.items():
        stack.tensors[name][number] = tensor
    # A token is quantised once for all its experts, so they share their largest static scale.
    return replace(stack, input_scale=max(stack.input_scale or 0, matrix.input_scale or 0) or None)


def _layout(matrix: DeviceMatrix, axes: int = 0) -> tuple[object, ...]:
    """What the experts of a layer must share. A stack has one more axis in front."""
    tensors = {name: (each.dtype, each.shape[axes:]) for name, each in matrix.tensors.items()}
    return tensors, matrix.packed, matrix.group, matrix.input_codes, not matrix.input_scale


def _load_four_bits(
    device: Device, parts: list[QuantizedMatrix], bias: Tensor | None, dtype: torch.dtype
) -> DeviceMatrix:
    first, outputs = parts[0], sum(map(len, parts))
    padding = -first.codes.shape[1] % PACKED_RUN
    columns = first.codes.shape[1] + padding
    values = device.zeros((outputs, columns // 2), torch.uint8)
    for rows, slab in _slabs([part.codes for part in parts]):
        runs = torch.unflatten(pad(slab.to(device.torch_device), (0, padding)), 1, (-1, PACKED_RUN))
        low, high = runs.chunk(2, dim=2)
        values[rows] = (low | high << 4).flatten(1)
    group = first.group if first.scales.shape[1] > 1 else columns

    def by_group(tables: list[HostArray], dtype: torch.dtype) -> Tensor:
        spare = -(-columns // group) - first.scales.shape[1]
        return load_vector(device, np.pad(np.concatenate(tables).T, ((0, spare), (0, 0))), dtype)

    zero_points = [part.zero_points for part in parts if part.zero_points is not None]
    order = None
    if first.input_order is not None:
        padded = np.pad(first.input_order, (0, padding), constant_values=-1)
        order = load_vector(device, padded, torch.int32)
    # float16 is too narrow for NVFP4's scales.
    scale_type = dtype if dtype == torch.bfloat16 else torch.float32
    return DeviceMatrix(
        values=values,
        scales=by_group([part.scales for part in parts], scale_type),
        group=group,
        bias=bias,
        packed=first.format,
        zero_points=by_group(zero_points, torch.uint8) if zero_points else None,
        input_order=order,
    )


def _load_fp8(
    device: Device, parts: list[QuantizedMatrix], shape: tuple[int, int], bias: Tensor | None
) -> DeviceMatrix:
    first = parts[0]
    codes = _stack(device, [part.codes for part in parts], shape, torch.uint8)
    scales = np.concatenate([part.scales for part in parts]).T
    return DeviceMatrix(
        values=codes.view(device.gpu.fp8),
        scales=load_vector(device, scales, torch.float32),
        group=min(first.group, shape[1]),
        bias=bias,
        input_codes=device.gpu.fp8 if first.activations else None,
        input_scale=float(first.input_scale) if first.activations == "static" else None,
        input_bound=first.input_bound,
    )


def _load_int8(
    device: Device, parts: list[HostArray], shape: tuple[int, int], bias: Tensor | None
) -> DeviceMatrix:
    outputs, inputs = shape
    values = device.zeros(shape, torch.int8)
    scales = device.zeros((-(-inputs // INT8_GROUP), outputs), torch.float32)
    for rows, slab in _slabs(parts):
        whole_groups = pad(slab.to(device.torch_device).float(), (0, -inputs % INT8_GROUP))
        codes, slab_scales = quantize(torch.unflatten(whole_groups, 1, (-1, INT8_GROUP)))
        values[rows], scales[:, rows] = codes.flatten(1)[:, :inputs], slab_scales[..., 0].T
    group = min(INT8_GROUP, inputs)
    return DeviceMatrix(
        values=values, scales=scales, group=group, bias=bias, input_codes=torch.int8
    )


def _stack(
    device: Device, parts: list[HostArray], shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    stacked = device.zeros(shape, dtype)
    for rows, slab in _slabs(parts):
        stacked[rows] = slab.to(device.torch_device)  # converted there, where it is quicker
    return stacked


def _slabs(parts: list[HostArray]) -> Iterator[tuple[slice, Tensor]]:
    row, height = 0, max(1, _SLAB_NUMBERS // parts[0].shape[1])
    for part in parts:
        for first in range(0, len(part), height):
            slab = _to_tensor(part[first : first + height])
            yield slice(row, row + len(slab)), slab
            row += len(slab)


def _to_tensor(values: HostArray) -> Tensor:
    """A copy in the same format. torch takes neither read-only arrays nor numpy's bfloat16."""
    values = np.array(values, order="C")
    if values.dtype.name == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
