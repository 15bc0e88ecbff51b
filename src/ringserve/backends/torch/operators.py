"""The operators, computed as they are called."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ringserve.backends.protocol import Activation, AttentionLayer, Batch, Link
from ringserve.backends.torch.attention import ChunkView, attend, rotate, view_chunks
from ringserve.backends.torch.cache import Cache
from ringserve.backends.torch.formats import Linear
from ringserve.backends.torch.sampling import answer
from ringserve.step import ScoredToken, StepResult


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

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        return weight(x)

    def gated_linear(self, x: Tensor, weight: Linear, activation: Activation) -> Tensor:
        gate, up = weight(x).chunk(2, dim=1)
        return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")) * up

    def rope_store(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        layout, group = self._cache.layout, self._batch.groups[layer.group]
        heads = torch.unflatten(qkv, 1, (-1, layout.head_size))
        queries, keys, values = heads.tensor_split([layer.num_heads, -layout.num_kv_heads], dim=1)
        if layer.query_norm is not None:
            queries = _rms_norm(queries, layer.query_norm, layer.norm_eps)
        if layer.key_norm is not None:
            keys = _rms_norm(keys, layer.key_norm, layer.norm_eps)
        keys = rotate(keys, torch.tensor(group.rope[: len(keys)]))
        self._cache.store(layer, torch.tensor(group.slots), keys, values)
        return queries

    def attention(self, queries: Tensor, layer: AttentionLayer) -> Tensor:
        outputs = []
        for index, chunk in enumerate(self._chunks(layer)):
            output, drawn = attend(queries[chunk.rows], chunk, self._cache, layer)
            outputs.append(output)
            if chunk.probe and layer.group == 0:
                self._probes[index] = drawn + self._probes.get(index, 0)
        return torch.cat(outputs)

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

    def _chunks(self, layer: AttentionLayer) -> list[ChunkView]:
        key = (layer.group, layer.window)
        if key not in self._views:
            group = self._batch.groups[layer.group]
            self._views[key] = view_chunks(group, self._cache.layout.block_size, layer.window)
        return self._views[key]


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight
