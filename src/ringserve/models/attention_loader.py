"""Loads a layer's attention."""

import numpy as np

from ringserve.backends.protocol import AttentionLayer
from ringserve.models.layer_config import AttentionConfig
from ringserve.models.layers import Attention, Output
from ringserve.models.shard_loader import ShardLoader, cut


def load_attention(
    loader: ShardLoader, number: int, config: AttentionConfig, output: Output
) -> Attention:
    prefix = f"model.layers.{number}.self_attn"
    heads, kv_heads = loader.shard.heads(config)
    size = config.head_size
    width, own = config.num_heads * size, cut(heads, size)
    projections, gate = [(f"{prefix}.q_proj", width, own)], None
    if config.output_gate:  # each head has its queries' rows, and then its gate's
        halves = range(2 * heads.start, 2 * heads.stop)
        parts = [(f"{prefix}.q_proj", 2 * width, cut(range(i, i + 1), size)) for i in halves]
        projections = parts[::2]
        gate = loader.backend.load_linear(*loader.by_outputs(parts[1::2], config.qkv_bias))
    if config.kv_source is None:
        projections += [
            (f"{prefix}.{name}", config.num_kv_heads * size, cut(kv_heads, size))
            for name in ("k_proj", "k_proj" if config.keys_as_values else "v_proj")
        ]
    matrix, bias = loader.by_inputs(f"{prefix}.o_proj", width, own, config.output_bias)
    return Attention(
        qkv=loader.backend.load_linear(*loader.by_outputs(projections, config.qkv_bias)),
        layer=attention_layer(loader, prefix, number, config),
        gate=gate,
        projection=loader.backend.load_linear([matrix], bias),
        output=output,
    )


def attention_layer(
    loader: ShardLoader, prefix: str, number: int, config: AttentionConfig
) -> AttentionLayer:
    (heads, _), groups = loader.shard.heads(config), loader.config.groups
    size, stores = config.head_size, config.kv_source is None
    owner = number if config.kv_source is None else config.kv_source
    group = next(i for i, group in enumerate(groups) if owner in group.layers)
    key_scale, value_scale = loader.source.cache_scales(f"model.layers.{owner}.self_attn")
    vectors = {}
    if config.head_norms:
        vectors["query_norm"] = loader.norm_weight(f"{prefix}.q_norm", size)
    if config.head_norms and stores:
        vectors["key_norm"] = loader.norm_weight(f"{prefix}.k_norm", size)
    if loader.family.value_norm and stores:
        vectors["value_norm"] = loader.backend.load_vector(np.ones(size, np.float32))
    if loader.family.sink_logits:
        sinks = loader.floats(f"{prefix}.sinks", config.num_heads, rows=cut(heads))
        vectors["sink_logits"] = loader.backend.load_vector(sinks)
    return AttentionLayer(
        group=group,
        index=loader.shard.layers_of(groups[group]).index(owner),
        num_heads=len(heads),
        scale=config.scale,
        soft_cap=config.soft_cap,
        window=config.window,
        norm_eps=loader.config.norm_eps,
        key_scale=key_scale,
        value_scale=value_scale,
        uses_rope=config.uses_rope,
        shares_kv=not stores,
        **vectors,
    )
