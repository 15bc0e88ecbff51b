"""The `Backend` protocol over the native executor."""

import weakref
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ringserve.backends.cpu import _native
from ringserve.backends.cpu.machine import choose_kernel_set, default_threads
from ringserve.backends.cpu.native_step import NativeStep
from ringserve.backends.cpu.operations import LinkCall
from ringserve.backends.cpu.plan import Recorder
from ringserve.backends.cpu.weights import WeightLoader
from ringserve.backends.protocol import (
    BackendOptions,
    Batch,
    Operators,
)
from ringserve.config import CacheLayout
from ringserve.errors import StartupError
from ringserve.step import StepResult

# Async scheduling hides Python's time, which is about 3% of a step that reads this much. With
# longer steps it gains little, and makes each new request wait for one more step.
_MAX_OVERLAPPED_BYTES = 1 << 30


class CpuBackend(WeightLoader):
    device = "cpu"

    def __init__(self, options: BackendOptions) -> None:
        kernel_set = choose_kernel_set()
        threads = default_threads() if options.threads is None else options.threads
        # The format of matrices that arrive as floats. Beside int4 ones, that is int8.
        number_format = "int8" if options.quantization else options.dtype
        try:
            executor = _native.Executor(
                kernel_set,
                number_format,
                threads,
                options.max_tokens,
                options.max_logits_requests,
            )
        except (ValueError, RuntimeError) as error:
            raise StartupError(
                f"The cpu backend cannot start: {error}. Check --threads, --dtype and "
                "--quantization."
            ) from None
        super().__init__(executor, number_format)
        self.description = f"cpu ({kernel_set}, {threads} thread{'s' * (threads != 1)})"
        self._layout: CacheLayout | None = None
        self._exchanges: list[LinkCall] = []
        self._vocab_size = 0
        self._threads = threads
        self._newest: Callable[[], NativeStep | None] = lambda: None  # until it is collected

    def overlaps(self, bytes_per_token: int) -> bool:
        return self._threads > 1 and bytes_per_token <= _MAX_OVERLAPPED_BYTES

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        specs = [(g.num_layers, g.num_kv_heads, g.head_size, g.latent_size) for g in layout.groups]
        try:
            self._executor.allocate_cache(
                layout.dtype, num_blocks, layout.block_size, np.array(specs, "i")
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

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._executor.copy_blocks(sources, targets)

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return self._executor.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        self._executor.write_blocks(blocks, data)

    def wipe_scratch(self) -> None:
        self._executor.wipe_scratch()

    def _exchange(
        self, index: int, rows: int, source: memoryview | None, target: memoryview
    ) -> None:
        self._exchanges[index](rows, source, target)
