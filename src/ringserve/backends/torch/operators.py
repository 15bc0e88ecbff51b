"""The operators, computed as they are called."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringserve.backends.protocol import (
    Activation,
    AttentionLayer,
    Batch,
    ClampedSwiglu,
    Link,
    RecurrentLayer,
    Router,
)
from ringserve.backends.torch.attention import ChunkView, attend, rotate, view_chunks
from ringserve.backends.torch.cache import Cache
from ringserve.backends.torch.experts import Expert, TorchRouting, gate, route, run_experts
from ringserve.backends.torch.formats import Linear
from ringserve.backends.torch.recurrent import Recurrence
from ringserve.backends.torch.sampling import answer
from ringserve.step import ScoredToken, StepResult


@dataclass(frozen=True)
class HeadMatrices:
    matrices: list[Linear]
    inputs: int


class TorchOperators:
    """The operators of one step. Activations are float32, [tokens, features]."""

    def __init__(self, batch: Batch, cache: Cache) -> None:
        self._batch = batch
        self._cache = cache
        self._views: dict[tuple[int, int | None], list[ChunkView]] = {}
        self._probes: dict[int, Tensor] = {}  # by the chunk's index
        self._tokens: list[ScoredToken] = []

    def result(self) -> StepResult:
        return StepResult(self._tokens, [probe.tolist() for probe in self._probes.values()])

    def embed(self, table: Linear, scale: float) -> Tensor:
        return torch.stack([table.row(token) for token in self._batch.token_ids]) * scale

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total, weight, eps), total

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return (x + y) * scale

    def gate(self, x: Tensor, y: Tensor, activation: Activation) -> Tensor:
        return gate(x, y, activation)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        return weight(x)

    def gated_linear(self, x: Tensor, weight: Linear, activation: Activation) -> Tensor:
        gates, ups = weight(x).chunk(2, dim=1)
        return gate(gates, ups, activation)

    def head_linear(self, x: Tensor, weight: HeadMatrices) -> Tensor:
        parts = []
        for head, matrix in zip(x.chunk(len(weight.matrices), 1), weight.matrices, strict=True):
            parts += [head[:, : -weight.inputs], matrix(head[:, -weight.inputs :])]
        return torch.cat(parts, dim=1)

    def route(self, x: Tensor, router: Router) -> TorchRouting:
        return route(x, router)

    def experts(
        self,
        x: Tensor,
        routing: TorchRouting,
        experts: list[Expert],
        activation: Activation | ClampedSwiglu,
    ) -> Tensor:
        return run_experts(x, routing, experts, activation)

    def rope_store(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        heads = torch.unflatten(qkv, 1, (-1, self._cache.layout.groups[layer.group].head_size))
        if not layer.shares_kv:
            self._store(layer, *heads[:, layer.num_heads :].chunk(2, dim=1))
        return _head_norm(heads[:, : layer.num_heads], layer.query_norm, layer).flatten(1)

    def store_latent(self, x: Tensor, layer: AttentionLayer) -> None:
        size = self._cache.layout.groups[layer.group].head_size
        self._store(layer, x[:, None, :size], x[:, None, size:])

    def attention(self, queries: Tensor, layer: AttentionLayer) -> Tensor:
        queries = torch.unflatten(queries, 1, (layer.num_heads, -1))
        outputs = []
        for index, chunk in enumerate(self._chunks(layer)):
            output, drawn = attend(queries[chunk.rows], chunk, self._cache, layer)
            outputs.append(output)
            if chunk.probe and layer.group == 0:
                self._probes[index] = drawn + self._probes.get(index, 0)
        return torch.cat(outputs)

    def short_conv(self, bcx: Tensor, layer: RecurrentLayer) -> Tensor:
        return Recurrence(self._batch.state, self._cache, layer).short_conv(bcx)

    def delta_net(self, qkvz: Tensor, gates: Tensor, layer: RecurrentLayer) -> Tensor:
        recurrence = Recurrence(self._batch.state, self._cache, layer)
        qkv, z = qkvz.tensor_split([recurrence.spec.channels], dim=1)
        assert layer.norm is not None
        heads = _rms_norm(recurrence.delta_rule(qkv, gates), layer.norm, layer.norm_eps)
        return gate(z, heads.flatten(1), "silu")

    def exchange(self, link: Link, x: Tensor | None, width: int | None = None) -> Tensor:
        rows = len(self._batch.token_ids if x is None else x)
        target = x if x is not None and width is None else torch.empty(rows, width or 0)
        link(x, target)
        return target

    def select_rows(self, x: Tensor) -> Tensor:
        return x[[request.row for request in self._batch.logits_requests]]

    def sample(self, logits: Tensor, soft_cap: float | None) -> None:
        if soft_cap is not None:
            logits = torch.tanh(logits / soft_cap) * soft_cap
        logits_requests = self._batch.logits_requests
        self._tokens = [
            answer(row, each) for row, each in zip(logits, logits_requests, strict=True)
        ]

    def _store(self, layer: AttentionLayer, keys: Tensor, values: Tensor) -> None:
        group = self._batch.groups[layer.group]
        keys = _head_norm(keys, layer.key_norm, layer)
        if layer.uses_rope:
            keys = rotate(keys, torch.tensor(group.rope[: len(keys)]))
        values = _head_norm(values, layer.value_norm, layer)
        self._cache.store(layer, torch.tensor(group.slots), keys, values)

    def _chunks(self, layer: AttentionLayer) -> list[ChunkView]:
        key = (layer.group, layer.window)
        if key not in self._views:
            group = self._batch.groups[layer.group]
            self._views[key] = view_chunks(group, self._cache.layout.block_size, layer.window)
        return self._views[key]


def _head_norm(x: Tensor, weight: Tensor | None, layer: AttentionLayer) -> Tensor:
    return x if weight is None else _rms_norm(x, weight, layer.norm_eps)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight
