"""Loads weights into the native executor, each matrix in its own format."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ringserve.backends.cpu import _native
from ringserve.backends.cpu.operations import NONE, CpuHeadMatrices, Experts, Matrix, Vector
from ringserve.backends.protocol import (
    INT4_MIDPOINT,
    HostArray,
    HostExpert,
    HostMatrix,
    QuantizedMatrix,
)
from ringserve.errors import StartupError


class WeightLoader:
    """The `load_` methods of the `Backend` protocol."""

    def __init__(self, executor: _native.Executor, number_format: str) -> None:
        self._executor = executor
        self._format = number_format
        self.weight_bytes = 0

    def load_vector(self, values: HostArray) -> Vector:
        index = self._executor.add_vector(np.array(values, dtype=np.float32))
        self.weight_bytes = self._executor.weight_bytes()
        return Vector(index, values.size)

    def load_linear(self, parts: Sequence[HostMatrix], bias: HostArray | None = None) -> Matrix:
        return self._load_stacked(self._format, parts, bias)

    def load_gated(self, gate: HostMatrix, up: HostMatrix, bias: HostArray | None = None) -> Matrix:
        if gate.shape != up.shape:
            raise ValueError("a gate and its up projection need the same shape")
        biases = (None, None) if bias is None else (bias[: len(gate)], bias[len(gate) :])
        matrix = self._add_matrix(self._format, len(gate), gate, *biases, gated=True)
        self._fill(matrix, gate, 0, up=False)
        self._fill(matrix, up, 0, up=True)
        return matrix

    def load_heads(self, matrices: HostArray) -> CpuHeadMatrices:
        first, *_ = (self.load_linear([matrix]) for matrix in matrices)
        return CpuHeadMatrices(first, len(matrices))

    def load_router(self, weight: HostArray, bias: HostArray | None = None) -> Matrix:
        return self._load_stacked("float32", [weight], bias)

    def load_experts(self, count: int, read: Callable[[int], HostExpert]) -> Experts:
        pairs, shapes = [], set()
        for expert in map(read, range(count)):
            shapes.add((expert.gate.shape, expert.down.shape))
            each = _with_hidden_in_order(expert)
            gate_up = self.load_gated(each.gate, each.up, each.gate_up_bias)
            pairs.append((gate_up, self.load_linear([each.down], each.down_bias)))
        if len(shapes) > 1:
            raise ValueError("a layer's experts need the same shape")
        if len({matrix.input_format for pair in pairs for matrix in pair}) > 1:
            raise StartupError(
                "The cpu backend cannot mix 4-bit and wider matrices among one layer's experts; "
                "use --backend torch."
            )
        return Experts(*pairs[0], count, any(gate_up.ordered for gate_up, _ in pairs))

    def _load_stacked(
        self, number_format: str, parts: Sequence[HostMatrix], bias: HostArray | None
    ) -> Matrix:
        matrix = self._add_matrix(number_format, sum(map(len, parts)), parts[0], bias)
        first_output = 0
        for part in parts:
            self._fill(matrix, part, first_output, up=False)
            first_output += len(part)
        return matrix

    def _add_matrix(
        self,
        number_format: str,
        outputs: int,
        like: HostMatrix,
        bias: HostArray | None,
        up_bias: HostArray | None = None,
        *,
        gated: bool = False,
    ) -> Matrix:
        """Floats are converted to `number_format`. A quantised matrix keeps its own format."""
        inputs, biases = like.shape[1], (bias, up_bias)
        if any(each is not None and each.size != outputs for each in biases):
            raise ValueError("a bias needs one value for each output")
        input_format, group, order = number_format, 0, np.empty(0, np.int32)
        if isinstance(like, QuantizedMatrix):
            input_format = number_format if like.format == "fp8" else "int8"
            number_format, group = like.format, like.group
            if like.input_order is not None:
                order = np.ascontiguousarray(like.input_order, np.int32)
                if order.max() >= inputs:
                    raise ValueError("an order of inputs names one that the matrix lacks")
        try:
            bias_index, up_index = (
                NONE if b is None else self.load_vector(b).index for b in biases
            )
            columns = len(order) or inputs
            index = self._executor.add_matrix(
                number_format, outputs, columns, gated, bias_index, up_index, group, order
            )
        except MemoryError:
            raise StartupError(
                "The weights do not fit in memory; use --quantization int8 or int4, or a smaller "
                "model."
            ) from None
        self.weight_bytes = self._executor.weight_bytes()
        return Matrix(index, outputs, inputs, gated, input_format, ordered=len(order) > 0)

    def _fill(self, matrix: Matrix, part: HostMatrix, first_output: int, *, up: bool) -> None:
        if part.shape[1:] != (matrix.inputs,):
            raise ValueError("stacked matrices need the same number of inputs")
        name: str
        scales, zero_points = np.empty(0, np.float32), np.empty(0, np.uint8)
        if isinstance(part, QuantizedMatrix):
            name, values = part.format, part.codes
            scales = np.ascontiguousarray(part.scales, np.float32)
            if part.format == "int4":
                given = INT4_MIDPOINT if part.zero_points is None else part.zero_points
                zero_points = np.full(scales.shape, given, np.uint8)
        else:
            name, values = part.dtype.name, part
        source = np.ascontiguousarray(values).view(np.uint8)  # bfloat16 exports no buffer itself
        self._executor.fill_matrix(
            matrix.index, first_output, up, name, source, scales, zero_points
        )


def _with_hidden_in_order(expert: HostExpert) -> HostExpert:
    """The same expert, whose gate and up projections give their outputs in the down projection's
    order of inputs. They can then pack their result for it, as they do without an order."""
    down, bias = expert.down, expert.gate_up_bias
    if not isinstance(down, QuantizedMatrix) or down.input_order is None:
        return expert
    order = down.input_order
    if bias is not None:
        bias = np.concatenate([_take_rows(half, order) for half in np.split(bias, 2)])
    gate, up = (_reorder_outputs(each, order) for each in (expert.gate, expert.up))
    return replace(
        expert, gate=gate, up=up, down=replace(down, input_order=None), gate_up_bias=bias
    )


def _reorder_outputs(matrix: HostMatrix, order: npt.NDArray[np.int32]) -> HostMatrix:
    if not isinstance(matrix, QuantizedMatrix):
        return _take_rows(matrix, order)
    zero_points = None if matrix.zero_points is None else matrix.zero_points[order]
    scales = _take_rows(matrix.scales, order)
    return replace(matrix, codes=matrix.codes[order], scales=scales, zero_points=zero_points)


def _take_rows(values: HostArray, order: npt.NDArray[np.int32]) -> HostArray:
    rows = values[order]
    rows[order < 0] = 0
    return rows
