"""Which tensors `ringserve quantize` encodes, and how compressed-tensors wants them stored."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from ringserve.backends.protocol import INT4_GROUP, HostArray, QuantizedMatrix
from ringserve.models import fp8
from ringserve.models.config import ModelConfig
from ringserve.models.quantized import is_finite
from ringserve.models.settings import Settings
from ringserve.models.tensor_files import StoredTensor
from ringserve.models.tensor_names import (
    canonical_name,
    is_expert_stack,
    is_projection,
    is_stacked_by_inputs,
)
from ringserve.models.weights import HEAD, SafetensorsWeights, dtype_of

_IN_LAYERS = re.compile(r"model\.(layers\.|per_layer_).*\.weight")  # by canonical name
_VISION = ("re:.*vision_tower.*", "re:.*multi_modal_projector.*", "re:.*visual.*")
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}

_Arrays = dict[str, HostArray]


class Compressor(ABC):
    _format: str
    _group: ClassVar[dict[str, Any]]

    def __init__(self, source: Path, model: ModelConfig) -> None:
        self._model = model
        self._weights = SafetensorsWeights(source, model, "int4")
        self._plain_matrices: list[str] = []  # such as routers

    def compress(self, tensor: StoredTensor) -> _Arrays:
        """What to store in its place."""
        name = canonical_name(tensor.name, self._model.family)
        if tensor.size and len(tensor.shape) == 3 and is_expert_stack(name):
            named, hidden = self._weights.tensors.by_name, self._model.hidden_size
            return self._experts(tensor, name, is_stacked_by_inputs(named, name, hidden))
        if tensor.size and len(tensor.shape) == 2 and _IN_LAYERS.fullmatch(name):
            module, stored_as = (each.removesuffix(".weight") for each in (name, tensor.name))
            return self._matrix(tensor, module, stored_as)
        return {tensor.name: np.array(tensor.map())}  # a mapping would keep its file open

    def describe(self, config: Settings) -> dict[str, Any]:
        """config.json's quantization_config, once every tensor has been compressed."""
        return {
            "quant_method": "compressed-tensors",
            "format": self._format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], **self._group}},
            "ignore": [HEAD, *self._plain_matrices, *_VISION * ("vision_config" in config)],
        }

    @abstractmethod
    def _matrix(self, tensor: StoredTensor, module: str, stored_as: str) -> _Arrays: ...

    @abstractmethod
    def _experts(self, stack: StoredTensor, name: str, transposed: bool) -> _Arrays: ...

    def _plain(self, tensor: StoredTensor, stored_as: str) -> _Arrays:
        # Transformers renames the parents of a multimodal model's layers as it loads them.
        _, renamed, rest = stored_as.rpartition("language_model.")
        ending = re.escape(rest.removeprefix("model."))
        self._plain_matrices.append(rf"re:.*\.{ending}$" if renamed else stored_as)
        return {f"{stored_as}.weight": np.array(tensor.map(), order="C")}


class _Fp8Compressor(Compressor):
    _format = "float-quantized"
    _group: ClassVar = {
        "weights": _FP8 | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
    }

    def _matrix(self, tensor: StoredTensor, module: str, stored_as: str) -> _Arrays:
        if not is_projection(module):
            return self._plain(tensor, stored_as)
        return dict(zip((tensor.name, f"{tensor.name}_scale"), _to_fp8(tensor), strict=True))

    def _experts(self, stack: StoredTensor, name: str, transposed: bool) -> _Arrays:
        """They stay stacked, with their own axes."""
        parts = zip(*map(_to_fp8, stack.unstack(transposed)), strict=True)
        codes, scales = (np.array([x.T if transposed else x for x in each]) for each in parts)
        return {stack.name: codes, f"{stack.name}_scale": scales}


def _to_fp8(tensor: StoredTensor) -> tuple[HostArray, HostArray]:
    dtype, matrix = dtype_of(tensor), fp8.quantize(tensor.map())
    if not is_finite(matrix):
        raise tensor.damaged("numbers that are not finite")
    return matrix.codes.view(ml_dtypes.float8_e4m3fn), matrix.scales.astype(dtype)


class _Int4Compressor(Compressor):
    _format = "pack-quantized"
    _group: ClassVar = {
        "weights": {"num_bits": 4, "type": "int", "symmetric": False, "dynamic": False}
        | {"strategy": "group", "group_size": INT4_GROUP}
    }

    def _matrix(self, tensor: StoredTensor, module: str, stored_as: str) -> _Arrays:
        whole_groups = tensor.shape[1] % INT4_GROUP == 0  # the format has no short last one
        matrix = self._weights.matrix(module, *tensor.shape) if whole_groups else None
        if not isinstance(matrix, QuantizedMatrix):
            return self._plain(tensor, stored_as)
        assert matrix.zero_points is not None
        return {
            f"{stored_as}.weight_packed": _pack_words(matrix.codes),
            f"{stored_as}.weight_scale": matrix.scales.astype(ml_dtypes.bfloat16),
            f"{stored_as}.weight_zero_point": _pack_words(matrix.zero_points.T).T.copy(),
            f"{stored_as}.weight_shape": np.array(matrix.shape, np.int64),
        }

    def _experts(self, stack: StoredTensor, name: str, transposed: bool) -> _Arrays:
        """Each becomes a linear layer of its own."""
        experts, _, part = name.rpartition(".")
        stored_as = stack.name.rpartition(".")[0] if is_expert_stack(stack.name) else experts
        arrays: _Arrays = {}
        for number, each in enumerate(stack.unstack(transposed)):
            arrays |= self._matrix(each, *(f"{x}.{number}.{part}" for x in (experts, stored_as)))
        return arrays


def _pack_words(codes: HostArray) -> HostArray:
    """Eight codes of a row to an int32, from its lowest bits up."""
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8)))
    return np.ascontiguousarray(padded[:, 0::2] | padded[:, 1::2] << 4).view(np.int32)


COMPRESSORS: dict[str, Callable[[Path, ModelConfig], Compressor]] = {
    "fp8": _Fp8Compressor,
    "int4": _Int4Compressor,
}
