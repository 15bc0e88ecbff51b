"""How a checkpoint says it is quantised, as far as that is FP8; the rest is refused by name."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from ringserve.errors import StartupError
from ringserve.models.fp8 import GROUP_MULTIPLE
from ringserve.models.settings import Settings

MODELOPT_FILE = "hf_quant_config.json"

_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision")


@dataclass(frozen=True)
class Fp8Scheme:
    """How some layers are quantised. Whether a layer is, its stored type tells."""

    activations: Literal["dynamic", "static"] | None = "dynamic"
    block: tuple[int, int] | None = None  # outputs and inputs under one scale
    targets: tuple[str, ...] = ()  # modules' names, or "re:" and a pattern
    input_bound: float | None = None  # see `QuantizedMatrix`


_MODELOPT_SCHEMES = {
    "FP8": Fp8Scheme("static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Scheme("dynamic"),
    "FP8_PB_WO": Fp8Scheme("dynamic", (128, 128)),  # despite its name, vLLM runs it as W8A8
    "W8A16_FP8": Fp8Scheme(None),
}


@dataclass(frozen=True)
class Fp8Config:
    schemes: tuple[Fp8Scheme, ...]  # empty if only the cache is quantised
    cache: bool = False  # the checkpoint asks for an FP8 cache

    def scheme_of(self, module: str) -> Fp8Scheme:
        """A name outranks a pattern, and that the class, which all our matrices share."""

        def rank(target: str) -> int:
            if target.startswith("re:"):
                return 2 if re.match(target[3:], module) else 0
            return {module: 3, "Linear": 1}.get(target, 0)

        return max(self.schemes, key=lambda scheme: max(map(rank, scheme.targets), default=0))


def read_quantization(config: Settings) -> Fp8Config | None:
    # Early releases of compressed-tensors used the second key.
    key = next((key for key in ("quantization_config", "compression_config") if key in config), "")
    if not key:
        older = config.path.with_name(MODELOPT_FILE)  # all that ModelOpt wrote before version 0.31
        return _read_modelopt(Settings.read(older)) if older.exists() else None
    section = config.section(key)
    method = section.text("quant_method", "an unknown method")
    if method.startswith("modelopt") or section.section("producer").get("name") == "modelopt":
        return _read_modelopt(section)
    if method == "fbgemm_fp8":
        return Fp8Config((Fp8Scheme(input_bound=section.optional_number("activation_scale_ub")),))
    if method == "fp8":
        return _read_fp8(section)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _read_compressed_tensors(section)
    raise _refusal(section, method.upper() if method in ("awq", "gptq") else method)


def _read_fp8(config: Settings) -> Fp8Config:
    activations = config.get("activation_scheme", "dynamic")
    if activations not in ("dynamic", "static"):
        raise config.invalid("activation_scheme", "dynamic or static")
    if config.text("fmt", "e4m3") != "e4m3":
        raise _refusal(config, f"FP8 in the format {config.get('fmt')}")
    block = _block(config, "weight_block_size") if "weight_block_size" in config else None
    return Fp8Config((Fp8Scheme(activations, block),), cache=bool(config.get("kv_cache_scheme")))


def _read_modelopt(config: Settings) -> Fp8Config | None:
    if "quantization" in config:
        config = config.section("quantization")
    if config.text("quant_algo", "").upper() == "MIXED_PRECISION":
        layers = config.section("quantized_layers")
        modules: dict[Fp8Scheme, list[str]] = {}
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
    return Fp8Config(schemes, cache=bool(cache)) if schemes or cache else None


def _modelopt_scheme(config: Settings) -> Fp8Scheme:
    algorithm = config.text("quant_algo", "unnamed algorithm")
    if algorithm.upper() not in _MODELOPT_SCHEMES:
        raise _refusal(config, f"ModelOpt's {algorithm}")
    return _MODELOPT_SCHEMES[algorithm.upper()]


def _read_compressed_tensors(config: Settings) -> Fp8Config:
    groups = config.section("config_groups")
    schemes = tuple(_read_group(groups.section(name)) for name in groups.values)
    stored_as = config.text("format", _FORMATS[0])
    if schemes and stored_as not in _FORMATS:
        raise _refusal(config, f"compressed-tensors in the format {stored_as}")
    if config.section("sparsity_config").text("format", "dense") != "dense":
        raise _refusal(config, "compressed-tensors' sparse storage")
    if config.get("transform_config"):
        raise _refusal(config, "compressed-tensors' transforms")
    if "kv_cache_scheme" in config:
        _strategy(config, "kv_cache_scheme", "cache", ("tensor",))
    return Fp8Config(schemes, cache="kv_cache_scheme" in config)


def _read_group(group: Settings) -> Fp8Scheme:
    if "weights" not in group:
        raise _refusal(group, "compressed-tensors' activations without weights")
    strategy = _strategy(group, "weights", "weights", ("tensor", "channel", "block"))
    block = _block(group.section("weights"), "block_structure") if strategy == "block" else None
    if "output_activations" in group:
        raise _refusal(group, "compressed-tensors' output activations")
    activations: Literal["dynamic", "static"] | None = None
    if "input_activations" in group:
        dynamic = group.section("input_activations").get("dynamic")
        activations = "dynamic" if dynamic else "static"
        strategies = ("tensor", "token", "group") if dynamic else ("tensor",)
        _strategy(group, "input_activations", f"{activations} activations", strategies)
    return Fp8Scheme(activations, block, _targets(group))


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


def _targets(group: Settings) -> tuple[str, ...]:
    targets = group.get("targets", [])
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise group.invalid("targets", "a list of names and patterns")
    try:
        for target in targets:
            if target.startswith("re:"):
                re.compile(target[3:])
    except re.error:
        raise group.invalid("a target that starts with re:", "a regular expression") from None
    return tuple(targets)


def _refusal(config: Settings, scheme: str) -> StartupError:
    return StartupError(
        f"{config.path.parent} is quantised with {scheme}, which is not supported; use an FP8 "
        "checkpoint, or the unquantised one with --quantization int8 or fp8."
    )
