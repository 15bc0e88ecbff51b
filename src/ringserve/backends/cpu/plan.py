"""Records a forward pass as native operations, and gives its tensors buffers."""

from dataclasses import dataclass, field, replace
from typing import Any

from ringserve.backends.cpu.operations import (
    NONE,
    Buffer,
    CpuHeadMatrices,
    Experts,
    Kind,
    LinkCall,
    Matrix,
    Operation,
    Vector,
)
from ringserve.backends.protocol import (
    Activation,
    AttentionLayer,
    ClampedSwiglu,
    Link,
    RecurrentLayer,
    Router,
)
from ringserve.config import CacheLayout, KvCacheSpec, StateSpec


@dataclass(frozen=True)
class Tensor:
    width: int
    selected: bool  # has a row for each logits request, not for each token
    floats: Buffer
    producer: Operation | None = None  # None once the floats have changed in place
    packed: dict[str, Buffer] = field(default_factory=dict)  # as matmuls read it, by their format


@dataclass(frozen=True)
class CpuRouting:
    router: Router
    choices: Tensor


class Recorder:
    """Implements `Operators`. The native side trusts the shapes that are checked here."""

    def __init__(self, layout: CacheLayout | None) -> None:
        self._layout = layout
        self._operations: list[Operation] = []
        self.exchanges: list[LinkCall] = []
        self.vocab_size = 0

    def embed(self, table: Matrix, scale: float) -> Tensor:
        _require(not table.gated, "a gated matrix is no embedding")
        return self._produce(Kind.EMBED, None, table.inputs, weight=table, scale=scale)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Vector, eps: float
    ) -> tuple[Tensor, Tensor]:
        _require(x.width == weight.size, "a norm's widths differ")
        operand = _operand(x, residual) if residual else None
        result = self._produce(Kind.ADD_NORM, x, x.width, operand=operand, weight=weight, eps=eps)
        return result, _changed_in_place(residual) if residual else x

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return self._produce(Kind.ADD, x, x.width, operand=_operand(x, y), scale=scale)

    def gate(self, x: Tensor, y: Tensor, activation: Activation) -> Tensor:
        return self._produce(Kind.GATE, x, x.width, operand=_operand(x, y), activation=activation)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        _require(not weight.gated, "a gated matrix needs gated_linear")
        return self._multiply(Kind.LINEAR, x, weight, weight.outputs)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        _require(weight.gated, "gated_linear needs a gated matrix")
        return self._multiply(Kind.LINEAR, x, weight, weight.outputs, activation=activation)

    def head_linear(self, x: Tensor, weight: CpuHeadMatrices) -> Tensor:
        first, heads = weight.first, weight.count
        _require(x.width % heads == 0 and x.width >= heads * first.inputs, "a head is too narrow")
        width = x.width + heads * (first.outputs - first.inputs)
        return self._keep_floats(
            self._produce(Kind.HEAD_LINEAR, x, width, weight=first, num_heads=heads)
        )

    def route(self, x: Tensor, router: Router) -> CpuRouting:
        count, groups = router.weight.outputs, router.num_groups
        for vector in (router.expert_scales, router.selection_bias):
            _require(vector is None or vector.size == count, "a router's vectors differ in size")
        _require(
            0 < router.top_groups <= groups
            and count % groups == 0
            and 0 < router.top_k <= count // groups * router.top_groups,
            "a router chooses more experts than it has",
        )
        logits = self.linear(x, router.weight)
        # Each choice is an expert's index and its weight.
        return CpuRouting(
            router, self._produce(Kind.ROUTE, logits, 2 * router.top_k, router=router)
        )

    def experts(
        self,
        x: Tensor,
        routing: CpuRouting,
        experts: Experts,
        activation: Activation | ClampedSwiglu,
    ) -> Tensor:
        gate_up, down, router = experts.gate_up, experts.down, routing.router
        _require(
            (router.weight.outputs, routing.choices.selected) == (experts.count, x.selected),
            "the routing is for other experts or other rows",
        )
        _require(gate_up.outputs == down.inputs, "an expert's matrices do not fit together")
        fields = {"operand": routing.choices.floats, "activation": activation, "router": router}
        if experts.ordered:  # each expert packs the rows for itself
            _require(x.width == gate_up.inputs, "a matmul's widths differ")
            return self._produce(Kind.EXPERTS, x, down.outputs, weight=gate_up, **fields)
        return self._multiply(Kind.EXPERTS, x, gate_up, down.outputs, **fields)

    def rope_store(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        _require(not self._check_heads(qkv, layer).latent_size, "a latent needs store_latent")
        self._consume(Kind.ROPE_STORE, qkv, layer=layer, eps=layer.norm_eps)
        return _changed_in_place(qkv)  # the queries stay where they are, at the front of each row

    def store_latent(self, x: Tensor, layer: AttentionLayer) -> None:
        spec = self._cache_spec(x, layer)
        _require(
            x.width == spec.query_size > spec.head_size and spec.num_kv_heads == 1,
            "the key and the latent do not match the cache",
        )
        # To the kernel, these are a key and a value with no queries in front of them.
        self._consume(Kind.ROPE_STORE, x, layer=replace(layer, num_heads=0), eps=layer.norm_eps)

    def attention(self, queries: Tensor, layer: AttentionLayer) -> Tensor:
        width = layer.num_heads * self._check_heads(queries, layer).value_size
        fields = {"layer": layer, "scale": layer.scale, "soft_cap": layer.soft_cap}
        return self._keep_floats(self._produce(Kind.ATTENTION, queries, width, **fields))

    def short_conv(self, bcx: Tensor, layer: RecurrentLayer) -> Tensor:
        spec = self._check_state(bcx, layer)
        _require(not spec.value_heads and bcx.width == 3 * spec.channels, "B, C and x do not fit")
        result = self._produce(Kind.RECURRENT, bcx, spec.channels, recurrent=(spec, layer))
        return self._keep_floats(result)

    def delta_net(self, qkvz: Tensor, gates: Tensor, layer: RecurrentLayer) -> Tensor:
        spec = self._check_state(qkvz, layer)
        heads, width = spec.value_heads, spec.value_heads * spec.value_size
        _require(
            spec.channels == 2 * spec.key_heads * spec.key_size + width
            and (qkvz.width, gates.width, gates.selected)
            == (spec.channels + width, 2 * heads, False),
            "DeltaNet's inputs do not match the state",
        )
        sizes = [v and v.size for v in (layer.decay_rates, layer.decay_bias, layer.norm)]
        _require(sizes == [heads, heads, spec.value_size], "DeltaNet's vectors have wrong sizes")
        fields = {"operand": gates.floats, "eps": layer.norm_eps, "recurrent": (spec, layer)}
        return self._keep_floats(self._produce(Kind.RECURRENT, qkvz, width, **fields))

    def select_rows(self, x: Tensor) -> Tensor:
        _require(not x.selected, "rows are selected once")
        return self._produce(Kind.SELECT_ROWS, x, x.width, selected=True)

    def sample(self, logits: Tensor, soft_cap: float | None) -> None:
        _require(logits.selected, "sampling needs selected rows")
        self.vocab_size = logits.width
        self._consume(Kind.SAMPLE, logits, soft_cap=soft_cap)

    def exchange(self, link: Link, x: Tensor | None, width: int | None = None) -> Tensor:
        source_width = x.width if x else 0
        _require(x is not None or width is not None, "an exchange needs a tensor or a width")
        call = LinkCall(len(self.exchanges), link, source_width, width or source_width)
        self.exchanges.append(call)
        output = x.floats if x and width is None else Buffer()
        result = self._produce(Kind.EXCHANGE, x, call.target_width, output=output, weight=call)
        return self._keep_floats(result)

    def encode(self) -> bytes:
        self._assign_buffers()
        return b"".join(operation.encode() for operation in self._operations)

    def _consume(self, kind: Kind, x: Tensor | None, **fields: Any) -> Operation:
        """Record an operation that reads the floats of x, unless `fields` say otherwise."""
        if x is not None:
            fields = {"selected": x.selected, "input_width": x.width, "input": x.floats} | fields
        operation = Operation(kind=kind, **fields)
        for buffer in filter(None, (operation.input, operation.operand)):
            buffer.last_read = len(self._operations)
        self._operations.append(operation)
        return operation

    def _produce(self, kind: Kind, x: Tensor | None, width: int, **fields: Any) -> Tensor:
        output = fields.pop("output", Buffer())
        operation = self._consume(kind, x, output_width=width, output=output, **fields)
        return Tensor(width, operation.selected, output, operation)

    def _keep_floats(self, result: Tensor) -> Tensor:
        """For an operation that writes its floats even if only its packed rows are read."""
        result.floats.last_read = len(self._operations) - 1
        return result

    def _multiply(self, kind: Kind, x: Tensor, weight: Matrix, width: int, **fields: Any) -> Tensor:
        _require(x.width == weight.inputs, "a matmul's widths differ")
        return self._produce(kind, x, width, input=self._pack(x, weight), weight=weight, **fields)

    def _pack(self, x: Tensor, reader: Matrix) -> Buffer:
        """The rows as `reader` takes them. Their producer packs them if it can, while in cache."""
        wanted, packer = reader.packing, x.producer
        if wanted not in x.packed:
            if packer is None or not _can_pack(packer, wanted):
                packer = self._consume(Kind.PACK, x, output_width=x.width, output=x.floats)
            packer.packed = x.packed[wanted] = Buffer()
            packer.packed_for = reader
        return x.packed[wanted]

    def _cache_spec(self, x: Tensor, layer: AttentionLayer) -> KvCacheSpec:
        if self._layout is None:
            raise ValueError("attention needs the cache to be allocated first")
        _require(0 <= layer.group < len(self._layout.groups), "a layer lies outside the cache")
        _require(not x.selected, "attention needs every token's row")
        spec = self._layout.groups[layer.group]
        sizes = spec.head_size, spec.head_size, spec.value_size
        norms = layer.query_norm, layer.key_norm, layer.value_norm
        for norm, size in zip(norms, sizes, strict=True):
            _require(norm is None or norm.size == size, "a head's norm has the wrong size")
        return spec

    def _check_heads(self, qkv: Tensor, layer: AttentionLayer) -> KvCacheSpec:
        spec = self._cache_spec(qkv, layer)
        _require(
            layer.num_heads > 0 and layer.num_heads % spec.num_kv_heads == 0,
            "the query heads must share the KV heads evenly",
        )
        stored = 0 if layer.shares_kv or spec.latent_size else 2 * spec.num_kv_heads
        _require(
            qkv.width == (layer.num_heads + stored) * spec.query_size,
            "the queries, keys and values do not match the cache",
        )
        sinks = layer.sink_logits
        _require(sinks is None or sinks.size == layer.num_heads, "each head needs a sink logit")
        return spec

    def _check_state(self, x: Tensor, layer: RecurrentLayer) -> StateSpec:
        if self._layout is None or (spec := self._layout.state) is None:
            raise ValueError("a recurrent layer needs a cache with a state")
        _require(0 <= layer.index < spec.num_layers, "a layer lies outside the state")
        _require(not x.selected, "a recurrent layer needs every token's row")
        _require(
            spec.channels % 16 == spec.key_size % 16 == spec.value_size % 16 == 0,
            "a recurrent layer's sizes must be multiples of 16",
        )
        _require(
            layer.conv.size == spec.taps * spec.channels
            and (layer.conv_bias is None or layer.conv_bias.size == spec.channels),
            "a convolution's weights do not match the state",
        )
        return spec

    def _assign_buffers(self) -> None:
        """Reuse each buffer as soon as it is dead, so that a few serve all layers."""
        holders: list[Buffer] = []
        for now, operation in enumerate(self._operations):
            for buffer in filter(None, (operation.output, operation.packed)):
                if buffer.last_read == NONE or buffer.index != NONE:
                    continue
                free = (i for i, holder in enumerate(holders) if holder.last_read < now)
                buffer.index = next(free, len(holders))
                holders[buffer.index : buffer.index + 1] = [buffer]


def _can_pack(producer: Operation, packing: str) -> bool:
    """An operation packs its result in one format, and a matmul only in its own."""
    if producer.packed is not None:
        return False
    if producer.kind == Kind.LINEAR and isinstance(producer.weight, Matrix):
        return producer.weight.input_format == packing
    return True


def _operand(x: Tensor, y: Tensor) -> Buffer:
    _require((x.width, x.selected) == (y.width, y.selected), "two operands' shapes differ")
    return y.floats


def _changed_in_place(tensor: Tensor) -> Tensor:
    return Tensor(tensor.width, tensor.selected, tensor.floats)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
