"""The cuda backend's weights, cache and steps."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ringserve.backends.cuda import logits_requests
from ringserve.backends.cuda.cache import PagedKvCache
from ringserve.backends.cuda.choices import KernelChoices
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.memory import explaining_out_of_memory, pool_bytes
from ringserve.backends.cuda.resources import StepResources, VocabularyShard
from ringserve.backends.cuda.step_runner import StepRunner
from ringserve.backends.cuda.weights import (
    DeviceExperts,
    DeviceMatrix,
    load_experts,
    load_matrix,
    load_vector,
)
from ringserve.backends.cuda.workspace import Workspace
from ringserve.backends.protocol import (
    BackendOptions,
    Batch,
    HostArray,
    HostExpert,
    HostMatrix,
    Link,
    Operators,
)
from ringserve.config import CacheLayout
from ringserve.step import StepResult

# Room in a step's inputs and outputs, in words. A step that needs more makes the buffers grow.
_TABLE_WORDS_PER_SEQUENCE = 1 << 15  # block tables and segments
_MASS_WORDS_PER_SEQUENCE = 1 << 13
_ROPE_ROWS_PER_TOKEN = 4

_Weight = TypeVar("_Weight", torch.Tensor, DeviceMatrix, DeviceExperts)


class CudaBackend:
    """Implements `ringserve.backends.protocol.Backend` and `backends.device.DeviceBackend`."""

    cache: PagedKvCache
    steps: StepRunner

    def __init__(self, options: BackendOptions, device: Device, choices: KernelChoices) -> None:
        self._options = options
        self._device = device
        self.choices = choices
        self._dtype: torch.dtype = getattr(torch, options.dtype)
        self._int8 = options.quantization == "int8"
        self._shard: VocabularyShard | None = None
        self._workspace = Workspace(device, options.max_logits_requests)
        self._profiled = False
        self.device = str(device.torch_device)
        launching = "eager" if options.enforce_eager else "CUDA graphs"
        decode = "CUDA C++" if choices.cuda_decode else "Triton"
        prefill = device.flash_name if choices.flash_prefill else "Triton"
        self.description = (
            f"cuda ({device.gpu.name}, {launching}, {decode} decode attention, {prefill} prefill)"
        )
        self.weight_bytes = 0

    def load_vector(self, values: HostArray) -> torch.Tensor:
        return self._load(lambda: load_vector(self._device, values, torch.float32))

    def load_linear(
        self, parts: Sequence[HostMatrix], bias: HostArray | None = None
    ) -> DeviceMatrix:
        return self._load(lambda: load_matrix(self._device, parts, bias, self._dtype, self._int8))

    def load_gated(self, gate: HostMatrix, up: HostMatrix) -> DeviceMatrix:
        return self.load_linear([gate, up])

    def load_heads(self, matrices: HostArray) -> torch.Tensor:
        """They stay in the model's dtype: quantising each head's inputs would cost a launch."""
        return self._load(lambda: load_vector(self._device, matrices, self._dtype))

    def load_router(self, weight: HostArray, bias: HostArray | None = None) -> DeviceMatrix:
        return self._load(lambda: load_matrix(self._device, [weight], bias, torch.float32, False))

    def load_experts(self, count: int, read: Callable[[int], HostExpert]) -> DeviceExperts:
        return self._load(lambda: load_experts(self._device, count, read, self._dtype, self._int8))

    def share_sampled_tokens(self, broadcast: Link, vocabulary: range) -> None:
        self._shard = VocabularyShard(vocabulary, broadcast)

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

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int = 0) -> None:
        self._device.activate()
        self.cache.copy_slots(sources, targets, group)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._device.activate()
        self.cache.copy_blocks(sources, targets)

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        self._device.activate()
        return self.cache.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        self._device.activate()
        self.cache.write_blocks(blocks, data)

    def wipe_scratch(self) -> None:
        """This waits, so that when it returns the edits queued before it have run as well."""
        self._device.activate()
        # The next step's placeholders may still need the tokens that a step in flight samples.
        self._workspace.wipe(keep_results=self.steps.in_flight > 0)
        self._device.record_event()()

    def _load(self, load: Callable[[], _Weight]) -> _Weight:
        remedy = "Raise --tensor-parallel-size, use --quantization fp8, or free the GPU"
        with explaining_out_of_memory("the weights", remedy):
            weight = load()
        self.weight_bytes += weight.nbytes
        return weight

    def _new_steps(self, forward: Callable[[Operators], None]) -> StepRunner:
        resources = StepResources(
            options=self._options,
            device=self._device,
            cache=self.cache,
            workspace=self._workspace,
            choices=self.choices,
            shard=self._shard,
        )
        return StepRunner(resources, forward)

    def _rotary_sizes(self) -> tuple[int, ...]:
        head_sizes = tuple(spec.head_size for spec in self.cache.layout.groups)
        return self._options.rotary_sizes or head_sizes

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
        for group in range(len(self.cache.layout.groups)):
            self.cache.copy_slots([0], [0], group)
        self.cache.zero_blocks([0])
        self._device.record_event()()
