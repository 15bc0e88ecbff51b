"""Loads a layer's short convolution or Gated DeltaNet."""

import numpy as np

from ringserve.backends.protocol import RecurrentLayer, Weight
from ringserve.models.layers import DeltaNet, Output, ShortConv
from ringserve.models.recurrent_config import DeltaNetConfig, ShortConvConfig
from ringserve.models.shard_loader import ShardLoader, cut


def load_short_conv(
    loader: ShardLoader, number: int, config: ShortConvConfig, output: Output
) -> ShortConv:
    prefix, hidden, backend = f"model.layers.{number}.conv", loader.hidden, loader.backend
    own = cut(loader.shard.mlp(hidden))
    thirds = [(f"{prefix}.in_proj", 3 * hidden, _moved(own, part * hidden)) for part in range(3)]
    matrix, bias = loader.by_inputs(f"{prefix}.out_proj", hidden, own, config.bias)
    return ShortConv(
        inward=backend.load_linear(*loader.by_outputs(thirds, config.bias)),
        layer=RecurrentLayer(
            index=loader.shard.recurrent_layers(loader.config).index(number),
            conv=_conv(loader, f"{prefix}.conv", hidden, config.taps, [own]),
            conv_bias=(
                backend.load_vector(loader.floats(f"{prefix}.conv.bias", hidden, own))
                if config.bias
                else None
            ),
        ),
        projection=backend.load_linear([matrix], bias),
        output=output,
    )


def load_delta_net(
    loader: ShardLoader, number: int, config: DeltaNetConfig, output: Output
) -> DeltaNet:
    prefix, backend = f"model.layers.{number}.linear_attn", loader.backend
    heads, key_heads = loader.shard.delta_heads(config)
    keys, values = config.key_heads * config.key_size, config.num_heads * config.value_size
    own_keys, own_values = cut(key_heads, config.key_size), cut(heads, config.value_size)
    channels = 2 * keys + values
    qkv = [own_keys, _moved(own_keys, keys), _moved(own_values, 2 * keys)]
    inward = [(f"{prefix}.in_proj_qkv", channels, rows) for rows in qkv]
    inward.append((f"{prefix}.in_proj_z", values, own_values))
    # These two are a matrix of their own, because quantised checkpoints leave them in floats.
    gates = [(f"{prefix}.in_proj_{name}", config.num_heads, cut(heads)) for name in "ba"]
    log_rates, decay_bias = (
        loader.floats(f"{prefix}.{name}", config.num_heads, cut(heads))
        for name in ("A_log", "dt_bias")
    )
    matrix, _ = loader.by_inputs(f"{prefix}.out_proj", values, own_values, bias=False)
    return DeltaNet(
        inward=backend.load_linear(*loader.by_outputs(inward)),
        gates=backend.load_linear(*loader.by_outputs(gates)),
        layer=RecurrentLayer(
            index=loader.shard.recurrent_layers(loader.config).index(number),
            conv=_conv(loader, f"{prefix}.conv1d", channels, config.taps, qkv),
            decay_rates=backend.load_vector(np.exp(log_rates)),
            decay_bias=backend.load_vector(decay_bias),
            # Unlike the family's other norms, this one's weights have no offset.
            norm=backend.load_vector(loader.floats(f"{prefix}.norm.weight", config.value_size)),
            norm_eps=loader.config.norm_eps,
        ),
        projection=backend.load_linear([matrix]),
        output=output,
    )


def _conv(loader: ShardLoader, name: str, channels: int, taps: int, runs: list[slice]) -> Weight:
    parts = [loader.source.read(f"{name}.weight", channels, 1, taps, rows=rows) for rows in runs]
    return loader.backend.load_vector(np.concatenate(parts)[:, 0].T.ravel())


def _moved(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)
