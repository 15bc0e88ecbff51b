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


@dataclass(frozen=True, kw_only=True)
class DeviceMatrix:
    """The tensors of a layer's experts have one more dimension in front."""

    values: Tensor  # [outputs, inputs]
    scales: Tensor | None = None  # float32 [groups, outputs]
    group: int  # inputs under one scale
    bias: Tensor | None
    # The codes that activations are multiplied as: int8, FP8, or None for plain numbers.
    input_codes: torch.dtype | None = None
    input_scale: float | None = None  # None: one is found for each token and group
    input_bound: float | None = None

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
        return _load_fp8(device, encoded, shape, biases)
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
    if (
        len({(m.values.dtype, m.group, m.input_codes, not m.input_scale) for m in (stack, matrix)})
        > 1
    ):
        raise StartupError(
            "The experts of one layer are quantised in different ways, which --backend cuda does "
            "not support; use a checkpoint that treats them alike, or --backend cpu."
        )
    for name, tensor in matrix.tensors.items():
        stack.tensors[name][number] = tensor
    # A token is quantised once for all its experts, so they share their largest static scale.
    return replace(stack, input_scale=max(stack.input_scale or 0, matrix.input_scale or 0) or None)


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
