"""RoPE's frequencies, for each kind of scaling and both spellings of config.json."""

import math
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from ringserve.errors import StartupError
from ringserve.models.families import Family
from ringserve.models.settings import Settings

_Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class QueryScaling:
    """A query at position p is multiplied by 1 + beta * ln(1 + p // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of dimensions
    max_positions: int  # the context that the model was trained, or scaled, for
    amplitude: float = 1.0  # multiplies cosines and sines
    long_frequencies: tuple[float, ...] | None = None  # longrope's, past the threshold
    long_threshold: int | None = None
    query_scaling: QueryScaling | None = None


def read_rope(config: Settings, family: Family, layer_type: str, head_size: int) -> Rope:
    params = _parameters(config, family, layer_type)
    rope = _read_frequencies(config, params, family, head_size)
    if beta := params.optional_number("llama_4_scaling_beta"):
        if 2 * len(rope.frequencies) < head_size:  # the factor is carried by the cosines and sines
            raise params.invalid("partial_rotary_factor", "1 beside llama_4_scaling_beta")
        period = params.count("original_max_position_embeddings")
        return replace(rope, query_scaling=QueryScaling(beta, period))
    return rope


def yarn_score_scale(config: Settings, family: Family, layer_type: str) -> float:
    """DeepSeek's YaRN multiplies whole scores by this, since RoPE turns only a part of a head."""
    params = _parameters(config, family, layer_type)
    weight = params.optional_number("mscale_all_dim")
    if not weight or params.text("rope_type", params.text("type", "default")) == "default":
        return 1.0
    return (1 + _yarn_growth(params.number("factor")) * weight) ** 2


def _read_frequencies(config: Settings, params: Settings, family: Family, head_size: int) -> Rope:
    kind = params.text("rope_type", params.text("type", "default"))
    share = params.number("partial_rotary_factor", 1.0)
    size = head_size if kind == "proportional" else int(head_size * share)
    if size % 2 or not 0 < size <= head_size:
        raise config.invalid("head_dim times partial_rotary_factor", "even, and within a head")
    theta = params.number("rope_theta", 1e4)
    base = theta ** -(np.arange(0, size, 2, dtype=np.float64) / size)
    context = config.count("max_position_embeddings")
    key = "original_max_position_embeddings"
    original = config.count(key) if key in config else params.count(key, context)

    match family.rope_aliases.get(kind, kind):
        case "default":
            return Rope(tuple(base), context)
        case "proportional":  # all pairs span the whole head, and the slowest do not turn
            turns = np.arange(len(base)) < share * head_size // 2
            return Rope(tuple(base * turns / params.number("factor", 1.0)), context)
        case "dynamic":
            # It equals the default up to `context`. Past that, each new token would change
            # the rotation of every cached key, so longer sequences are not served.
            return Rope(tuple(base), context)
        case "linear":
            factor = params.number("factor")
            extended = int(context * factor) if family.linear_rope_extends else context
            return Rope(tuple(base / factor), extended)
        case "llama3":
            return Rope(tuple(_llama3(params, base, original)), context)
        case "yarn":
            factor = params.number("factor", context / original)
            kept = _yarn_kept(params, size, theta, original)
            return Rope(
                tuple(_blend(base, factor, kept)),
                max(context, int(original * factor)),
                params.number("attention_factor", _yarn_amplitude(params, factor)),
            )
        case "longrope":
            factor = max(params.number("factor", context / original), 1.0)
            amplitude = math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
            return Rope(
                tuple(base / params.numbers("short_factor", len(base))),
                context,
                params.number("attention_factor", amplitude),
                long_frequencies=tuple(base / params.numbers("long_factor", len(base))),
                long_threshold=original,
            )
    raise StartupError(
        f"RoPE scaling {kind!r} in {config.path} is not supported; "
        "linear, dynamic, llama3, yarn, longrope and proportional are."
    )


def _parameters(config: Settings, family: Family, layer_type: str) -> Settings:
    """Transformers 5 keeps `rope_parameters`, perhaps by layer type; before, keys lay apart."""
    params = config.section("rope_parameters")
    if "rope_parameters" not in config and "rope_scaling" not in config:
        params = params.with_defaults(family.default_rope)
    if "full_attention" in params or "sliding_attention" in params:
        params = params.section(layer_type)
    if layer_type == "sliding_attention" and "rope_local_base_freq" in config:
        return params.with_defaults({"rope_theta": config.get("rope_local_base_freq")})
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    scaling = config.section("rope_scaling")
    if "type" in scaling:
        scaling = scaling.with_defaults({"rope_type": scaling.get("type")})
    return scaling.with_defaults(shared | params.values)


def _blend(base: _Floats, factor: float, kept: _Floats) -> _Floats:
    """Each frequency stays where `kept` is 1, and is divided by `factor` where it is 0."""
    kept = np.clip(kept, 0, 1)
    return base * (kept + (1 - kept) / factor)


def _llama3(params: Settings, base: _Floats, original: int) -> _Floats:
    low, high = params.number("low_freq_factor"), params.number("high_freq_factor")
    turns = base * original / math.tau  # within the original context
    return _blend(base, params.number("factor"), (turns - low) / max(high - low, 1e-9))


def _yarn_kept(params: Settings, size: int, theta: float, original: int) -> _Floats:
    def pair_that_makes(turns: float) -> float:
        return size / 2 * math.log(original / (turns * math.tau), theta)

    if theta <= 1:
        raise params.invalid("rope_theta", "above 1")
    first = pair_that_makes(params.number("beta_fast", 32))
    last = pair_that_makes(params.number("beta_slow", 1))
    if params.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return 1 - (np.arange(size // 2, dtype=np.float64) - first) / (last - first or 1e-3)


def _yarn_growth(factor: float) -> float:
    return 0.1 * math.log(max(factor, 1.0))


def _yarn_amplitude(params: Settings, factor: float) -> float:
    growth = _yarn_growth(factor)
    above, below = params.optional_number("mscale"), params.optional_number("mscale_all_dim")
    return (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
