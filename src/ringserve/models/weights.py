"""Where a model's tensors come from: safetensors files, or random numbers."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import Fp8Matrix, HostArray, HostMatrix
from ringserve.config import Dtype
from ringserve.errors import StartupError
from ringserve.models import fp8
from ringserve.models.config import ModelConfig
from ringserve.models.quantization import Fp8Config, Fp8Scheme
from ringserve.models.tensor_files import StoredTensor, list_tensors, weight_files

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head"
ALL = slice(None)

_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_DEFAULT_BLOCK = (128, 128)  # Transformers' own, where config.json states none


class WeightSource(Protocol):
    """Shapes are those of the whole tensor; only `rows` and `columns` of it are read."""

    dtype: Dtype

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        """A tensor that is never quantised. Of a vector, `rows` are kept."""

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        """The weight of a linear layer, such as `lm_head`."""

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """The scales of an attention module's keys and values in an FP8 cache."""


class SafetensorsWeights:
    def __init__(
        self, folder: Path, stored: Fp8Config | None = None, *, to_fp8: bool = False
    ) -> None:
        """Check every file's header, so that a bad last shard fails before the first is loaded."""
        self._folder, self._stored, self._to_fp8 = folder, stored, to_fp8
        # Gemma 3 keeps its text decoder under this prefix, beside the vision tower.
        self.tensors = {
            tensor.name.replace("language_model.", ""): tensor
            for path in weight_files(folder)
            for tensor in list_tensors(path)
        }
        self.dtype = dtype_of(self._find(EMBEDDING))

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        tensor = self._find(name)
        dtype_of(tensor)
        return _checked(tensor, shape).map()[(rows, columns)[: len(shape)]]

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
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
        if isinstance(matrix, Fp8Matrix) and not fp8.is_finite(matrix):
            raise damaged(tensor, "numbers that are not finite")
        return matrix

    def cache_scales(self, attention: str) -> tuple[float, float]:
        def scale(kind: str) -> float:
            spellings = [f"{kind}_scale", f"attn.{kind}_scale", "kv_scale"]
            spellings += [f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale"]
            names = [f"{attention}.{spelling}" for spelling in spellings]
            return self._scalar(*names) if any(name in self.tensors for name in names) else 1.0

        return scale("k"), scale("v")

    def _read_fp8(self, module: str, tensor: StoredTensor, scheme: Fp8Scheme) -> Fp8Matrix:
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
        return Fp8Matrix(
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


class FusedWeights(SafetensorsWeights):
    """A checkpoint that stacks its projections, answering to the names of the separate ones."""

    def __init__(self, folder: Path, config: ModelConfig, *, to_fp8: bool = False) -> None:
        super().__init__(folder, config.fp8, to_fp8=to_fp8)
        q, kv = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
        mlp = config.intermediate_size
        self._stacks = {  # the stack's name, the part's first row in it, and its rows in all
            "q_proj": ("qkv_proj", 0, q + 2 * kv),
            "k_proj": ("qkv_proj", q, q + 2 * kv),
            "v_proj": ("qkv_proj", q + kv, q + 2 * kv),
            "gate_proj": ("gate_up_proj", 0, 2 * mlp),
            "up_proj": ("gate_up_proj", mlp, 2 * mlp),
        }

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        parent, _, part = module.rpartition(".")
        if part in self._stacks:
            stack, first, total = self._stacks[part]
            kept = range(first, first + outputs)[rows]
            module, outputs, rows = f"{parent}.{stack}", total, slice(kept.start, kept.stop)
        return super().matrix(module, outputs, inputs, rows=rows, columns=columns)


class DummyWeights:
    """Small random numbers, to measure speed and memory without a download."""

    dtype: Dtype = "bfloat16"

    def __init__(self, stored: Fp8Config | None = None, *, to_fp8: bool = False) -> None:
        self._fp8 = Fp8Config((Fp8Scheme(),)) if to_fp8 else stored
        # A prime length, so that the rows of a matrix differ.
        noise = np.random.default_rng(0).uniform(-0.02, 0.02, 1_000_003)
        self._noise = noise.astype(np.float16)
        self._encoded = fp8.quantize(self._noise[None])

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        kept = _kept(shape, rows, columns)
        return np.ones(kept, np.float32) if "norm" in name else np.resize(self._noise, kept)

    def matrix(
        self, module: str, outputs: int, inputs: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> HostMatrix:
        if not (self._fp8 and self._fp8.schemes) or module == HEAD:
            return self.read(module, outputs, inputs, rows=rows, columns=columns)
        scheme = self._fp8.scheme_of(module)
        outputs, inputs = _kept((outputs, inputs), rows, columns)
        group = min(scheme.block[1], inputs) if scheme.block else inputs
        return Fp8Matrix(
            codes=np.resize(self._encoded.codes, (outputs, inputs)),
            scales=np.full((outputs, math.ceil(inputs / group)), self._encoded.scales[0, 0]),
            group=group,
            activations=scheme.activations,
        )

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0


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
