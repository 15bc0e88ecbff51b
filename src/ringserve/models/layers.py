"""The parts that a layer is made of: a mixer of tokens, and a feed-forward for each token."""

from dataclasses import dataclass
from typing import Protocol

from ringserve.backends.protocol import (
    Activation,
    AttentionLayer,
    ClampedSwiglu,
    Link,
    Operators,
    RecurrentLayer,
    Router,
    Tensor,
    Weight,
)


@dataclass(frozen=True)
class Norm:
    weight: Weight
    eps: float

    def __call__(self, ops: Operators, x: Tensor) -> Tensor:
        return self.of_sum(ops, x, None)[0]

    def of_sum(self, ops: Operators, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the norm of x + residual, and that sum as the new residual."""
        return ops.add_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True)
class Output:
    """Ends a part: sums what the ranks computed, and norms the sum in the families that do."""

    all_reduce: Link | None
    norm: Norm | None = None

    def __call__(self, ops: Operators, x: Tensor) -> Tensor:
        if self.all_reduce:
            x = ops.exchange(self.all_reduce, x)
        return self.norm(ops, x) if self.norm else x


class Mixer(Protocol):
    def __call__(self, ops: Operators, x: Tensor) -> Tensor: ...


class FeedForward(Protocol):
    def __call__(self, ops: Operators, x: Tensor, residual: Tensor) -> Tensor:
        """x is the normed residual."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv: Weight
    layer: AttentionLayer
    gate: Weight | None = None
    projection: Weight
    output: Output

    def __call__(self, ops: Operators, x: Tensor) -> Tensor:
        qkv = ops.linear(x, self.qkv)  # [tokens, (heads + 2 * KV heads) * head size]
        queries = ops.rope_store(qkv, self.layer)
        y = ops.attention(queries, self.layer)  # [tokens, heads * head size]
        if self.gate is not None:
            y = ops.gate(ops.linear(x, self.gate), y, "sigmoid")
        return self.output(ops, ops.linear(y, self.projection))


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    inward: Weight
    layer: RecurrentLayer
    projection: Weight
    output: Output

    def __call__(self, ops: Operators, x: Tensor) -> Tensor:
        x = ops.short_conv(ops.linear(x, self.inward), self.layer)  # [tokens, channels]
        return self.output(ops, ops.linear(x, self.projection))


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    inward: Weight
    gates: Weight
    layer: RecurrentLayer
    projection: Weight
    output: Output

    def __call__(self, ops: Operators, x: Tensor) -> Tensor:
        qkvz, gates = ops.linear(x, self.inward), ops.linear(x, self.gates)
        x = ops.delta_net(qkvz, gates, self.layer)  # [tokens, value heads * value size]
        return self.output(ops, ops.linear(x, self.projection))


@dataclass(frozen=True, kw_only=True)
class Mlp:
    gate_up: Weight
    down: Weight
    activation: Activation
    output: Output

    def __call__(self, ops: Operators, x: Tensor, residual: Tensor) -> Tensor:
        x = ops.gated_linear(x, self.gate_up, self.activation)  # [tokens, intermediate]
        return self.output(ops, ops.linear(x, self.down))


@dataclass(frozen=True, kw_only=True)
class Moe:
    router: Router
    experts: Weight
    activation: Activation | ClampedSwiglu
    shared: FeedForward | None  # its output is left to this layer's: one all-reduce serves both
    output: Output

    def __call__(self, ops: Operators, x: Tensor, residual: Tensor) -> Tensor:
        y = ops.experts(x, ops.route(x, self.router), self.experts, self.activation)
        if self.shared:
            y = ops.add(y, self.shared(ops, x, residual))
        return self.output(ops, y)


@dataclass(frozen=True, kw_only=True)
class MoeBesideMlp:
    """Gemma 4's feed-forward. The MLP, the router and the experts each norm the residual."""

    mlp: Mlp
    router_norm: Norm
    router: Router
    experts_norm: Norm
    experts: Weight
    experts_output: Output
    output_norm: Norm

    def __call__(self, ops: Operators, x: Tensor, residual: Tensor) -> Tensor:
        routing = ops.route(self.router_norm(ops, residual), self.router)
        y = self.experts_norm(ops, residual)
        y = self.experts_output(ops, ops.experts(y, routing, self.experts, self.mlp.activation))
        return self.output_norm(ops, ops.add(self.mlp(ops, x, residual), y))


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """In Gemma 4's small models, each layer looks the token up again, under a gate."""

    table: Weight
    table_scale: float
    table_output: Output
    context: Weight  # projects the model's own embedding
    context_norm: Norm
    gate: Weight
    activation: Activation
    projection: Weight
    output_norm: Norm

    def __call__(self, ops: Operators, hidden: Tensor, embeddings: Tensor) -> Tensor:
        own = self.table_output(ops, ops.embed(self.table, self.table_scale))
        context = self.context_norm(ops, ops.linear(embeddings, self.context))
        x = ops.add(own, context, 2**-0.5)  # [tokens, per-layer size]
        x = ops.gate(ops.linear(hidden, self.gate), x, self.activation)
        return self.output_norm(ops, ops.linear(x, self.projection))
