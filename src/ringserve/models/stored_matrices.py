"""Reads a quantised linear layer from its tensors, as each library lays them out."""

import math
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import HostArray, QuantizedMatrix
from ringserve.models.quantization import QuantizationConfig, Scheme
from ringserve.models.quantized import GROUP_MULTIPLE, is_finite, sort_by_group
from ringserve.models.tensor_files import StoredTensor, TensorIndex

# A linear layer has one of these tensors, whatever its format.
WEIGHT_NAMES = ("qweight", "weight_packed", "weight")

_DEFAULT_BLOCK = (128, 128)  # Transformers' own, where config.json states none
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight outputs lies in its word
_MX_BLOCK = 32
_MX_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)  # E8M0, by code

_Bytes = npt.NDArray[np.uint8]


@dataclass(frozen=True)
class StoredMatrix:
    """Some rows of a linear layer. Its tensors' names and types tell how it is quantised."""

    tensors: TensorIndex
    config: QuantizationConfig
    module: str
    outputs: int
    inputs: int
    rows: slice

    def read(self) -> QuantizedMatrix | None:
        """None if the layer is not quantised."""
        weight = self._optional(*WEIGHT_NAMES) or self._find("weight")
        formats = {scheme.format for scheme in self.config.schemes}
        if weight.type == "F8_E4M3" and "fp8" in formats:
            matrix = self._fp8(weight, self._scheme(weight, "fp8"))
        elif weight.type == "U8" and formats & {"mxfp4", "nvfp4"}:
            matrix = self._fp4(weight)
        elif weight.type != "I32" or "int4" not in formats:
            return None
        elif self.config.method == "gptq":
            matrix = self._gptq(weight, self._scheme(weight, "int4"))
        elif self.config.method == "awq":
            matrix = self._awq(weight)
        else:
            matrix = self._compressed_int4(weight)
        if not is_finite(matrix):
            raise weight.damaged("numbers that are not finite")
        return matrix

    def _fp8(self, weight: StoredTensor, scheme: Scheme) -> QuantizedMatrix:
        outputs, inputs = weight.of_shape(self.outputs, self.inputs).shape
        stored = self._find("weight_scale", "weight_scale_inv")  # despite its name, a factor too
        if len(stored.shape) == 4 and stored.shape[1::2] == (1, 1):  # ModelOpt's block scales
            stored = replace(stored, shape=stored.shape[::2])
        scales = stored.floats()
        height, group = scheme.block or _DEFAULT_BLOCK
        if scales.size == 1 or scales.shape in ((outputs,), (outputs, 1)):
            scales, group = np.broadcast_to(scales.reshape(-1, 1), (outputs, 1)), inputs
        else:
            stored.of_shape(math.ceil(outputs / height), math.ceil(inputs / group))
            scales = scales[np.arange(outputs) // height]
        static = scheme.activations == "static"
        return QuantizedMatrix(
            codes=weight.map().view(np.uint8)[self.rows],
            scales=np.ascontiguousarray(scales[self.rows]),
            group=min(group, inputs),
            activations=scheme.activations,
            input_scale=self._find("input_scale", "activation_scale").scalar() if static else 1.0,
            input_bound=scheme.input_bound,
        )

    def _fp4(self, weight: StoredTensor) -> QuantizedMatrix:
        if len(weight.shape) == 3:  # gpt-oss gives each block an axis of its own
            weight = replace(weight, shape=(weight.shape[0], weight.shape[1] * weight.shape[2]))
        packed = weight.of_shape(self.outputs, math.ceil(self.inputs / 2)).map()
        stored = self._find("weight_scale")
        if stored.type in ("U8", "F8_E8M0"):
            group = _MX_BLOCK
            exponents = stored.of_shape(self.outputs, math.ceil(self.inputs / group)).map()
            scales = _MX_SCALES[exponents.view(np.uint8)[self.rows]]
        else:
            scales, group = self._group_scales(stored)
            # ModelOpt multiplies by the whole matrix's scale, and compressed-tensors divides.
            whole = self._find("weight_scale_2", "weight_global_scale")
            factor = np.float32(whole.scalar())
            scales = scales * factor if whole.name.endswith("_2") else scales / factor
        codes = _nibbles(packed[self.rows])[:, : self.inputs]
        return QuantizedMatrix(format="fp4", codes=codes, scales=scales, group=group)

    def _compressed_int4(self, weight: StoredTensor) -> QuantizedMatrix:
        """Codes are packed along the inputs, and zero points along the outputs."""
        packed = weight.of_shape(self.outputs, _words(self.inputs)).map()
        scales, group = self._group_scales(self._find("weight_scale"))
        zero_points = None
        if self._optional("weight_zero_point") or not self._scheme(weight, "int4").symmetric:
            words = self._packed("weight_zero_point", _words(self.outputs), scales.shape[1])
            zero_points = self._own_rows(_nibbles(words.T))
        codes = _nibbles(packed[self.rows])[:, : self.inputs]
        matrix = _int4(codes, scales, group, zero_points)
        return self._in_order(matrix, "weight_g_idx", self._scheme(weight, "int4"))

    def _gptq(self, weight: StoredTensor, scheme: Scheme) -> QuantizedMatrix:
        """Each tensor is the transpose of compressed-tensors'."""
        packed = weight.of_shape(_words(self.inputs), self.outputs).map()
        stated = scheme.block[1] if scheme.block else self.inputs
        scales, group = self._group_scales(self._find("scales").transpose(), stated)
        words = self._packed("qzeros", scales.shape[1], _words(self.outputs)).view(np.uint32)
        if self.config.lowered_zero_points:  # a zero point of 0 borrowed from its neighbour
            words = words + np.uint32(0x11111111)
        codes = _nibbles(packed.T[self.rows])[:, : self.inputs]
        matrix = _int4(codes, scales, group, self._own_rows(_nibbles(words)))
        return self._in_order(matrix, "g_idx", scheme)

    def _awq(self, weight: StoredTensor) -> QuantizedMatrix:
        """Codes and zero points are both packed along the outputs."""
        packed = weight.of_shape(self.inputs, _words(self.outputs)).map()
        scales, group = self._group_scales(self._find("scales").transpose())
        words = self._packed("qzeros", scales.shape[1], _words(self.outputs))
        return _int4(self._awq_rows(packed), scales, group, self._awq_rows(words))

    def _awq_rows(self, words: HostArray) -> _Bytes:
        outputs = np.arange(self.outputs)[self.rows]
        places = outputs // 8 * 8 + np.take(_AWQ_PLACES, outputs % 8)
        pairs: _Bytes = words.view(np.uint8).T[places // 2]
        pairs >>= (places[:, None] % 2 * 4).astype(np.uint8)
        return pairs & np.uint8(15)

    def _group_scales(
        self, stored: StoredTensor, stated_group: int | None = None
    ) -> tuple[npt.NDArray[np.float32], int]:
        """The scales, and the size of a group. Only a stated group may leave a short last one."""
        count = max(stored.shape[1], 1) if len(stored.shape) == 2 else 1
        group = max(self.inputs // count, 1)
        if stated_group and math.ceil(self.inputs / stated_group) == count:
            group = min(stated_group, self.inputs)
        stored.of_shape(self.outputs, math.ceil(self.inputs / group))
        if group < self.inputs and group % GROUP_MULTIPLE:
            raise stored.damaged(f"groups of {group}, which is no multiple of {GROUP_MULTIPLE}")
        return np.ascontiguousarray(stored.floats()[self.rows]), group

    def _in_order(self, matrix: QuantizedMatrix, name: str, scheme: Scheme) -> QuantizedMatrix:
        """Apply the tensor that gives each input's group, if the layer has activation order."""
        count = matrix.scales.shape[1]
        stored = self._find(name) if scheme.act_order and count > 1 else self._optional(name)
        if stored is None or count == 1:
            return matrix
        groups = stored.of_shape(self.inputs).map()
        if groups.dtype.kind != "i" or groups.min() < 0 or groups.max() >= count:
            raise stored.damaged(f"something other than groups' numbers below {count}")
        # An expert that calibration never reached keeps the plain order, but must match the rest.
        if not scheme.act_order and np.array_equal(groups, np.arange(self.inputs) // matrix.group):
            return matrix
        return sort_by_group(matrix, groups.astype(np.intp))

    def _own_rows(self, by_outputs: _Bytes) -> _Bytes:
        """From [groups, outputs and padding] to [rows, groups]."""
        return np.ascontiguousarray(by_outputs.T[: self.outputs][self.rows])

    def _packed(self, name: str, *shape: int) -> HostArray:
        stored = self._find(name).of_shape(*shape)
        if stored.type != "I32":
            raise stored.damaged("something other than packed 32-bit words")
        return stored.map()

    def _scheme(self, weight: StoredTensor, number_format: str) -> Scheme:
        return self.config.closest_scheme(weight.name.rpartition(".")[0], number_format)

    def _find(self, *names: str) -> StoredTensor:
        return self.tensors.find(*(f"{self.module}.{name}" for name in names))

    def _optional(self, *names: str) -> StoredTensor | None:
        return self.tensors.first(*(f"{self.module}.{name}" for name in names))


def _int4(
    codes: _Bytes, scales: npt.NDArray[np.float32], group: int, zero_points: _Bytes | None
) -> QuantizedMatrix:
    return QuantizedMatrix(
        format="int4", codes=codes, scales=scales, group=group, zero_points=zero_points
    )


def _words(codes: int) -> int:
    return math.ceil(codes / 8)


def _nibbles(packed: HostArray) -> _Bytes:
    """Each row's 4-bit codes, from the lowest bits of a byte or a word up."""
    pairs = np.ascontiguousarray(packed).view(np.uint8).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)
