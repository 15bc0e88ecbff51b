"""Each layer's mixer and feed-forward, from config.json, and the layer groups of the cache."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from ringserve.backends.protocol import ClampedSwiglu
from ringserve.models.families import Family
from ringserve.models.recurrent_config import RecurrentConfig, read_recurrent_layers
from ringserve.models.rope import Rope, read_rope, yarn_score_scale
from ringserve.models.settings import Settings

MAX_HEAD_SIZE = 512  # and of a latent
MAX_ROTATED_KEY_SIZE = 64  # beside a latent
MAX_LAYERS = 1024
MAX_EXPERTS = 1024

_FULL, _SLIDING = "full_attention", "sliding_attention"
# These follow from other keys there. Sarvam's `use_qk_norm` means the latent's own norm.
_REPEATED_IN_LATENT_ATTENTION = (
    *("head_dim", "q_head_dim", "qk_head_dim", "num_key_value_heads", "use_qk_norm"),
    "default_theta",
)
_GATED_SHARED_SIZE = "shared_expert_intermediate_size"
_PER_LAYER_KEYS = {"head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size"}


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_size: int
    window: int | None
    rope: Rope
    uses_rope: bool
    scale: float
    soft_cap: float | None
    qkv_bias: bool
    output_bias: bool
    head_norms: bool
    keys_as_values: bool  # the values come from the keys' projection
    output_gate: bool = False  # a head's queries are followed by a sigmoid gate for its output
    kv_source: int | None = None  # the earlier layer whose keys and values this one reads
    latent_size: int = 0


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(AttentionConfig):
    """It has one KV head, and `head_size` is only the part of a head that RoPE turns."""

    content_size: int  # the rest of a query head, which meets the expanded latent
    value_size: int  # of a head's expanded value
    query_rank: int  # of the queries' own compression; 0 for none
    interleaved_rope: bool  # the checkpoint pairs neighbouring dimensions


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """`backends.protocol.Router` says how the experts are chosen."""

    num_experts: int
    top_k: int
    intermediate_size: int
    scoring: Literal["softmax", "sigmoid"]
    renormalize: bool
    scale: float
    selection_bias: bool
    num_groups: int
    top_groups: int
    group_experts: Literal[1, 2]
    gating: ClampedSwiglu | None  # in place of the model's activation
    shared_gate: bool  # the shared experts' output is weighed by a sigmoid of its own


MixerConfig = AttentionConfig | RecurrentConfig


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    mixer: MixerConfig
    mlp_size: int  # of the MLP that every token passes: dense, or the shared experts; 0 for none
    moe: MoeConfig | None

    @property
    def attention(self) -> AttentionConfig:
        """The mixer of a layer that is known to attend, such as one of a layer group."""
        assert isinstance(self.mixer, AttentionConfig)
        return self.mixer

    @property
    def kv_source(self) -> int | None:
        return self.mixer.kv_source if isinstance(self.mixer, AttentionConfig) else None


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share a window, a RoPE table, a head shape and so a block table."""

    layers: tuple[int, ...]
    window: int | None
    rope: Rope
    num_kv_heads: int
    head_size: int
    latent_size: int


def read_layers(config: Settings, family: Family) -> tuple[LayerConfig, ...]:
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    uses_rope = _layers_with_rope(config, family, count)
    recurrent = read_recurrent_layers(config, family, count)
    types = [_FULL] * count if family.recurrent else _layer_types(config, family, uses_rope)
    kv_sources = _kv_sources(config, family, types)
    layers: list[LayerConfig] = []
    for number, own in enumerate(_layer_settings(config, family, types)):
        attention = _read_attention(own, family, types[number], uses_rope[number])
        if (source := kv_sources[number]) is not None:
            attention = replace(layers[source].attention, kv_source=source)
        moe = _read_moe(own, family) if _has_experts(own, family, number) else None
        if moe is None or family.experts_beside_mlp:
            doubled = source is not None and own.get("use_double_wide_mlp")
            mlp_size = _mlp_size(own, family) * (2 if doubled else 1)
        else:
            mlp_size = _shared_experts_size(own, family, moe)
        mixer: MixerConfig = recurrent.get(number) or attention
        layers.append(LayerConfig(mixer=mixer, mlp_size=mlp_size, moe=moe))
    return tuple(layers)


def group_layers(layers: tuple[LayerConfig, ...]) -> tuple[LayerGroup, ...]:
    """Deal the layers that cache into groups of about one size, so that one pool serves all."""
    kinds: dict[LayerGroup, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers):
        each = layer.mixer
        if isinstance(each, AttentionConfig) and each.kv_source is None:
            shape = each.num_kv_heads, each.head_size, each.latent_size
            kind = LayerGroup((), each.window, each.rope, *shape)
            kinds[kind].append(number)
    # A block holds all layers of the kind that caches least, and whole layers of the widest kind.
    widths = {kind: kind.num_kv_heads * kind.head_size for kind in kinds}
    least = min(widths[kind] * len(numbers) for kind, numbers in kinds.items())
    room = least + -least % max(widths.values())
    groups = [
        replace(kind, layers=tuple(numbers[first : first + room // widths[kind]]))
        for kind, numbers in kinds.items()
        for first in range(0, len(numbers), room // widths[kind])
    ]
    return tuple(sorted(groups, key=lambda group: group.window is not None))


def _layer_settings(config: Settings, family: Family, types: list[str]) -> list[Settings]:
    """config.json as each layer sees it."""
    overrides: list[dict[str, object]] = [{} for _ in types]
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        for key in listed.values:
            own = listed.section(key).values
            if not key.isdecimal() or int(key) >= len(types) or own.keys() - _PER_LAYER_KEYS:
                keys = ", ".join(sorted(_PER_LAYER_KEYS))
                raise config.invalid("per_layer_config", f"by layer number, with only {keys}")
            overrides[int(key)] = own
    elif "global_head_dim" in family.defaults:
        full = {"head_dim": config.get("global_head_dim")}
        if "num_global_key_value_heads" in config and config.get("attention_k_eq_v"):
            full["num_key_value_heads"] = config.get("num_global_key_value_heads")
        overrides = [full if kind == _FULL else {} for kind in types]
    return [config.with_values(own) for own in overrides]


def _read_attention(
    config: Settings, family: Family, layer_type: str, uses_rope: bool
) -> AttentionConfig:
    if "kv_lora_rank" in family.defaults:
        return _read_latent_attention(config, family)
    num_heads = config.count("num_attention_heads")
    num_kv_heads = config.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise config.invalid("num_attention_heads", "a multiple of num_key_value_heads")
    even_share = config.count("hidden_size") // num_heads
    head_size = config.count("head_dim", even_share, most=MAX_HEAD_SIZE)
    if "attention_multiplier" in family.defaults:
        scale = config.number("attention_multiplier", 1.0)
    else:
        scale = family.attention_scale or config.number("query_pre_attn_scalar", head_size) ** -0.5
    bias = config.get("attention_bias")
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        window=_sliding_window(config, family, head_size) if layer_type == _SLIDING else None,
        rope=read_rope(config, family, layer_type, head_size),
        uses_rope=uses_rope,
        scale=scale,
        soft_cap=config.optional_number("attn_logit_softcapping"),
        qkv_bias=bool(bias) or family.qkv_bias,
        output_bias=bool(bias) and family.output_bias,
        head_norms=_has_head_norms(config, family),
        output_gate=_is_on(config, family, "attn_output_gate"),
        keys_as_values=layer_type == _FULL and _is_on(config, family, "attention_k_eq_v"),
    )


def _read_latent_attention(config: Settings, family: Family) -> LatentAttentionConfig:
    rotary = config.count("qk_rope_head_dim", most=MAX_ROTATED_KEY_SIZE)
    content = config.count("qk_nope_head_dim", most=MAX_HEAD_SIZE)
    latent_size = config.count("kv_lora_rank", most=MAX_HEAD_SIZE)
    if latent_size % 8:
        raise config.invalid("kv_lora_rank", "a multiple of 8")
    config.asked.update(_REPEATED_IN_LATENT_ATTENTION)
    bias = bool(config.get("attention_bias"))
    return LatentAttentionConfig(
        num_heads=config.count("num_attention_heads"),
        num_kv_heads=1,
        head_size=rotary,
        window=None,
        rope=read_rope(config, family, _FULL, rotary),
        uses_rope=True,
        scale=(rotary + content) ** -0.5 * yarn_score_scale(config, family, _FULL),
        soft_cap=None,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=False,
        keys_as_values=False,
        latent_size=latent_size,
        content_size=content,
        value_size=config.count("v_head_dim", most=MAX_HEAD_SIZE),
        query_rank=config.count("q_lora_rank", 0, least=0),
        interleaved_rope="rope_interleave" not in family.defaults
        or bool(config.get("rope_interleave")),
    )


def _has_head_norms(config: Settings, family: Family) -> bool:
    if family.head_norms and not config.get("use_qk_norm", True):
        raise config.invalid("use_qk_norm", "true in this family")
    return family.head_norms or _is_on(config, family, "use_qk_norm")


def _is_on(config: Settings, family: Family, key: str) -> bool:
    return key in family.defaults and bool(config.get(key))


def _sliding_window(config: Settings, family: Family, head_size: int) -> int | None:
    switched_off = "use_sliding_window" in family.defaults and not config.get("use_sliding_window")
    if switched_off or family.sliding == "none" or not config.get("sliding_window"):
        return None
    window = config.count("sliding_window")
    return window if window < read_rope(config, family, _FULL, head_size).max_positions else None


def _layers_with_rope(config: Settings, family: Family, count: int) -> list[bool]:
    if "no_rope_layer_interval" not in family.defaults:
        return [True] * count
    interval = config.count("no_rope_layer_interval")
    # Despite its name, this list has a 1 for each layer that does use RoPE.
    listed = config.get("no_rope_layers", [(layer + 1) % interval for layer in range(count)])
    if not isinstance(listed, list) or len(listed) < count:
        raise config.invalid("no_rope_layers", "a list with 0 or 1 for each layer")
    return [bool(entry) for entry in listed[:count]]


def _layer_types(config: Settings, family: Family, uses_rope: list[bool]) -> list[str]:
    layers = range(len(uses_rope))
    match family.sliding:
        case "upper":
            first = config.count("max_window_layers", least=0)
            slides = [layer >= first for layer in layers]
        case "pattern":
            period = config.count("sliding_window_pattern")
            slides = [(layer + 1) % period > 0 for layer in layers]
        case "no_rope":
            slides = [not each for each in uses_rope]
        case _:
            slides = [family.sliding == "all" for _ in layers]
    types = config.get("layer_types", [_SLIDING if each else _FULL for each in slides])
    valid = isinstance(types, list) and all(kind in (_FULL, _SLIDING) for kind in types)
    if not valid or len(types) != len(layers):
        raise config.invalid("layer_types", f"{_FULL} or {_SLIDING} for each layer")
    return [*types[:-1], _FULL if family.last_layer_is_full else types[-1]]


def _kv_sources(config: Settings, family: Family, types: list[str]) -> list[int | None]:
    """The last `num_kv_shared_layers` read the cache of the last earlier layer of their type."""
    if not _is_on(config, family, "num_kv_shared_layers"):
        return [None] * len(types)
    first = len(types) - config.count("num_kv_shared_layers", most=len(types))
    last_of_type = {kind: number for number, kind in enumerate(types[:first])}
    if last_of_type.keys() != set(types):
        raise config.invalid("num_kv_shared_layers", "small enough to leave a layer of each type")
    return [None if number < first else last_of_type[kind] for number, kind in enumerate(types)]


def _mlp_size(config: Settings, family: Family) -> int:
    """LFM2 states the size of an MLP without a gate, and has one of equal cost with a gate."""
    size = config.count("intermediate_size")
    if "block_auto_adjust_ff_dim" not in family.defaults:
        return size
    factor = config.optional_number("block_ffn_dim_multiplier")
    unit = config.count("block_multiple_of")
    if not config.get("block_auto_adjust_ff_dim"):
        return size
    size = max(1, int(2 * size // 3 * (factor or 1)))
    return size + -size % unit if factor else size


def _has_experts(config: Settings, family: Family, layer: int) -> bool:
    if family.routing is None or (family.experts_beside_mlp and not config.get("enable_moe_block")):
        return False
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    return (
        layer >= config.count("first_k_dense_replace", 0, least=0)
        and (layer + 1) % config.count("decoder_sparse_step", 1) == 0
        and layer not in dense
    )


def _read_moe(config: Settings, family: Family) -> MoeConfig:
    assert family.routing is not None
    for key in ("score_function", "scoring_func"):
        if config.get(key, family.routing) != family.routing:
            raise config.invalid(key, f"{family.routing} in this family")
    num_experts = config.count("num_experts", most=MAX_EXPERTS)
    num_groups = config.count("n_group", 1, least=0) or 1
    method = _selection_method(config, family)
    num_groups = 1 if method == "greedy" else num_groups
    top_groups = config.count("topk_group", 1, most=num_groups) if num_groups > 1 else 1
    if num_experts % num_groups or (num_groups > 1 and num_experts < 2 * num_groups):
        raise config.invalid("n_group", "a divisor of the number of experts, and at most half")
    gating = None
    if "swiglu_limit" in family.defaults:
        gating = ClampedSwiglu(config.number("swiglu_alpha"), config.number("swiglu_limit"))
    return MoeConfig(
        num_experts=num_experts,
        top_k=config.count("num_experts_per_tok", most=num_experts // num_groups * top_groups),
        intermediate_size=config.count("moe_intermediate_size", config.get("intermediate_size")),
        scoring=family.routing,
        renormalize=bool(config.get("norm_topk_prob", True)),
        scale=config.number("routed_scaling_factor", 1.0),
        selection_bias=family.routing == "sigmoid"
        and bool(config.get("moe_router_enable_expert_bias", True)),
        num_groups=num_groups,
        top_groups=top_groups,
        group_experts=1 if method == "group_limited_greedy" else 2,
        gating=gating,
        shared_gate=_is_on(config, family, _GATED_SHARED_SIZE),
    )


def _selection_method(config: Settings, family: Family) -> str:
    """DeepSeek's name for how groups of experts are ranked: by their best one, by two, or never."""
    if "topk_method" not in family.defaults:
        return "noaux_tc"
    known = ("noaux_tc",) if family.routing == "sigmoid" else ("greedy", "group_limited_greedy")
    if (method := config.text("topk_method", known[0])) not in known:
        raise config.invalid("topk_method", f"{' or '.join(known)} in this family")
    return method


def _shared_experts_size(config: Settings, family: Family, moe: MoeConfig) -> int:
    if moe.shared_gate:
        return config.count(_GATED_SHARED_SIZE)
    if not _is_on(config, family, "n_shared_experts"):
        return 0
    together = config.count("n_shared_experts") * moe.intermediate_size
    return config.count("moe_shared_expert_intermediate_size", together)
