"""Runs steps: fills their inputs, launches their kernels or graph, and reads the results."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise

import numpy as np

from ringserve.backends.cuda.flash import Band
from ringserve.backends.cuda.gpu import Call, Capture
from ringserve.backends.cuda.kernels.records import (
    RESULT_SIZE,
    SEGMENT_SIZE,
    TOKEN_SIZE,
    TOKEN_SLOT,
)
from ringserve.backends.cuda.kernels.transfer import transfer
from ringserve.backends.cuda.logits_requests import read_results, write_logits_requests
from ringserve.backends.cuda.operators import CudaOperators
from ringserve.backends.cuda.packing import GroupPacker, columns, write_runs
from ringserve.backends.cuda.resources import StepResources
from ringserve.backends.cuda.shapes import BatchShape, BatchShapes
from ringserve.backends.cuda.staging import StagingBuffer
from ringserve.backends.device import MAX_IN_FLIGHT
from ringserve.backends.protocol import CHUNK_COLUMNS, Batch, Operators
from ringserve.step import StepResult

_KEPT_RECORDINGS = 64  # of shapes without a graph


@dataclass(frozen=True)
class _HostBuffers:
    """The host's side of one step in flight."""

    inputs: StagingBuffer
    outputs: StagingBuffer


class StepRunner:
    def __init__(self, resources: StepResources, forward: Callable[[Operators], None]) -> None:
        self.shapes = BatchShapes(resources.options)
        self.graphs: dict[BatchShape, tuple[CudaOperators, Call]] = {}
        self._device = device = resources.device
        self._resources = resources
        self._workspace = resources.workspace
        self._capture: Capture | None = None
        # No reference to self, so that dropping it frees the graphs and the pool at once.
        self._record = lru_cache(_KEPT_RECORDINGS)(
            lambda shape: CudaOperators(resources, shape).record(forward)
        )
        self._free_buffers = deque(
            _HostBuffers(StagingBuffer(device), StagingBuffer(device)) for _ in range(MAX_IN_FLIGHT)
        )
        self._last_requests = 0

    @property
    def in_flight(self) -> int:
        return MAX_IN_FLIGHT - len(self._free_buffers)

    def record(self, shape: BatchShape) -> CudaOperators:
        if shape in self.graphs:
            return self.graphs[shape][0]
        self.reserve(self._resources.sections(shape).size, 0)
        return self._record(shape)

    def reserve(self, input_words: int, mass_words: int) -> None:
        if not self._workspace.holds(input_words, mass_words):
            self._device.record_event()()  # the graphs that are dropped here may still be running
            self.graphs.clear()
            self._capture = None
            self._record.cache_clear()
            self._workspace.grow(input_words, mass_words)

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        chunks = columns(batch.groups[0].chunks, CHUNK_COLUMNS)
        shape = self.shapes.fit(
            chunks["num_tokens"].tolist(),
            len(batch.logits_requests),
            tuple(group.rope.shape[1] for group in batch.groups),
            probes=bool(chunks["probe"].any()),
        )
        return self._launch(shape, batch)

    def warm_up(self, shape: BatchShape) -> None:
        """Run a step that is all padding: it compiles, allocates and captures as a real one."""
        self._launch(shape, None)()

    def _launch(self, shape: BatchShape, batch: Batch | None) -> Callable[[], StepResult]:
        if not self._free_buffers:
            raise RuntimeError(f"at most {MAX_IN_FLIGHT} steps may be in flight")
        recording, buffers = self.record(shape), self._free_buffers.popleft()
        try:
            probed, bands = self._fill(buffers.inputs, recording, batch)
            if shape.prefill:
                self._device.enqueue([partial(self._workspace.bands.update, bands)])
            if self._resources.shard and batch and min(batch.token_ids, default=0) < 0:
                sampled = self._workspace.outputs[: self._workspace.result_words : int(RESULT_SIZE)]
                self._device.enqueue([partial(self._resources.shard.broadcast, sampled, sampled)])
            self._queue_step(shape, buffers, sum(probed))
        except BaseException:
            self._collect(self._device.record_event(), buffers, [], [])
            raise
        vocab_size = recording.vocab_size
        logprobs = [
            None if request.logprobs is None else min(request.logprobs, vocab_size)
            for request in (batch.logits_requests if batch else ())
            if vocab_size is not None
        ]
        self._last_requests = len(batch.logits_requests) if batch else 0
        return partial(self._collect, self._device.record_event(), buffers, logprobs, probed)

    def _fill(
        self, staging: StagingBuffer, recording: CudaOperators, batch: Batch | None
    ) -> tuple[list[int], dict[int, list[Band]]]:
        """Write a step's inputs. Return each probe's number of keys, and the flash calls."""
        sections, probed, bands = recording.sections, [], {}
        staging.extend(sections.size)
        for group in sections.groups:
            staging.table(group.tokens, TOKEN_SIZE)[:, TOKEN_SLOT] = -1
        if batch is None:
            # One call for all rows, on a record of zeros, compiles and allocates as a real one.
            band = Band(staging.extend(int(SEGMENT_SIZE)), 0, 0, recording.shape.tokens, 0, 1)
            return [], {group: [band] for group in recording.tilings}
        staging.words[sections.num_tokens] = len(batch.token_ids)
        if recording.table_size is not None and batch.token_ids:
            ids = np.frombuffer(batch.token_ids, np.int32)
            if ids.min() < -self._last_requests or ids.max() >= recording.table_size:
                raise ValueError("a token id is out of range")
            staging.words[sections.token_ids][: len(ids)] = ids
        if not all(0 <= request.row < len(batch.token_ids) for request in batch.logits_requests):
            raise ValueError("a logits request's row is out of range")
        write_logits_requests(
            staging, sections.logits_requests, batch.logits_requests, recording.vocab_size
        )
        if batch.state is not None:
            write_runs(staging, sections.runs, batch.state, self._resources.cache)
        for number, tiling in recording.tilings.items():
            packer = GroupPacker(staging, batch.groups[number], self._resources.cache)
            bands[number] = packer.write(sections, number, tiling)
            if number == 0 and packer.has_probes:
                probed = packer.write_probes(sections, tiling.decode)
        return probed, bands

    def _queue_step(self, shape: BatchShape, buffers: _HostBuffers, mass_words: int) -> None:
        workspace, used = self._workspace, buffers.inputs.used
        self.reserve(used, mass_words)
        buffers.outputs.extend(workspace.result_words + mass_words)
        outputs = workspace.outputs[: buffers.outputs.used]
        send = transfer(buffers.inputs.tensor[None, :used], workspace.inputs[None, :used])
        fetch = partial(buffers.outputs.tensor[: len(outputs)].copy_, outputs, non_blocking=True)
        self._device.enqueue([send])
        if mass_words:
            self._device.enqueue([outputs[workspace.result_words :].zero_])
        self._queue_pass(shape)
        self._device.enqueue([fetch])

    def _queue_pass(self, shape: BatchShape) -> None:
        if shape in self.graphs:
            self._device.enqueue([self.graphs[shape][1]])
            return
        recording = self.record(shape)
        # The calls run before they are captured, because a capture may not compile a kernel, make
        # a cuBLAS handle or connect NCCL. Capturing runs nothing.
        self._device.enqueue(recording.calls)
        if self.shapes.is_decode(shape) and not self._resources.options.enforce_eager:
            self._capture = self._capture or self._device.graph_pool()
            self.graphs[shape] = recording, self._capture(recording.calls)

    def _collect(
        self, wait: Call, buffers: _HostBuffers, logprobs: list[int | None], probed: list[int]
    ) -> StepResult:
        try:
            wait()  # the step's one synchronisation
            words = buffers.outputs.words
            masses = words[self._workspace.result_words :].view(np.float32)
            edges = pairwise(accumulate(probed, initial=0))
            attention = [masses[start:end].tolist() for start, end in edges]
            return StepResult(read_results(words, logprobs), attention)
        finally:
            buffers.inputs.wipe()
            buffers.outputs.wipe()
            self._free_buffers.append(buffers)
