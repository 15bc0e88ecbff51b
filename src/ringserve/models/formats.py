"""The number formats that follow from the flags and the checkpoint."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ringserve.config import (
    AT_LOAD_QUANTIZATIONS,
    STORED_QUANTIZATIONS,
    CacheDtype,
    Dtype,
    EngineConfig,
)
from ringserve.errors import StartupError
from ringserve.models.config import ModelConfig
from ringserve.models.quantization import FOUR_BIT_FORMATS
from ringserve.models.weights import DummyWeights, SafetensorsWeights, WeightSource, expected_scheme

# These values of --quantization fit an FP8 checkpoint, whichever library wrote it.
_FITS_ANY_FP8 = ("fp8", "compressed-tensors", "modelopt", "fbgemm_fp8")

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
    weights: str  # "int8", a `Scheme`'s format, or the dtype
    # For `BackendOptions`: "int8" if the matrices that arrive in floats are to be encoded so.
    quantization: str | None

    @property
    def multiplied_as(self) -> str:
        """Where a device has that arithmetic. A CPU widens 4-bit weights to bytes."""
        return "int8" if self.weights in FOUR_BIT_FORMATS else self.weights


def check_format_flags(config: EngineConfig) -> None:
    """Refuse what no checkpoint could honour, before anything is downloaded."""
    for flag, value, choices in (
        ("--load-format", config.load_format, ("auto", "safetensors", "dummy")),
        ("--dtype", config.dtype, ("auto", *_DTYPES)),
        ("--quantization", config.quantization, (*AT_LOAD_QUANTIZATIONS, *STORED_QUANTIZATIONS)),
        ("--kv-cache-dtype", config.kv_cache_dtype, ("auto", *_CACHE_DTYPES)),
    ):
        if value is not None and value not in choices:
            raise StartupError(f"{flag} {value} is not supported; use {' or '.join(choices)}.")


def choose_formats(config: EngineConfig, model: ModelConfig, stored_dtype: Dtype) -> Formats:
    """A flag wins over config.json, and that over `stored_dtype`, the type of the tensors."""
    dtype = _DTYPES.get(config.dtype) or _DTYPES.get(model.dtype or "") or stored_dtype
    _check_fit(config, model)
    own_cache: CacheDtype = "fp8" if model.quantization and model.quantization.cache else dtype
    return Formats(
        dtype=dtype,
        cache_dtype=_CACHE_DTYPES.get(config.kv_cache_dtype, own_cache),
        weights=model.weight_format or config.quantization or dtype,
        quantization="int8" if config.quantization in ("int8", "int4") else None,
    )


def _check_fit(config: EngineConfig, model: ModelConfig) -> None:
    flag, stored = config.quantization, model.weight_format
    if not (model.quantization and stored):
        if flag in STORED_QUANTIZATIONS:
            raise StartupError(
                f"--quantization {flag} needs a checkpoint that is, and {config.model} is not; "
                "use --quantization int4, int8 or fp8 to quantise it at load."
            )
        return
    method = model.quantization.method
    fitting = ("int4",) if stored in FOUR_BIT_FORMATS else _FITS_ANY_FP8
    if flag and flag not in fitting and method not in STORED_QUANTIZATIONS.get(flag, ()):
        raise StartupError(
            f"{config.model} is {stored.upper()} already, by the method {method}; leave out "
            f"--quantization {flag}, or use another checkpoint."
        )


def open_weights(folder: Path, config: EngineConfig, model: ModelConfig) -> WeightSource:
    if config.load_format == "dummy":
        return DummyWeights(partial(expected_scheme, model, config.quantization))
    return SafetensorsWeights(folder, model, config.quantization)
