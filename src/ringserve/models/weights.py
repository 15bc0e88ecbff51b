"""Where a model's tensors come from: safetensors files, or random numbers."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from ringserve.backends.protocol import (
    FP8_MAX,
    INT4_MIDPOINT,
    HostArray,
    HostMatrix,
    QuantizedMatrix,
)
from ringserve.config import Dtype
from ringserve.models import fp8, int4
from ringserve.models.config import ModelConfig
from ringserve.models.quantization import DYNAMIC_FP8, Scheme
from ringserve.models.quantized import cut, is_finite, widen
from ringserve.models.stored_matrices import WEIGHT_NAMES, StoredMatrix
from ringserve.models.tensor_files import StoredTensor, TensorIndex, list_tensors, weight_files
from ringserve.models.tensor_names import find_in_fused, index_tensors, is_projection

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head"
ALL = slice(None)

_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_SAMPLED_ROWS = 256  # enough to tell an output head from a copy of the embedding


class WeightSource(Protocol):
    """Shapes are those of the whole tensor; only `rows` and `columns` of it are read."""

    dtype: Dtype

    def has_own_head(self) -> bool:
        """Whether an output head is stored that is no copy of the embedding."""

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        """A tensor in floats, widened if need be. Of a vector, `rows` are kept."""

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        """The weight of a linear layer, such as `lm_head`."""

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """The scales of an attention module's keys and values in an FP8 cache."""


def expected_scheme(model: ModelConfig, quantization: str | None, module: str) -> Scheme | None:
    """What a layer is loaded as, judging by config.json and the value of --quantization."""
    if model.quantization and model.weight_format:
        if model.family.experts_beside_mlp:  # config.json has the checkpoint's own names
            module = module.replace(".mlp.experts.", ".experts.")
        return model.quantization.stated_scheme(module)
    if quantization == "int4" and int4.becomes_int4(module, model):
        return int4.SCHEME
    return DYNAMIC_FP8 if quantization == "fp8" and is_projection(module) else None


class SafetensorsWeights:
    def __init__(self, folder: Path, model: ModelConfig, quantization: str | None = None) -> None:
        """Check every file's header, so that a bad last shard fails before the first is loaded."""
        self._model, self._quantization = model, quantization
        stored = (tensor for path in weight_files(folder) for tensor in list_tensors(path))
        self.tensors = TensorIndex(folder, index_tensors(stored, model))
        self.dtype = dtype_of(self.tensors.find(EMBEDDING))

    def has_own_head(self) -> bool:
        head, embedding = self.tensors.first(f"{HEAD}.weight"), self.tensors.find(EMBEDDING)
        if head is None or head.shape != embedding.shape or head.type != embedding.type:
            return False
        return head.map()[:_SAMPLED_ROWS].tobytes() != embedding.map()[:_SAMPLED_ROWS].tobytes()

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        module, _, part = name.rpartition(".")
        if part == "bias":
            module, outputs, rows = self._locate(module, shape[0], rows)
            name, shape = f"{module}.bias", (outputs,)
        is_matrix = part == "weight" and len(shape) == 2  # some tools quantise routers too
        stored = self._quantized(module, shape[0], shape[1], rows) if is_matrix else None
        if stored is not None:
            return widen(stored)[:, columns]
        return self._floats(name, *shape)[(rows, columns)[: len(shape)]]

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        holder, outputs, rows = self._locate(module, outputs, rows)
        if (stored := self._quantized(holder, outputs, inputs, rows)) is not None:
            return cut(stored, columns)
        plain = self._floats(f"{holder}.weight", outputs, inputs)[rows, columns]
        scheme = expected_scheme(self._model, self._quantization, module)
        if scheme is None or self._model.weight_format:
            return plain
        if not is_finite(plain):
            raise self.tensors.find(f"{holder}.weight").damaged("numbers that are not finite")
        if scheme.format == "int4":
            return int4.quantize(plain, self._values_beside(module, inputs))
        return fp8.quantize(plain)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        def scale(kind: str) -> float:
            spellings = [f"{kind}_scale", f"attn.{kind}_scale", "kv_scale"]
            spellings += [f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale"]
            tensor = self.tensors.first(*(f"{attention}.{spelling}" for spelling in spellings))
            return tensor.scalar() if tensor else 1.0

        return scale("k"), scale("v")

    def _values_beside(self, module: str, inputs: int) -> HostArray | None:
        """The value projection, for a module that projects queries, keys or values."""
        attention, _, name = module.rpartition(".")
        values = self.tensors.first(f"{attention}.v_proj.weight")
        if values is None or name not in ("q_proj", "k_proj", "v_proj") or not values.shape:
            return None
        return self._floats(f"{attention}.v_proj.weight", values.shape[0], inputs)

    def _locate(self, module: str, outputs: int, rows: slice) -> tuple[str, int, slice]:
        """The same three for the module that holds these rows, which may be a fused one."""
        if not self._has(module):
            fused = find_in_fused(module, outputs, rows, self._model)
            if fused and self._has(fused[0]):
                return fused
        return module, outputs, rows

    def _has(self, module: str) -> bool:
        return bool(self.tensors.first(*(f"{module}.{name}" for name in WEIGHT_NAMES)))

    def _quantized(
        self, module: str, outputs: int, inputs: int, rows: slice
    ) -> QuantizedMatrix | None:
        if config := self._model.quantization:
            return StoredMatrix(self.tensors, config, module, outputs, inputs, rows).read()
        return None

    def _floats(self, name: str, *shape: int) -> HostArray:
        tensor = self.tensors.find(name)
        dtype_of(tensor)
        return tensor.of_shape(*shape).map()


class DummyWeights:
    """Small random numbers, to measure speed and memory without a download."""

    dtype: Dtype = "bfloat16"

    def __init__(self, scheme_of: Callable[[str], Scheme | None] = lambda module: None) -> None:
        self._scheme_of = scheme_of
        # A prime length, so that the rows of a matrix differ.
        noise = np.random.default_rng(0).uniform(-0.02, 0.02, 1_000_003)
        self._noise = noise.astype(np.float16)
        self._encoded = fp8.quantize(self._noise[None])

    def has_own_head(self) -> bool:
        return False

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        kept = _kept(shape, rows, columns)
        is_factor = "norm" in name or name.endswith(("scale", "scalar"))
        return np.ones(kept, np.float32) if is_factor else _repeat(self._noise, kept)

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        scheme = self._scheme_of(module)
        if scheme is None:
            return self.read(module, outputs, inputs, rows=rows, columns=columns)
        outputs, inputs = _kept((outputs, inputs), rows, columns)
        group = min(scheme.block[1], inputs) if scheme.block else inputs
        codes = _repeat(self._encoded.codes[0], [outputs, inputs])
        scales = np.full((outputs, math.ceil(inputs / group)), self._encoded.scales[0, 0])
        if scheme.format == "fp8":
            return QuantizedMatrix(
                codes=codes, scales=scales, group=group, activations=scheme.activations
            )
        return QuantizedMatrix(
            format="int4" if scheme.format == "int4" else "fp4",
            codes=codes & np.uint8(15),
            scales=scales * np.float32(FP8_MAX / INT4_MIDPOINT),
            group=group,
            zero_points=None if scheme.symmetric else np.full_like(scales, INT4_MIDPOINT, np.uint8),
        )

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0


def _repeat(values: HostArray, shape: list[int]) -> HostArray:
    return np.resize(values[: math.prod(shape)], shape)


def _kept(shape: tuple[int, ...], rows: slice, columns: slice) -> list[int]:
    cuts = rows, columns, *[ALL] * len(shape)
    return [len(range(size)[kept]) for size, kept in zip(shape, cuts, strict=False)]


def dtype_of(tensor: StoredTensor) -> Dtype:
    if tensor.type not in _DTYPES:
        raise tensor.unsupported()
    return _DTYPES[tensor.type]
