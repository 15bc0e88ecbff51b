"""The number formats that follow from the flags and the checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from ringserve.config import CacheDtype, Dtype, EngineConfig
from ringserve.errors import StartupError
from ringserve.models.config import ModelConfig
from ringserve.models.weights import DummyWeights, SafetensorsWeights, WeightSource

# These values of --quantization quantise nothing: they say that the checkpoint is quantised.
_STORED_METHODS = ("compressed-tensors", "modelopt", "fbgemm_fp8")

_DTYPES: dict[str, Dtype] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
_CACHE_DTYPES: dict[str, CacheDtype] = {"int8": "int8", "fp8": "fp8", "fp8_e4m3": "fp8", **_DTYPES}


@dataclass(frozen=True, kw_only=True)
class Formats:
    dtype: Dtype  # of activations, and of the weights that are not quantised
    cache_dtype: CacheDtype
    weights: str  # "int8", "fp8" or the dtype

    @property
    def quantization(self) -> str | None:
        """For `BackendOptions`: int8 is the backend's to encode, and FP8 the loader's."""
        return "int8" if self.weights == "int8" else None


def check_format_flags(config: EngineConfig) -> None:
    """Refuse what no checkpoint could honour, before anything is downloaded."""
    for flag, value, choices in (
        ("--load-format", config.load_format, ("auto", "safetensors", "dummy")),
        ("--dtype", config.dtype, ("auto", *_DTYPES)),
        ("--quantization", config.quantization, ("int8", "fp8", *_STORED_METHODS)),
        ("--kv-cache-dtype", config.kv_cache_dtype, ("auto", *_CACHE_DTYPES)),
    ):
        if value is not None and value not in choices:
            raise StartupError(f"{flag} {value} is not supported; use {' or '.join(choices)}.")


def choose_formats(config: EngineConfig, model: ModelConfig, stored_dtype: Dtype) -> Formats:
    """A flag wins over config.json, and that over `stored_dtype`, the type of the tensors."""
    dtype = _DTYPES.get(config.dtype) or _DTYPES.get(model.dtype or "") or stored_dtype
    if model.has_fp8_weights and config.quantization == "int8":
        raise StartupError(
            f"{config.model} is FP8 already; leave out --quantization int8, "
            "or use the unquantised checkpoint."
        )
    if config.quantization in _STORED_METHODS and not model.has_fp8_weights:
        raise StartupError(
            f"--quantization {config.quantization} needs a checkpoint that is, and {config.model} "
            "is not; use --quantization fp8 or int8 to quantise it at load."
        )
    own_cache: CacheDtype = "fp8" if model.fp8 and model.fp8.cache else dtype
    return Formats(
        dtype=dtype,
        cache_dtype=_CACHE_DTYPES.get(config.kv_cache_dtype, own_cache),
        weights="fp8" if model.has_fp8_weights else config.quantization or dtype,
    )


def open_weights(folder: Path, config: EngineConfig, model: ModelConfig) -> WeightSource:
    to_fp8 = config.quantization == "fp8" and not model.has_fp8_weights
    if config.load_format == "dummy":
        return DummyWeights(model.fp8, to_fp8=to_fp8)
    return SafetensorsWeights(folder, model, to_fp8=to_fp8)
