"""The `Backend` protocol over the native executor."""

import weakref
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ringserve.backends.cpu import _native
from ringserve.backends.cpu.machine import choose_kernel_set, default_threads
from ringserve.backends.cpu.native_step import NativeStep
from ringserve.backends.cpu.plan import LinkCall, Matrix, Recorder, Vector
from ringserve.backends.protocol import (
    BackendOptions,
    Batch,
    Fp8Matrix,
    HostArray,
    HostMatrix,
    Operators,
)
from ringserve.config import CacheLayout
from ringserve.errors import StartupError
from ringserve.step import StepResult

# Python's time is about 3% of a step that reads this much. Beyond it, a newcomer's wait for one
# more step would cost more than the overlap saves.
_MOST_OVERLAPPED_BYTES = 1 << 30


class CpuBackend:
    device = "cpu"

    def __init__(self, options: BackendOptions) -> None:
        kernel_set = choose_kernel_set()
        threads = default_threads() if options.threads is None else options.threads
        try:
            self._executor = _native.Executor(
                kernel_set,
                options.quantization or options.dtype,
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
        return self._threads > 1 and self.weight_bytes <= _MOST_OVERLAPPED_BYTES

    def load_vector(self, values: HostArray) -> Vector:
        index = self._executor.add_vector(np.array(values, dtype=np.float32))
        self.weight_bytes = self._executor.weight_bytes()
        return Vector(index, values.size)

    def load_linear(self, parts: Sequence[HostMatrix], bias: HostArray | None = None) -> Matrix:
        outputs = sum(len(part) for part in parts)
        if bias is not None and bias.size != outputs:
            raise ValueError("a bias needs one value for each output")
        matrix = self._add_matrix(outputs, parts[0], gated=False, bias=bias)
        first_output = 0
        for part in parts:
            self._fill(matrix, part, first_output, up=False)
            first_output += len(part)
        return matrix

    def load_gated(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        if gate.shape != up.shape:
            raise ValueError("a gate and its up projection need the same shape")
        matrix = self._add_matrix(len(gate), gate, gated=True, bias=None)
        self._fill(matrix, gate, 0, up=False)
        self._fill(matrix, up, 0, up=True)
        return matrix

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        try:
            self._executor.allocate_cache(
                layout.dtype,
                num_blocks,
                layout.layers_per_group,
                layout.num_kv_heads,
                layout.head_size,
                layout.block_size,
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
        carried = b"" if before is None else before.logits_requests.carry(token_ids)
        pending = _native.Pending(self._executor, token_ids, *step.arrays, carried)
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

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._executor.copy_slots(sources, targets)

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return self._executor.read_blocks(blocks)

    def wipe_scratch(self) -> None:
        self._executor.wipe_scratch()

    def _exchange(
        self, index: int, rows: int, source: memoryview | None, target: memoryview
    ) -> None:
        self._exchanges[index](rows, source, target)

    def _add_matrix(
        self, outputs: int, like: HostMatrix, *, gated: bool, bias: HostArray | None
    ) -> Matrix:
        inputs = like.shape[1]
        scale_group = like.group if isinstance(like, Fp8Matrix) else 0
        try:
            bias_index = -1 if bias is None else self.load_vector(bias).index
            index = self._executor.add_matrix(outputs, inputs, gated, bias_index, scale_group)
        except MemoryError:
            raise StartupError(
                "The weights do not fit in memory; use --quantization int8 or a smaller model."
            ) from None
        self.weight_bytes = self._executor.weight_bytes()
        return Matrix(index, outputs, inputs, gated)

    def _fill(self, matrix: Matrix, part: HostMatrix, first_output: int, *, up: bool) -> None:
        if part.shape[1:] != (matrix.inputs,):
            raise ValueError("stacked matrices need the same number of inputs")
        scales: HostArray = np.empty(0, np.float32)
        if isinstance(part, Fp8Matrix):
            name, values, scales = "fp8", part.codes, np.ascontiguousarray(part.scales, np.float32)
        else:
            name, values = part.dtype.name, part
        source = np.ascontiguousarray(values).view(np.uint8)  # bfloat16 exports no buffer itself
        self._executor.fill_matrix(matrix.index, first_output, up, name, source, scales)
