"""How a checkpoint says it is quantised. What cannot be loaded is refused by name."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal

from ringserve.errors import StartupError
from ringserve.models.quantized import GROUP_MULTIPLE
from ringserve.models.settings import Settings

# Older releases of these libraries described their work in a file beside config.json.
METHOD_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
FOUR_BIT_FORMATS = ("int4", "mxfp4", "nvfp4")

_IGNORE_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
_COMPRESSED_FORMATS = {
    "fp8": ("float-quantized", "naive-quantized"),
    "int4": ("pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
    "nvfp4": ("nvfp4-pack-quantized",),
}


@dataclass(frozen=True)
class Scheme:
    """How some layers are quantised."""

    format: Literal["fp8", "int4", "mxfp4", "nvfp4"]
    activations: Literal["dynamic", "static"] | None = None  # 4-bit schemes leave them alone
    block: tuple[int, int] | None = None  # outputs and inputs under one scale
    targets: tuple[str, ...] = ("Linear",)  # see `_rank`
    input_bound: float | None = None  # see `QuantizedMatrix`
    symmetric: bool = True
    act_order: bool = False  # a group's inputs are scattered over the row


DYNAMIC_FP8 = Scheme("fp8", "dynamic")
_MXFP4 = Scheme("mxfp4", block=(1, 32))
_NVFP4 = Scheme("nvfp4", block=(1, 16))
_MODELOPT_SCHEMES = {
    "FP8": Scheme("fp8", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": DYNAMIC_FP8,
    "FP8_PB_WO": Scheme("fp8", "dynamic", (128, 128)),  # despite its name, vLLM runs it as W8A8
    "W8A16_FP8": Scheme("fp8"),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    schemes: tuple[Scheme, ...]  # empty if only the cache is quantised
    ignored: tuple[str, ...] = ()  # like a scheme's targets
    cache: bool = False  # the checkpoint asks for an FP8 cache
    lowered_zero_points: bool = False  # GPTQ's first format stores each one less 1

    @property
    def weight_format(self) -> str | None:
        """Of a mixed checkpoint, the narrowest."""
        formats = [scheme.format for scheme in self.schemes]
        return min(formats, key=lambda name: name == "fp8", default=None)

    def closest_scheme(self, module: str, number_format: str) -> Scheme:
        """For a layer whose tensors show its format."""
        schemes = (scheme for scheme in self.schemes if scheme.format == number_format)
        return max(schemes, key=lambda scheme: _rank(module, scheme.targets))

    def stated_scheme(self, module: str) -> Scheme | None:
        """For a layer whose tensors are not at hand. The output head must be named to count."""
        best = max(self.schemes, key=lambda scheme: _rank(module, scheme.targets), default=None)
        if best is None or _rank(module, self.ignored):
            return None
        return best if _rank(module, best.targets) > (module == "lm_head") else None


@lru_cache(maxsize=4096)  # the planner asks again for each rank, and a list may have hundreds
def _rank(module: str, targets: tuple[str, ...]) -> int:
    """A name outranks a pattern, and that the class, which all our matrices share. 0 is no match.

    A name may be that of a parent, or its end, and may hold wildcards. A pattern follows "re:".
    """

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 * bool(re.match(target[3:], module))
        name, dotted = (f".{each}.".replace(".language_model.", ".") for each in (target, module))
        named = fnmatchcase(dotted, f"*{name}*") if "*" in name else name in dotted
        return 3 if named else int(target == "Linear")

    return max(map(rank, targets), default=0)


def read_quantization(config: Settings) -> QuantizationConfig | None:
    section = _find_section(config)
    if section is None:
        return None
    method = section.text("quant_method", "an unknown method").lower().replace("_", "-")
    if method.startswith("modelopt") or section.section("producer").get("name") == "modelopt":
        section = section.section("quantization") if "quantization" in section else section
        stored = _read_modelopt(section)
    elif method == "fbgemm-fp8":
        bounded = replace(DYNAMIC_FP8, input_bound=section.optional_number("activation_scale_ub"))
        stored = QuantizationConfig("fbgemm_fp8", (bounded,))
    elif method == "fp8":
        stored = _read_fp8(section)
    elif method == "compressed-tensors":
        stored = _read_compressed_tensors(section)
    elif method == "gptq":
        stored = _read_gptq(section)
    elif method == "awq":
        stored = _read_awq(section)
    elif method == "mxfp4":
        stored = QuantizationConfig("mxfp4", (replace(_MXFP4, targets=("experts",)),))
    else:
        raise _refusal(section, section.text("quant_method", method))
    ignored = tuple(name for key in _IGNORE_KEYS for name in _targets(section, key))
    return replace(stored, ignored=ignored) if stored.schemes or stored.cache else None


def _find_section(config: Settings) -> Settings | None:
    for parent in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):  # compressed-tensors' early name
            if key in parent:
                return parent.section(key)
    for name, method in METHOD_FILES.items():
        if (path := config.path.with_name(name)).exists():
            return Settings.read(path).with_defaults({"quant_method": method})
    return None


def _read_gptq(config: Settings) -> QuantizationConfig:
    stored_as = config.text("checkpoint_format", config.text("format", "gptq")).lower()
    if stored_as not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise _refusal(config, "GPTQ in a kernel's own layout, such as Marlin's")
    if config.text("pack_dtype", "int32") != "int32":
        raise _refusal(config, f"GPTQ packed in {config.get('pack_dtype')}")
    overrides = config.section("dynamic")  # GPTQModel's settings for single layers
    for layers in (config, *map(overrides.section, overrides.values)):
        if (bits := layers.count("bits", 4)) != 4:
            raise _refusal(config, f"{bits}-bit GPTQ")
    scheme = Scheme(
        "int4",
        block=_group(config, "group_size"),
        symmetric=False,
        act_order=bool(config.get("desc_act")) and not config.get("static_groups"),
    )
    return QuantizationConfig("gptq", (scheme,), lowered_zero_points=stored_as == "gptq")


def _read_awq(config: Settings) -> QuantizationConfig:
    if (bits := config.count("bits", config.get("w_bit", 4))) != 4:
        raise _refusal(config, f"{bits}-bit AWQ")
    if (layout := config.text("version", config.text("format", "gemm")).lower()) != "gemm":
        raise _refusal(config, f"AWQ in the layout {layout}")
    if config.text("backend", "autoawq").lower() == "llm-awq":
        raise _refusal(config, "AWQ in the layout of llm-awq")
    block = _group(config, "q_group_size" if "q_group_size" in config else "group_size")
    return QuantizationConfig("awq", (Scheme("int4", block=block, symmetric=False),))


def _read_fp8(config: Settings) -> QuantizationConfig:
    activations = config.get("activation_scheme", "dynamic")
    if activations not in ("dynamic", "static"):
        raise config.invalid("activation_scheme", "dynamic or static")
    if config.text("fmt", "e4m3") != "e4m3":
        raise _refusal(config, f"FP8 in the format {config.get('fmt')}")
    block = _block(config, "weight_block_size") if "weight_block_size" in config else None
    cache = bool(config.get("kv_cache_scheme"))
    return QuantizationConfig("fp8", (Scheme("fp8", activations, block),), cache=cache)


def _read_modelopt(config: Settings) -> QuantizationConfig:
    if config.text("quant_algo", "").upper() == "MIXED_PRECISION":
        layers = config.section("quantized_layers")
        modules: dict[Scheme, list[str]] = {}
        for name in layers.values:
            modules.setdefault(_modelopt_scheme(layers.section(name)), []).append(name)
        schemes = tuple(replace(each, targets=tuple(names)) for each, names in modules.items())
    else:
        schemes = (_modelopt_scheme(config),) if "quant_algo" in config else ()
    cache = config.get("kv_cache_quant_algo", config.get("kv_cache_scheme"))
    if isinstance(cache, dict):
        _strategy(config, "kv_cache_scheme", "cache", ("tensor",))
    elif cache and str(cache).upper() != "FP8":
        raise _refusal(config, f"ModelOpt's {cache} cache")
    return QuantizationConfig("modelopt", schemes, cache=bool(cache))


def _modelopt_scheme(config: Settings) -> Scheme:
    algorithm = config.text("quant_algo", "unnamed algorithm")
    if algorithm.upper() not in _MODELOPT_SCHEMES:
        raise _refusal(config, f"ModelOpt's {algorithm}")
    return _MODELOPT_SCHEMES[algorithm.upper()]


def _read_compressed_tensors(config: Settings) -> QuantizationConfig:
    groups = config.section("config_groups")
    schemes = []
    for group in map(groups.section, groups.values):
        schemes.append(_read_group(group))
        stored_as = group.text("format", config.text("format", "mixed-precision"))
        if stored_as not in (*_COMPRESSED_FORMATS[schemes[-1].format], "mixed-precision"):
            raise _refusal(config, f"compressed-tensors in the format {stored_as}")
    if config.section("sparsity_config").text("format", "dense") != "dense":
        raise _refusal(config, "compressed-tensors' sparse storage")
    if config.get("transform_config"):
        raise _refusal(config, "compressed-tensors' transforms")
    if "kv_cache_scheme" in config:
        _strategy(config, "kv_cache_scheme", "cache", ("tensor",))
    cache = "kv_cache_scheme" in config
    return QuantizationConfig("compressed-tensors", tuple(schemes), cache=cache)


def _read_group(group: Settings) -> Scheme:
    if "weights" not in group:
        raise _refusal(group, "compressed-tensors' activations without weights")
    if "output_activations" in group:
        raise _refusal(group, "compressed-tensors' output activations")
    weights, targets = group.section("weights"), _targets(group, "targets") or Scheme.targets
    if weights.get("num_bits") == 4:
        return replace(_read_four_bits(weights), targets=targets)
    strategy = _strategy(group, "weights", "weights", ("tensor", "channel", "block"))
    block = _block(weights, "block_structure") if strategy == "block" else None
    activations: Literal["dynamic", "static"] | None = None
    if "input_activations" in group:
        dynamic = group.section("input_activations").get("dynamic")
        activations = "dynamic" if dynamic else "static"
        strategies = ("tensor", "token", "group") if dynamic else ("tensor",)
        _strategy(group, "input_activations", f"{activations} activations", strategies)
    return Scheme("fp8", activations, block, targets)


def _read_four_bits(weights: Settings) -> Scheme:
    block, symmetric = _group(weights, "group_size"), bool(weights.get("symmetric", True))
    strategy = weights.text("strategy", "group" if block else "channel")
    if weights.text("type", "int") == "float":
        for scheme in (_MXFP4, _NVFP4):
            if symmetric and block == scheme.block:
                return scheme
        raise _refusal(weights, "compressed-tensors' float4 weights other than MXFP4 and NVFP4")
    if strategy not in ("group", "channel"):
        raise _refusal(weights, f"compressed-tensors' int4 weights by {strategy}")
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    return Scheme("int4", block=block, symmetric=symmetric, act_order=act_order)


def _strategy(parent: Settings, key: str, what: str, supported: tuple[str, ...]) -> str:
    args = parent.section(key)
    number = f"{args.text('type', 'int')}{args.count('num_bits', 8)}"
    strategy = args.text("strategy", "group" if args.get("group_size") else "tensor")
    if number != "float8":
        raise _refusal(args, f"compressed-tensors' {number} {what}")
    if strategy not in supported:
        raise _refusal(args, f"compressed-tensors' FP8 {what} by {strategy}")
    if not args.get("symmetric", True):
        raise _refusal(args, f"compressed-tensors' asymmetric {what}")
    return strategy


def _block(config: Settings, key: str) -> tuple[int, int]:
    sizes: Any = config.get(key)
    if isinstance(sizes, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", sizes):
        sizes = [int(size) for size in sizes.split("x")]
    match sizes:
        case [int(outputs), int(inputs)] if min(sizes) > 0 and inputs % GROUP_MULTIPLE == 0:
            return outputs, inputs
    raise config.invalid(key, f"two sizes, the second a multiple of {GROUP_MULTIPLE}")


def _group(config: Settings, key: str) -> tuple[int, int] | None:
    """A group of inputs as a block. Without one, or with -1, a row has one scale."""
    size = config.get(key, -1)
    if size == -1:
        return None
    if type(size) is not int or size <= 0 or size % GROUP_MULTIPLE:
        raise config.invalid(key, f"-1 or a multiple of {GROUP_MULTIPLE}")
    return 1, size


def _targets(group: Settings, key: str) -> tuple[str, ...]:
    targets = group.get(key, [])
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise group.invalid(key, "a list of names and patterns")
    try:
        for target in targets:
            if target.startswith("re:"):
                re.compile(target[3:])
    except re.error:
        raise group.invalid("a target that starts with re:", "a regular expression") from None
    return tuple(targets)


def _refusal(config: Settings, scheme: str) -> StartupError:
    return StartupError(
        f"{config.path.parent} is quantised with {scheme}, which is not supported; use a "
        "checkpoint in FP8, W4A16, GPTQ, AWQ, MXFP4 or NVFP4, or quantise the original at load."
    )
