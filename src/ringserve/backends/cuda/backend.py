"""The cuda backend's weights, cache and steps."""

from collections.abc import Callable, Sequence

import torch

from ringserve.backends.cuda import logits_requests
from ringserve.backends.cuda.cache import PagedKvCache
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.memory import explaining_out_of_memory, pool_bytes
from ringserve.backends.cuda.operators import StepResources
from ringserve.backends.cuda.step_runner import StepRunner
from ringserve.backends.cuda.weights import DeviceMatrix, load_matrix, load_vector
from ringserve.backends.cuda.workspace import Workspace
from ringserve.backends.protocol import BackendOptions, Batch, HostArray, HostMatrix, Operators
from ringserve.config import CacheLayout
from ringserve.step import StepResult

# Room in a step's inputs and outputs, in words. A step that needs more makes the buffers grow.
_TABLE_WORDS_PER_SEQUENCE = 1 << 15  # block tables and segments
_MASS_WORDS_PER_SEQUENCE = 1 << 13
_ROPE_ROWS_PER_TOKEN = 4


class CudaBackend:
    """Implements `ringserve.backends.protocol.Backend` and `backends.device.DeviceBackend`."""

    cache: PagedKvCache
    steps: StepRunner

    def __init__(self, options: BackendOptions, device: Device, *, scaled_mm: bool) -> None:
        self._options = options
        self._device = device
        self._scaled_mm = scaled_mm
        self._workspace = Workspace(device, options.max_logits_requests)
        self._profiled = False
        self.device = str(device.torch_device)
        launching = "eager" if options.enforce_eager else "CUDA graphs"
        self.description = f"cuda ({device.gpu.name}, {launching})"
        self.weight_bytes = 0

    def load_vector(self, values: HostArray) -> torch.Tensor:
        vector = load_vector(self._device, values, torch.float32)
        self.weight_bytes += vector.nbytes
        return vector

    def load_linear(
        self, parts: Sequence[HostMatrix], bias: HostArray | None = None
    ) -> DeviceMatrix:
        dtype, int8 = getattr(torch, self._options.dtype), self._options.quantization == "int8"
        remedy = "Raise --tensor-parallel-size, use --quantization fp8, or free the GPU"
        with explaining_out_of_memory("the weights", remedy):
            matrix = load_matrix(self._device, parts, bias, dtype, int8)
        self.weight_bytes += matrix.nbytes
        return matrix

    def load_gated(self, gate: HostMatrix, up: HostMatrix) -> DeviceMatrix:
        return self.load_linear([gate, up])

    def measure_pool(self, layout: CacheLayout, forward: Callable[[Operators], None]) -> int:
        self._device.activate()
        self._device.memory()  # forgets the peak of loading
        remedy = "Lower --max-num-batched-tokens or --max-num-seqs"
        with explaining_out_of_memory("the largest step", remedy):
            self.cache = PagedKvCache(self._device, layout, 1)
            self.steps = self._new_steps(forward)
            self._reserve_for_peak_load()
            self._warm_up()
        memory = self._device.memory()
        del self.steps, self.cache  # the graphs hold the small pool's addresses
        self._profiled = True
        return pool_bytes(memory, self._options.gpu_memory_utilization)

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        self._device.activate()
        remedy = "Lower --gpu-memory-utilization or --kv-cache-memory-bytes"
        with explaining_out_of_memory("the KV cache", remedy):
            self.cache = PagedKvCache(self._device, layout, num_blocks)

    def compile(self, forward: Callable[[Operators], None]) -> None:
        """Without a profiling pass before it, graphs are captured when they are first needed."""
        self.steps = self._new_steps(forward)
        if self._profiled:
            self._warm_up()

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        self._device.activate()
        return self.steps.launch(batch)

    def run(self, batch: Batch) -> StepResult:
        return self.launch(batch)()

    def zero_blocks(self, blocks: Sequence[int]) -> None:
        self._device.activate()
        self.cache.zero_blocks(blocks)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._device.activate()
        self.cache.copy_slots(sources, targets)

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        self._device.activate()
        return self.cache.read_blocks(blocks)

    def wipe_scratch(self) -> None:
        """This waits, so that when it returns the edits queued before it have run as well."""
        self._device.activate()
        self._workspace.wipe(keep_results=self.steps.in_flight > 0)  # the next step may carry them
        self._device.record_event()()

    def _new_steps(self, forward: Callable[[Operators], None]) -> StepRunner:
        resources = StepResources(
            options=self._options,
            gpu=self._device.gpu,
            cache=self.cache,
            workspace=self._workspace,
            scaled_mm=self._scaled_mm,
        )
        return StepRunner(self._device, resources, forward)

    def _rotary_sizes(self) -> tuple[int, ...]:
        layout = self.cache.layout
        return (self._options.rotary_size or layout.head_size,) * len(layout.group_windows)

    def _reserve_for_peak_load(self) -> None:
        options, rotary = self._options, self._rotary_sizes()
        recording = self.steps.record(self.steps.shapes.largest(rotary))
        sequences = min(options.max_sequences, options.max_tokens)
        words = recording.sections.size + sequences * _TABLE_WORDS_PER_SEQUENCE
        words += options.max_tokens * _ROPE_ROWS_PER_TOKEN * sum(rotary)
        words += options.max_logits_requests * logits_requests.max_words(recording.vocab_size or 0)
        self.steps.reserve(words, sequences * _MASS_WORDS_PER_SEQUENCE)

    def _warm_up(self) -> None:
        """Compile every kernel and capture every graph now, so that no request waits for it."""
        for shape in self.steps.shapes.for_warming_up(self._rotary_sizes()):
            self.steps.warm_up(shape)
        self.cache.copy_slots([0], [0])
        self.cache.zero_blocks([0])
        self._device.record_event()()
