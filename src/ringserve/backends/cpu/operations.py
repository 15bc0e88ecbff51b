"""The operations of csrc/plan.h, and the weights and buffers that they name."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import get_args

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import (
    Activation,
    AttentionLayer,
    ClampedSwiglu,
    Link,
    RecurrentLayer,
    Router,
)
from ringserve.config import StateSpec

NONE = -1

_COMMON = struct.Struct("11q3d")
_GATING = struct.Struct("q2f")
_ATTENTION = struct.Struct("10q2d")
_ROUTER = struct.Struct("9q")
_RECURRENT = struct.Struct("13q")


class Kind(IntEnum):
    EMBED = 0
    ADD_NORM = 1
    LINEAR = 2
    ROPE_STORE = 3
    ATTENTION = 4
    SELECT_ROWS = 5
    SAMPLE = 6
    EXCHANGE = 7
    ADD = 8
    GATE = 9
    PACK = 10
    ROUTE = 11
    EXPERTS = 12
    HEAD_LINEAR = 13
    RECURRENT = 14


@dataclass(frozen=True)
class Vector:
    index: int
    size: int


@dataclass(frozen=True)
class Matrix:
    index: int
    outputs: int
    inputs: int
    gated: bool
    input_format: str  # of its activations
    ordered: bool = False  # it takes its inputs in an order of its own

    @property
    def packing(self) -> str:
        """Matrices that agree in this read the same packed rows."""
        return f"for matrix {self.index}" if self.ordered else self.input_format


@dataclass(frozen=True)
class Experts:
    """The first expert's matrices. The others' follow them, in the same order."""

    gate_up: Matrix
    down: Matrix
    count: int
    ordered: bool  # whether any gate and up projection is


@dataclass(frozen=True)
class CpuHeadMatrices:
    first: Matrix  # the others follow it
    count: int


@dataclass(frozen=True)
class LinkCall:
    index: int
    link: Link
    source_width: int
    target_width: int

    def __call__(self, rows: int, source: memoryview | None, target: memoryview) -> None:
        self.link(
            None if source is None else _view(source, rows, self.source_width),
            _view(target, rows, self.target_width),
        )


@dataclass(eq=False)
class Buffer:
    """One form of a tensor. It is computed only if something reads it."""

    last_read: int = NONE  # the operation's index
    index: int = NONE


@dataclass(kw_only=True)
class Operation:
    kind: Kind
    selected: bool = False
    input_width: int = 0
    output_width: int = 0
    input: Buffer | None = None
    operand: Buffer | None = None
    output: Buffer | None = None
    packed: Buffer | None = None
    packed_for: Matrix | None = None
    weight: Vector | Matrix | LinkCall | None = None
    num_heads: int = 0
    scale: float = 1.0
    eps: float = 0.0
    soft_cap: float | None = None
    activation: Activation | ClampedSwiglu = "silu"
    layer: AttentionLayer | None = None
    router: Router | None = None
    recurrent: tuple[StateSpec, RecurrentLayer] | None = None

    def encode(self) -> bytes:
        buffers = self.input, self.operand, self.output, self.packed
        common = _COMMON.pack(
            *(self.kind, self.selected, self.input_width, self.output_width),
            *map(_index, (*buffers, self.packed_for, self.weight)),
            *(self.num_heads, self.scale, self.eps, self.soft_cap or 0.0),
        )
        layers = _attention(self.layer) + _router(self.router) + _recurrent(self.recurrent)
        return common + _gating(self.activation) + layers


def _gating(activation: Activation | ClampedSwiglu) -> bytes:
    names = get_args(Activation)
    if isinstance(activation, ClampedSwiglu):
        return _GATING.pack(len(names), activation.alpha, activation.limit)
    return _GATING.pack(names.index(activation), 0, 0)


def _attention(layer: AttentionLayer | None) -> bytes:
    if layer is None:
        return bytes(_ATTENTION.size)
    return _ATTENTION.pack(
        *(layer.group, layer.index, layer.num_heads, layer.window or 0),
        *(layer.uses_rope, layer.shares_kv),
        *map(_index, (layer.query_norm, layer.key_norm, layer.value_norm, layer.sink_logits)),
        *(layer.key_scale, layer.value_scale),
    )


def _router(router: Router | None) -> bytes:
    if router is None:
        return bytes(_ROUTER.size)
    return _ROUTER.pack(
        *(router.weight.outputs, router.top_k, router.scoring == "sigmoid", router.renormalize),
        *(router.num_groups, router.top_groups, router.group_experts),
        *map(_index, (router.selection_bias, router.expert_scales)),
    )


def _recurrent(recurrent: tuple[StateSpec, RecurrentLayer] | None) -> bytes:
    if recurrent is None:
        return bytes(_RECURRENT.size)
    spec, layer = recurrent
    return _RECURRENT.pack(
        *(spec.channels, spec.taps, spec.log_rows),
        *(spec.key_heads, spec.value_heads, spec.key_size, spec.value_size),
        layer.index,
        *map(
            _index, (layer.conv, layer.conv_bias, layer.decay_rates, layer.decay_bias, layer.norm)
        ),
    )


def _index(item: Buffer | Vector | Matrix | LinkCall | None) -> int:
    return item.index if item else NONE


def _view(memory: memoryview, rows: int, width: int) -> npt.NDArray[np.float32]:
    return np.frombuffer(memory, np.float32).reshape(rows, -1)[:, :width]
