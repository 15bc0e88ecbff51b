"""Latent attention (MLA): each token caches one compressed vector for all heads.

A checkpoint has a matrix that expands the latent into every head's key and value. Here the latent
is never expanded. The key's half of that matrix is applied to the query instead, and the value's
half to the result, which is known as weight absorption.
"""

from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import (
    AttentionLayer,
    HostMatrix,
    Operators,
    QuantizedMatrix,
    Tensor,
    Weight,
)
from ringserve.models.attention_loader import attention_layer
from ringserve.models.layer_config import LatentAttentionConfig
from ringserve.models.layers import Norm, Output
from ringserve.models.quantized import widen
from ringserve.models.shard_loader import ShardLoader, cut
from ringserve.models.weights import ALL

_NORM_EPS = 1e-6  # the models' own code does not pass rms_norm_eps to these norms

_Order = npt.NDArray[np.intp]


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    key_latent: Weight
    query_compression: tuple[Weight, Norm] | None
    queries: Weight
    into_latent: Weight
    layer: AttentionLayer
    from_latent: Weight
    projection: Weight
    output: Output

    def __call__(self, ops: Operators, x: Tensor) -> Tensor:
        ops.store_latent(ops.linear(x, self.key_latent), self.layer)  # [tokens, rotary + latent]
        if self.query_compression:
            weight, norm = self.query_compression
            x = norm(ops, ops.linear(x, weight))
        x = ops.linear(x, self.queries)  # [tokens, heads * (rotary + content)]
        x = ops.head_linear(x, self.into_latent)  # [tokens, heads * (rotary + latent)]
        x = ops.attention(x, self.layer)  # [tokens, heads * latent]
        x = ops.head_linear(x, self.from_latent)  # [tokens, heads * value size]
        return self.output(ops, ops.linear(x, self.projection))


def load_latent_attention(
    loader: ShardLoader, number: int, config: LatentAttentionConfig, output: Output
) -> LatentAttention:
    """Every rank of a stage computes and caches the whole latent, and has its own query heads."""
    prefix, backend = f"model.layers.{number}.self_attn", loader.backend
    heads, rank = loader.shard.heads(config)[0], config.query_rank

    compression = None
    if rank:
        down = loader.by_outputs([(f"{prefix}.q_a_proj", rank, ALL)], config.qkv_bias)
        norm = Norm(loader.norm_weight(f"{prefix}.q_a_layernorm", rank), _NORM_EPS)
        compression = backend.load_linear(*down), norm
    into_latent, from_latent = _load_expansion(loader, prefix, config, heads)
    inputs = config.num_heads * config.value_size, cut(heads, config.value_size)
    matrix, bias = loader.by_inputs(f"{prefix}.o_proj", *inputs, config.output_bias)
    layer = attention_layer(loader, prefix, number, config)
    return LatentAttention(
        key_latent=_load_key_latent(loader, f"{prefix}.kv_a_proj_with_mqa", config),
        query_compression=compression,
        queries=_load_queries(
            loader, f"{prefix}.{'q_b_proj' if rank else 'q_proj'}", config, heads
        ),
        into_latent=into_latent,
        layer=replace(
            layer,
            value_norm=loader.norm_weight(f"{prefix}.kv_a_layernorm", config.latent_size),
            norm_eps=_NORM_EPS,
            value_scale=layer.key_scale,  # checkpoints calibrate one scale for both
        ),
        from_latent=from_latent,
        projection=backend.load_linear([matrix], bias),
        output=output,
    )


def _load_key_latent(loader: ShardLoader, name: str, config: LatentAttentionConfig) -> Weight:
    order = _rotary_first(config.latent_size, config)
    (matrix,), bias = loader.by_outputs([(name, len(order), ALL)], config.qkv_bias)
    bias = None if bias is None else bias[order]
    return loader.backend.load_linear([_reordered(matrix, order)], bias)


def _load_queries(
    loader: ShardLoader, name: str, config: LatentAttentionConfig, heads: range
) -> Weight:
    head = _rotary_first(config.content_size, config)
    shape = config.num_heads * len(head), config.query_rank or loader.hidden
    matrix = loader.source.matrix(name, *shape, rows=cut(heads, len(head)))
    order = (np.arange(len(heads))[:, None] * len(head) + head).ravel()
    return loader.backend.load_linear([_reordered(matrix, order)])


def _load_expansion(
    loader: ShardLoader, prefix: str, config: LatentAttentionConfig, heads: range
) -> tuple[Weight, Weight]:
    """A quantised matrix is widened: its scales would lie the wrong way in the transposed half."""
    size = config.content_size + config.value_size
    matrix = loader.source.matrix(
        f"{prefix}.kv_b_proj", config.num_heads * size, config.latent_size, rows=cut(heads, size)
    )
    floats = widen(matrix) if isinstance(matrix, QuantizedMatrix) else matrix
    keys, values = np.split(floats.reshape(len(heads), size, -1), [config.content_size], axis=1)
    return loader.backend.load_heads(keys.transpose(0, 2, 1)), loader.backend.load_heads(values)


def _reordered(matrix: HostMatrix, outputs: _Order) -> HostMatrix:
    if not isinstance(matrix, QuantizedMatrix):
        return matrix[outputs]
    zero_points = None if matrix.zero_points is None else matrix.zero_points[outputs]
    return replace(
        matrix, codes=matrix.codes[outputs], scales=matrix.scales[outputs], zero_points=zero_points
    )


def _rotary_first(others: int, config: LatentAttentionConfig) -> _Order:
    """A head's outputs in the operators' order: RoPE turns the first ones, and pairs their halves.

    A checkpoint has them last, and as a rule pairs neighbours. Queries and keys are reordered
    alike, so their products stay the same.
    """
    rotary = np.arange(others, others + config.head_size)
    halves = [rotary[::2], rotary[1::2]] if config.interleaved_rope else [rotary]
    return np.concatenate([*halves, np.arange(others)])
