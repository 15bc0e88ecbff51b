"""Runs steps: fills their inputs, launches a plan or replays its graph, and reads the answers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise

import numpy as np

from ringserve.backends.cuda.gpu import Call, Capture, Device
from ringserve.backends.cuda.kernels.records import TOKEN_SIZE, TOKEN_SLOT
from ringserve.backends.cuda.logits_requests import read_answers, write_logits_requests
from ringserve.backends.cuda.packing import GroupPacker, columns
from ringserve.backends.cuda.plan import Plan, Setting
from ringserve.backends.cuda.shapes import Shape, Shapes, spare_splits
from ringserve.backends.cuda.staging import Sections, Staging
from ringserve.backends.device import MAX_IN_FLIGHT
from ringserve.backends.protocol import CHUNK_COLUMNS, Batch, Operators
from ringserve.step import StepResult

_KEPT_PLANS = 64  # of shapes without a graph


@dataclass(frozen=True)
class _Lane:
    """The host's side of one step in flight."""

    inputs: Staging
    outputs: Staging


class Steps:
    def __init__(
        self, device: Device, setting: Setting, forward: Callable[[Operators], None]
    ) -> None:
        self.shapes = Shapes(setting.options)
        self.graphs: dict[Shape, tuple[Plan, Call]] = {}
        self._device = device
        self._setting = setting
        self._workspace = setting.workspace
        self._capture: Capture | None = None
        # No reference to self, so that dropping it frees the graphs and the pool at once.
        self._record = lru_cache(_KEPT_PLANS)(partial(_record, setting, forward))
        self._lanes = deque(_Lane(Staging(device), Staging(device)) for _ in range(MAX_IN_FLIGHT))
        self._last_requests = 0

    @property
    def in_flight(self) -> int:
        return MAX_IN_FLIGHT - len(self._lanes)

    def plan(self, shape: Shape) -> Plan:
        if shape in self.graphs:
            return self.graphs[shape][0]
        spare = spare_splits(self._setting.card, self._setting.cache.layout)
        self.reserve(Sections(shape, spare).size, 0)
        return self._record(shape)

    def reserve(self, input_words: int, mass_words: int) -> None:
        if not self._workspace.holds(input_words, mass_words):
            self._device.mark()()  # the graphs that are dropped here may still be running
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

    def warm_up(self, shape: Shape) -> None:
        """Run a step that is all padding: it compiles, allocates and captures as a real one."""
        self._launch(shape, None)()

    def _launch(self, shape: Shape, batch: Batch | None) -> Callable[[], StepResult]:
        if not self._lanes:
            raise RuntimeError(f"at most {MAX_IN_FLIGHT} steps may be in flight")
        plan, lane = self.plan(shape), self._lanes.popleft()
        try:
            probed = self._fill(lane.inputs, plan, batch)
            self._queue_step(shape, lane, sum(probed))
        except BaseException:
            self._collect(self._device.mark(), lane, [], [])
            raise
        vocab_size = plan.vocab_size
        logprobs = [
            None if request.logprobs is None else min(request.logprobs, vocab_size)
            for request in (batch.logits_requests if batch else ())
            if vocab_size is not None
        ]
        self._last_requests = len(logprobs)
        return partial(self._collect, self._device.mark(), lane, logprobs, probed)

    def _fill(self, staging: Staging, plan: Plan, batch: Batch | None) -> list[int]:
        """Write a step's inputs, and return the number of keys of each probe."""
        sections, probed = plan.sections, []
        staging.extend(sections.size)
        for group in sections.groups:
            staging.table(group.tokens, TOKEN_SIZE)[:, TOKEN_SLOT] = -1
        if batch is None:
            return []
        if plan.table_size is not None and batch.token_ids:
            ids = np.frombuffer(batch.token_ids, np.int32)
            if ids.min() < -self._last_requests or ids.max() >= plan.table_size:
                raise ValueError("a token id is out of range")
            staging.words[sections.token_ids][: len(ids)] = ids
        if not all(0 <= request.row < len(batch.token_ids) for request in batch.logits_requests):
            raise ValueError("a logits request's row is out of range")
        write_logits_requests(
            staging, sections.logits_requests, batch.logits_requests, plan.vocab_size
        )
        for number, tiling in plan.tilings.items():
            packer = GroupPacker(staging, batch.groups[number], self._setting.cache)
            packer.write(sections, number, tiling)
            if number == 0 and packer.has_probes:
                probed = packer.write_probes(sections, tiling.decode)
        return probed

    def _queue_step(self, shape: Shape, lane: _Lane, mass_words: int) -> None:
        workspace, used = self._workspace, lane.inputs.used
        self.reserve(used, mass_words)
        lane.outputs.extend(workspace.answer_words + mass_words)
        outputs = workspace.outputs[: lane.outputs.used]
        send = partial(workspace.inputs[:used].copy_, lane.inputs.tensor[:used], non_blocking=True)
        fetch = partial(lane.outputs.tensor[: len(outputs)].copy_, outputs, non_blocking=True)
        self._device.queue([send])
        if mass_words:
            self._device.queue([outputs[workspace.answer_words :].zero_])
        self._queue_pass(shape)
        self._device.queue([fetch])

    def _queue_pass(self, shape: Shape) -> None:
        if shape in self.graphs:
            self._device.queue([self.graphs[shape][1]])
            return
        plan = self.plan(shape)
        # The plan runs before it is captured, because a capture may not compile a kernel, make a
        # cuBLAS handle or connect NCCL. Capturing runs nothing.
        self._device.queue(plan.calls)
        if self.shapes.is_decode(shape) and not self._setting.options.enforce_eager:
            self._capture = self._capture or self._device.recorder()
            self.graphs[shape] = plan, self._capture(plan.calls)

    def _collect(
        self, wait: Call, lane: _Lane, logprobs: list[int | None], probed: list[int]
    ) -> StepResult:
        try:
            wait()  # the step's one synchronisation
            words = lane.outputs.words
            masses = words[self._workspace.answer_words :].view(np.float32)
            edges = pairwise(accumulate(probed, initial=0))
            attention = [masses[start:end].tolist() for start, end in edges]
            return StepResult(read_answers(words, logprobs), attention)
        finally:
            lane.inputs.wipe()
            lane.outputs.wipe()
            self._lanes.append(lane)


def _record(setting: Setting, forward: Callable[[Operators], None], shape: Shape) -> Plan:
    plan = Plan(setting, shape)
    forward(plan)
    return plan
