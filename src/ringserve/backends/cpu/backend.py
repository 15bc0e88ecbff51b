"""The `Backend` protocol over the native executor."""

import weakref
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ringserve.backends.cpu import _native
from ringserve.backends.cpu.machine import choose_kernel_set, default_threads
from ringserve.backends.cpu.native_step import NativeStep
from ringserve.backends.cpu.operations import Experts, LinkCall, Matrix, Vector
from ringserve.backends.cpu.plan import Recorder
from ringserve.backends.protocol import (
    BackendOptions,
    Batch,
    HostArray,
    HostExpert,
    HostMatrix,
    Operators,
    QuantizedMatrix,
)
from ringserve.config import CacheLayout
from ringserve.errors import StartupError
from ringserve.step import StepResult

# Async scheduling hides Python's time, which is about 3% of a step that reads this much. With
# longer steps it gains little, and makes each new request wait for one more step.
_MAX_OVERLAPPED_BYTES = 1 << 30


class CpuBackend:
    device = "cpu"

    def __init__(self, options: BackendOptions) -> None:
        kernel_set = choose_kernel_set()
        threads = default_threads() if options.threads is None else options.threads
        self._format = options.quantization or options.dtype  # of matrices that arrive as floats
        try:
            self._executor = _native.Executor(
                kernel_set,
                self._format,
                threads,
                options.max_tokens,
                options.max_logits_requests,
            )
        except (ValueError, RuntimeError) as error:
            raise StartupError(
                f"The cpu backend cannot start: {error}. Check --threads, --dtype and "
                "--quantization."
            ) from None
        self.description = f"cpu ({kernel_set}, {threads} thread{'s' * (threads != 1)})"
        self.weight_bytes = 0
        self._layout: CacheLayout | None = None
        self._exchanges: list[LinkCall] = []
        self._vocab_size = 0
        self._threads = threads
        self._newest: Callable[[], NativeStep | None] = lambda: None  # until it is collected

    @property
    def overlaps(self) -> bool:
        return self._threads > 1 and self.weight_bytes <= _MAX_OVERLAPPED_BYTES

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

    def load_router(self, weight: HostArray, bias: HostArray | None = None) -> Matrix:
        return self._load_stacked("float32", [weight], bias)

    def load_experts(self, count: int, read: Callable[[int], HostExpert]) -> Experts:
        pairs = [
            (
                self.load_gated(each.gate, each.up, each.gate_up_bias),
                self.load_linear([each.down], each.down_bias),
            )
            for each in map(read, range(count))
        ]
        if len({(matrix.outputs, matrix.inputs) for pair in pairs for matrix in pair}) > 2:
            raise ValueError("a layer's experts need the same shape")
        return Experts(*pairs[0], count)

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        try:
            self._executor.allocate_cache(
                layout.dtype,
                num_blocks,
                layout.block_size,
                np.array([(g.num_layers, g.num_kv_heads, g.head_size) for g in layout.groups], "i"),
            )
        except ValueError as error:
            raise StartupError(
                f"The cpu backend cannot hold this cache: {error}. Use another --kv-cache-dtype, "
                "or --backend torch."
            ) from None
        except (MemoryError, TypeError):  # the latter: more blocks than 32 bits count
            raise StartupError(
                f"A KV cache of {num_blocks * layout.block_bytes:,} bytes cannot be allocated; "
                "lower --kv-cache-memory-bytes."
            ) from None
        self._layout = layout

    def compile(self, forward: Callable[[Operators], None]) -> None:
        recorder = Recorder(self._layout)
        forward(recorder)
        try:
            self._executor.set_plan(recorder.encode())
        except MemoryError:
            raise StartupError(
                "A step's activations cannot be allocated; lower --max-num-batched-tokens."
            ) from None
        self._exchanges = recorder.exchanges
        self._vocab_size = recorder.vocab_size

    def run(self, batch: Batch) -> StepResult:
        step = NativeStep(batch, self._vocab_size)
        self._executor.run(batch.token_ids, *step.arrays, self._exchange)
        return step.result()

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        step, token_ids = NativeStep(batch, self._vocab_size), batch.token_ids[:]
        before = self._newest()
        sampled = b"" if before is None else before.logits_requests.resolve_placeholders(token_ids)
        pending = _native.Pending(self._executor, token_ids, *step.arrays, sampled)
        self._newest = weakref.ref(step)

        def finish() -> StepResult:
            try:
                pending.finish()
            finally:
                token_ids[:] = array("i", [0]) * len(token_ids)
            return step.result()

        return finish

    def zero_blocks(self, blocks: Sequence[int]) -> None:
        self._executor.zero_blocks(blocks)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int = 0) -> None:
        self._executor.copy_slots(sources, targets, group)

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return self._executor.read_blocks(blocks)

    def wipe_scratch(self) -> None:
        self._executor.wipe_scratch()

    def _exchange(
        self, index: int, rows: int, source: memoryview | None, target: memoryview
    ) -> None:
        self._exchanges[index](rows, source, target)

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
        input_format: str,
        outputs: int,
        like: HostMatrix,
        bias: HostArray | None,
        up_bias: HostArray | None = None,
        *,
        gated: bool = False,
    ) -> Matrix:
        """Floats are converted to `input_format`. A quantised matrix keeps its own format."""
        inputs, biases = like.shape[1], (bias, up_bias)
        if any(each is not None and each.size != outputs for each in biases):
            raise ValueError("a bias needs one value for each output")
        stored = (
            (like.format, like.group) if isinstance(like, QuantizedMatrix) else (input_format, 0)
        )
        try:
            bias_index, up_index = (-1 if b is None else self.load_vector(b).index for b in biases)
            index = self._executor.add_matrix(
                stored[0], outputs, inputs, gated, bias_index, up_index, stored[1]
            )
        except MemoryError:
            raise StartupError(
                "The weights do not fit in memory; use --quantization int8 or a smaller model."
            ) from None
        self.weight_bytes = self._executor.weight_bytes()
        return Matrix(index, outputs, inputs, gated, input_format)

    def _fill(self, matrix: Matrix, part: HostMatrix, first_output: int, *, up: bool) -> None:
        if part.shape[1:] != (matrix.inputs,):
            raise ValueError("stacked matrices need the same number of inputs")
        name: str
        scales: HostArray = np.empty(0, np.float32)
        if isinstance(part, QuantizedMatrix):
            name, values = part.format, part.codes
            scales = np.ascontiguousarray(part.scales, np.float32)
        else:
            name, values = part.dtype.name, part
        source = np.ascontiguousarray(values).view(np.uint8)  # bfloat16 exports no buffer itself
        self._executor.fill_matrix(matrix.index, first_output, up, name, source, scales)
