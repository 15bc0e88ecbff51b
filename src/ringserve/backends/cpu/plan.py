"""Records a forward pass as the operations of csrc/plan.h, and gives its tensors buffers."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import get_args

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import Activation, AttentionLayer, Link
from ringserve.config import CacheLayout

_OPERATION = struct.Struct("16q5d")
_NONE = -1


class Kind(IntEnum):
    EMBED = 0
    ADD_NORM = 1
    LINEAR = 2
    ROPE_STORE = 3
    ATTENTION = 4
    SELECT_ROWS = 5
    SAMPLE = 6
    EXCHANGE = 7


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

    last_read: int = _NONE  # the operation's index
    index: int = _NONE


@dataclass(frozen=True)
class Tensor:
    width: int
    selected: bool  # has a row for each logits request, not for each token
    floats: Buffer
    packed: Buffer | None  # as a product reads it; None once the floats have changed in place


@dataclass(kw_only=True)
class Operation:
    kind: Kind
    source: Tensor | None = None
    residual: Tensor | None = None
    result: Tensor | None = None
    weight: Vector | Matrix | LinkCall | None = None
    activation: Activation = "silu"
    layer: AttentionLayer | None = None
    scale: float = 1.0
    eps: float = 0.0
    soft_cap: float | None = None

    @property
    def reads(self) -> tuple[Buffer | None, Buffer | None]:
        residual = self.residual.floats if self.residual else None
        if self.source is None:
            return None, residual
        return self.source.packed if self.kind == Kind.LINEAR else self.source.floats, residual

    @property
    def writes(self) -> tuple[Buffer | None, Buffer | None]:
        return (self.result.floats, self.result.packed) if self.result else (None, None)

    def encode(self) -> bytes:
        shaped = self.result or self.source
        layer = self.layer
        norms = (layer.query_norm, layer.key_norm) if layer else (None, None)
        named = (*self.reads, *self.writes, self.weight, *norms)
        return _OPERATION.pack(
            self.kind,
            shaped is not None and shaped.selected,
            self.source.width if self.source else 0,
            self.result.width if self.result else 0,
            *(item.index if item else _NONE for item in named),
            get_args(Activation).index(self.activation),
            *((layer.group, layer.index, layer.num_heads, layer.window or 0) if layer else [0] * 4),
            self.scale,
            self.eps,
            self.soft_cap or 0.0,
            *((layer.key_scale, layer.value_scale) if layer else (1, 1)),
        )


class Recorder:
    """Implements `Operators`. The native side trusts the shapes that are checked here."""

    def __init__(self, layout: CacheLayout | None) -> None:
        self._layout = layout
        self._operations: list[Operation] = []
        self.exchanges: list[LinkCall] = []
        self.vocab_size = 0

    def embed(self, table: Matrix, scale: float) -> Tensor:
        _require(not table.gated, "a gated matrix is no embedding")
        result = _new_tensor(table.inputs, selected=False)
        self._record(Operation(kind=Kind.EMBED, result=result, weight=table, scale=scale))
        return result

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Vector, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = residual or x
        _require(x.width == total.width == weight.size, "a norm's widths differ")
        _require(x.selected == total.selected, "a norm's inputs have different rows")
        result = _new_tensor(x.width, x.selected)
        self._record(
            Operation(
                kind=Kind.ADD_NORM,
                source=x,
                residual=residual,
                result=result,
                weight=weight,
                eps=eps,
            )
        )
        return result, _changed_in_place(residual) if residual else x

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        _require(not weight.gated, "a gated matrix needs gated_linear")
        return self._product(x, weight, "silu")

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        _require(weight.gated, "gated_linear needs a gated matrix")
        return self._product(x, weight, activation)

    def rope_store(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        self._check_heads(qkv, layer)
        self._record(Operation(kind=Kind.ROPE_STORE, source=qkv, layer=layer, eps=layer.norm_eps))
        return _changed_in_place(qkv)  # the queries stay where they are, at the front of each row

    def attention(self, queries: Tensor, layer: AttentionLayer) -> Tensor:
        head_size = self._check_heads(queries, layer)
        result = _new_tensor(layer.num_heads * head_size, selected=False)
        result.floats.last_read = len(self._operations)  # heads are gathered there to be packed
        self._record(
            Operation(
                kind=Kind.ATTENTION,
                source=queries,
                result=result,
                layer=layer,
                scale=layer.scale,
                soft_cap=layer.soft_cap,
            )
        )
        return result

    def select_rows(self, x: Tensor) -> Tensor:
        _require(not x.selected, "rows are selected once")
        result = _new_tensor(x.width, selected=True)
        self._record(Operation(kind=Kind.SELECT_ROWS, source=x, result=result))
        return result

    def sample(self, logits: Tensor, soft_cap: float | None) -> None:
        _require(logits.selected, "sampling needs selected rows")
        self.vocab_size = logits.width
        self._record(Operation(kind=Kind.SAMPLE, source=logits, soft_cap=soft_cap))

    def exchange(self, link: Link, x: Tensor | None, width: int | None = None) -> Tensor:
        if width is not None:
            result = _new_tensor(width, x is not None and x.selected)
            result.floats.last_read = len(self._operations)  # the link writes it in any case
        elif x is not None:
            result = Tensor(x.width, x.selected, x.floats, Buffer())
        else:
            raise ValueError("an exchange needs a tensor or a width")
        exchange = LinkCall(len(self.exchanges), link, x.width if x else 0, result.width)
        self.exchanges.append(exchange)
        self._record(Operation(kind=Kind.EXCHANGE, source=x, result=result, weight=exchange))
        return result

    def encode(self) -> bytes:
        self._assign_buffers()
        return b"".join(operation.encode() for operation in self._operations)

    def _product(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        _require(x.width == weight.inputs, "a product's widths differ")
        _require(x.packed is not None, "a product cannot read a residual or the queries")
        result = _new_tensor(weight.outputs, x.selected)
        self._record(
            Operation(
                kind=Kind.LINEAR, source=x, result=result, weight=weight, activation=activation
            )
        )
        return result

    def _check_heads(self, qkv: Tensor, layer: AttentionLayer) -> int:
        if self._layout is None:
            raise ValueError("attention needs the cache to be allocated first")
        kv_heads, head_size = self._layout.num_kv_heads, self._layout.head_size
        _require(not qkv.selected, "attention needs every token's row")
        _require(
            layer.num_heads > 0 and layer.num_heads % kv_heads == 0,
            "the query heads must share the KV heads evenly",
        )
        _require(
            qkv.width == (layer.num_heads + 2 * kv_heads) * head_size,
            "the queries, keys and values do not match the cache",
        )
        for norm in (layer.query_norm, layer.key_norm):
            _require(norm is None or norm.size == head_size, "a head's norm has the wrong size")
        return head_size

    def _record(self, operation: Operation) -> None:
        for buffer in filter(None, operation.reads):
            buffer.last_read = len(self._operations)
        self._operations.append(operation)

    def _assign_buffers(self) -> None:
        """Reuse each buffer as soon as it is dead, so that a few serve all layers."""
        tenants: list[Buffer] = []
        for now, operation in enumerate(self._operations):
            for buffer in filter(None, operation.writes):
                if buffer.last_read == _NONE or buffer.index != _NONE:
                    continue
                free = (i for i, tenant in enumerate(tenants) if tenant.last_read < now)
                buffer.index = next(free, len(tenants))
                tenants[buffer.index : buffer.index + 1] = [buffer]


def _new_tensor(width: int, selected: bool) -> Tensor:
    return Tensor(width, selected, Buffer(), Buffer())


def _changed_in_place(tensor: Tensor) -> Tensor:
    return Tensor(tensor.width, tensor.selected, tensor.floats, None)


def _view(memory: memoryview, rows: int, width: int) -> npt.NDArray[np.float32]:
    return np.frombuffer(memory, np.float32).reshape(rows, -1)[:, :width]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
