"""The recurrent layers of a hybrid model, from config.json."""

from dataclasses import dataclass

from ringserve.models.families import Family
from ringserve.models.settings import Settings

MAX_TAPS = 8
MAX_STATE_HEAD_SIZE = 256
_VECTOR = 16  # the kernels take channels in runs of this many
_FULL = "full_attention"


@dataclass(frozen=True, kw_only=True)
class ShortConvConfig:
    """LFM2's gated causal convolution, over as many channels as the hidden size."""

    taps: int
    bias: bool


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """Gated DeltaNet. Each query and key head serves an equal run of value heads."""

    taps: int
    key_heads: int
    num_heads: int  # of values
    key_size: int
    value_size: int


RecurrentConfig = ShortConvConfig | DeltaNetConfig


def read_recurrent_layers(
    config: Settings, family: Family, count: int
) -> dict[int, RecurrentConfig]:
    """By layer number. The other layers attend."""
    mixer: RecurrentConfig
    match family.recurrent:
        case None:
            return {}
        case "linear_attention":
            mixer, interval = _read_delta_net(config), config.count("full_attention_interval")
            attending = list(range(interval - 1, count, interval))
        case "conv":
            mixer, attending = _read_short_conv(config), config.get("full_attn_idxs", range(count))
            if not isinstance(attending, list | range):
                raise config.invalid("full_attn_idxs", "a list of layer numbers")
    kinds = _FULL, family.recurrent
    types = config.get("layer_types", [kinds[layer not in attending] for layer in range(count)])
    valid = isinstance(types, list) and all(kind in kinds for kind in types)
    if not valid or len(types) != count or _FULL not in types:
        raise config.invalid("layer_types", f"{' or '.join(kinds)} for each layer, with a {_FULL}")
    return {layer: mixer for layer, kind in enumerate(types) if kind != _FULL}


def _read_short_conv(config: Settings) -> ShortConvConfig:
    _channels(config, "hidden_size")
    taps = config.count("conv_L_cache", most=MAX_TAPS)
    return ShortConvConfig(taps=taps, bias=bool(config.get("conv_bias")))


def _read_delta_net(config: Settings) -> DeltaNetConfig:
    for key in ("hidden_act", "output_gate_type"):
        if config.get(key, "silu") not in ("silu", "swish"):
            raise config.invalid(key, "silu in this family")
    key_heads = config.count("linear_num_key_heads")
    num_heads = config.count("linear_num_value_heads")
    if num_heads % key_heads:
        raise config.invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")
    return DeltaNetConfig(
        taps=config.count("linear_conv_kernel_dim", most=MAX_TAPS),
        key_heads=key_heads,
        num_heads=num_heads,
        key_size=_channels(config, "linear_key_head_dim", MAX_STATE_HEAD_SIZE),
        value_size=_channels(config, "linear_value_head_dim", MAX_STATE_HEAD_SIZE),
    )


def _channels(config: Settings, key: str, most: float = float("inf")) -> int:
    if (size := config.count(key, most=most)) % _VECTOR:
        raise config.invalid(key, f"a multiple of {_VECTOR}")
    return size
