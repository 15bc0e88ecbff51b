"""Where a model's tensors come from: safetensors files, or random numbers."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import HostArray, HostMatrix, QuantizedMatrix
from ringserve.config import Dtype
from ringserve.errors import StartupError
from ringserve.models import fp8
from ringserve.models.config import ModelConfig
from ringserve.models.quantization import Fp8Config, Fp8Scheme
from ringserve.models.tensor_files import StoredTensor, list_tensors, weight_files
from ringserve.models.tensor_names import find_in_fused, index_tensors

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head"
ALL = slice(None)

_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_DEFAULT_BLOCK = (128, 128)  # Transformers' own, where config.json states none
_SAMPLED_ROWS = 256  # enough to tell an output head from a copy of the embedding


class WeightSource(Protocol):
    """Shapes are those of the whole tensor; only `rows` and `columns` of it are read."""

    dtype: Dtype

    def has_own_head(self) -> bool:
        """Whether an output head is stored that is no copy of the embedding."""

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        """A tensor that is never quantised. Of a vector, `rows` are kept."""

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        """The weight of a linear layer, such as `lm_head`."""

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """The scales of an attention module's keys and values in an FP8 cache."""


class SafetensorsWeights:
    def __init__(self, folder: Path, model: ModelConfig, *, to_fp8: bool = False) -> None:
        """Check every file's header, so that a bad last shard fails before the first is loaded."""
        self._folder, self._model, self._stored, self._to_fp8 = folder, model, model.fp8, to_fp8
        stored = (tensor for path in weight_files(folder) for tensor in list_tensors(path))
        self.tensors = index_tensors(stored, model)
        self.dtype = dtype_of(self._find(EMBEDDING))

    def has_own_head(self) -> bool:
        head, embedding = self.tensors.get(f"{HEAD}.weight"), self._find(EMBEDDING)
        if head is None or head.shape != embedding.shape or head.type != embedding.type:
            return False
        return head.map()[:_SAMPLED_ROWS].tobytes() != embedding.map()[:_SAMPLED_ROWS].tobytes()

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        if name.endswith(".bias"):
            module, outputs, rows = self._locate(name.removesuffix(".bias"), shape[0], rows)
            name, shape = f"{module}.bias", (outputs,)
        tensor = self._find(name)
        dtype_of(tensor)
        return _checked(tensor, shape).map()[(rows, columns)[: len(shape)]]

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        module, outputs, rows = self._locate(module, outputs, rows)
        tensor = self._find(f"{module}.weight")
        matrix: HostMatrix
        if tensor.type == "F8_E4M3" and self._stored and self._stored.schemes:
            scheme = self._stored.scheme_of(module)
            whole = self._read_fp8(module, _checked(tensor, (outputs, inputs)), scheme)
            matrix = fp8.cut(whole, rows, columns)
        else:
            matrix = self.read(f"{module}.weight", outputs, inputs, rows=rows, columns=columns)
            if self._to_fp8 and module != HEAD:
                matrix = fp8.quantize(matrix)
        if isinstance(matrix, QuantizedMatrix) and not fp8.is_finite(matrix):
            raise damaged(tensor, "numbers that are not finite")
        return matrix

    def cache_scales(self, attention: str) -> tuple[float, float]:
        def scale(kind: str) -> float:
            spellings = [f"{kind}_scale", f"attn.{kind}_scale", "kv_scale"]
            spellings += [f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale"]
            names = [f"{attention}.{spelling}" for spelling in spellings]
            return self._scalar(*names) if any(name in self.tensors for name in names) else 1.0

        return scale("k"), scale("v")

    def _locate(self, module: str, outputs: int, rows: slice) -> tuple[str, int, slice]:
        """The same three for the module that holds these rows, which may be a fused one."""
        if f"{module}.weight" not in self.tensors:
            fused = find_in_fused(module, outputs, rows, self._model)
            if fused and f"{fused[0]}.weight" in self.tensors:
                return fused
        return module, outputs, rows

    def _read_fp8(self, module: str, tensor: StoredTensor, scheme: Fp8Scheme) -> QuantizedMatrix:
        outputs, inputs = tensor.shape
        # Despite its name, the second is a factor too.
        stored = self._find(f"{module}.weight_scale", f"{module}.weight_scale_inv")
        scales = _read_scales(stored)
        if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # as ModelOpt stores block scales
            scales, stored = scales[:, 0, :, 0], replace(stored, shape=scales.shape[::2])
        height, group = scheme.block or _DEFAULT_BLOCK
        if scales.size == 1 or scales.shape in ((outputs,), (outputs, 1)):
            scales, group = np.broadcast_to(scales.reshape(-1, 1), (outputs, 1)), inputs
        else:
            _checked(stored, (math.ceil(outputs / height), math.ceil(inputs / group)))
            scales = scales[np.arange(outputs) // height]
        input_scale = 1.0
        if scheme.activations == "static":
            input_scale = self._scalar(f"{module}.input_scale", f"{module}.activation_scale")
        return QuantizedMatrix(
            codes=tensor.map().view(np.uint8),
            scales=scales,
            group=min(group, inputs),
            activations=scheme.activations,
            input_scale=input_scale,
            input_bound=scheme.input_bound,
        )

    def _scalar(self, *names: str) -> float:
        tensor = self._find(*names)
        scales = _read_scales(tensor)
        if scales.size != 1 or not scales.item() > 0:
            raise damaged(tensor, "something other than one number above 0")
        return float(scales.item())

    def _find(self, *names: str) -> StoredTensor:
        for name in names:
            if name in self.tensors:
                return self.tensors[name]
        raise StartupError(
            f"The weights in {self._folder} lack {names[0]}; "
            "use the config.json that came with them, or download them again."
        )


class DummyWeights:
    """Small random numbers, to measure speed and memory without a download."""

    dtype: Dtype = "bfloat16"

    def __init__(self, stored: Fp8Config | None = None, *, to_fp8: bool = False) -> None:
        self._fp8 = Fp8Config((Fp8Scheme(),)) if to_fp8 else stored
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
        if not (self._fp8 and self._fp8.schemes) or module == HEAD:
            return self.read(module, outputs, inputs, rows=rows, columns=columns)
        scheme = self._fp8.scheme_of(module)
        outputs, inputs = _kept((outputs, inputs), rows, columns)
        group = min(scheme.block[1], inputs) if scheme.block else inputs
        return QuantizedMatrix(
            codes=_repeat(self._encoded.codes[0], [outputs, inputs]),
            scales=np.full((outputs, math.ceil(inputs / group)), self._encoded.scales[0, 0]),
            group=group,
            activations=scheme.activations,
        )

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0


def _repeat(values: HostArray, shape: list[int]) -> HostArray:
    return np.resize(values[: math.prod(shape)], shape)


def _kept(shape: tuple[int, ...], *cuts: slice) -> list[int]:
    return [len(range(size)[cut]) for size, cut in zip(shape, cuts, strict=False)]


def dtype_of(tensor: StoredTensor) -> Dtype:
    if tensor.type not in _DTYPES:
        raise tensor.unsupported()
    return _DTYPES[tensor.type]


def _checked(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    if tensor.shape != shape:
        raise StartupError(
            f"{tensor} has shape {list(tensor.shape)}, but config.json implies {list(shape)}; "
            "use the config.json that came with these weights."
        )
    return tensor


def _read_scales(tensor: StoredTensor) -> npt.NDArray[np.float32]:
    scales = tensor.map().astype(np.float32)
    if not np.isfinite(scales).all():
        raise damaged(tensor, "numbers that are not finite")
    return scales


def damaged(tensor: StoredTensor, content: str) -> StartupError:
    return StartupError(f"{tensor} holds {content}; download or quantise the model again.")
