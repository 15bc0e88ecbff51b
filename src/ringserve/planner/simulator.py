"""Plays requests through the engine's own scheduler and block pool, on a modelled clock."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ringserve.config import CacheLayout
from ringserve.errors import RequestError
from ringserve.frontend.rings import request_ring
from ringserve.planner.node import Node
from ringserve.planner.timing import Work
from ringserve.planner.workload import Arrival
from ringserve.request import Request, SamplingParams
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduled import ScheduledSequence
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable, blocks_for, peak_blocks
from ringserve.step import UNBOUNDED

Policy = Literal["contiguous", "paged", "rings"]
POLICIES: tuple[Policy, ...] = ("contiguous", "paged", "rings")
MAX_NODES = 1000
PERCENTILES = (50, 90, 99)


class Contiguous(BlockTable):
    """What paging replaced: room for the longest request, taken at admission."""

    def __init__(self, pool: BlockPool, layout: CacheLayout, tokens: int) -> None:
        super().__init__(pool, layout)
        self.tokens = tokens

    def peak(self, end: int, step_tokens: int) -> int:
        each = blocks_for(self.tokens, self.layout.block_size)
        return each * len(self.groups) + self.layout.state_blocks

    def _missing_in_each_group(self, end: int) -> int:
        return super()._missing_in_each_group(self.tokens)

    def trim(self, computed: int) -> None:
        """Nothing is given back before the request ends."""


@dataclass(slots=True)
class _Request:
    arrival: Arrival
    started: bool = False
    first_token: float = 0.0
    tokens: int = 0


@dataclass
class Tally:
    """What all of a fleet's servers saw. Times are in seconds, one for each request."""

    too_long: int = 0
    overloaded: int = 0
    steps: int = 0
    output_tokens: int = 0
    evicted_tokens: int = 0
    wasted_slots: int = 0  # the engine's gauge of that name, added up after every step
    peak_blocks: int = 0  # on one server
    held_slot_seconds: float = 0.0
    idle_slot_seconds: float = 0.0  # held, but with no token that is still attended to
    end: float = 0.0
    queue: list[float] = field(default_factory=list)
    first_token: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)
    total: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    completed: int
    refused_too_long: int
    refused_overloaded: int
    preemptions: int
    steps: int
    wasted_slots: int
    waste: float
    peak_pool_use: float
    evicted_tokens: int
    output_tokens_per_second: float
    # By percentile, as in {"p50": 12.5}; None without a request to count.
    queue_ms: dict[str, float] | None
    first_token_ms: dict[str, float] | None
    per_token_ms: dict[str, float] | None
    total_ms: dict[str, float] | None


def simulate(
    node: Node,
    arrivals: list[Arrival],
    policy: Policy,
    nodes: int = 1,
    advance: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """Send each arrival to the server with the fewest unfinished requests, and run to the end."""
    tally = Tally()
    servers = [Server(node, policy, tally, advance) for _ in range(nodes * node.servers)]
    for arrival in arrivals:
        for server in servers:
            if server.requests and server.clock < arrival.time:
                server.run_until(arrival.time)
        min(servers, key=lambda server: len(server.requests)).submit(arrival)
    for server in servers:
        server.run_until(math.inf)
    return Outcome(
        completed=len(tally.total),
        refused_too_long=tally.too_long,
        refused_overloaded=tally.overloaded,
        preemptions=sum(server.scheduler.preemptions for server in servers),
        steps=tally.steps,
        wasted_slots=tally.wasted_slots,
        waste=tally.idle_slot_seconds / (tally.held_slot_seconds or 1),
        peak_pool_use=tally.peak_blocks / node.capacity.num_blocks,
        evicted_tokens=tally.evicted_tokens,
        output_tokens_per_second=tally.output_tokens / (tally.end or 1),
        queue_ms=_percentiles(tally.queue),
        first_token_ms=_percentiles(tally.first_token),
        per_token_ms=_percentiles(tally.per_token),
        total_ms=_percentiles(tally.total),
    )


class Server:
    """The engine's loop, with the model replaced by the time that it would take."""

    def __init__(
        self, node: Node, policy: Policy, tally: Tally, advance: Callable[[int], None]
    ) -> None:
        self._capacity = capacity = node.capacity
        self._timing, self._policy, self._tally, self._advance = node.timing, policy, tally, advance
        self._window = node.ring().window if policy == "rings" else None
        limits = Limits(
            max_num_seqs=capacity.config.max_num_seqs,
            max_tokens=capacity.config.max_num_batched_tokens,
            max_logits_requests=node.max_logits_requests,
            reservable_blocks=capacity.reservable_blocks,
            long_rope_after=node.setup.shape.long_rope_threshold or UNBOUNDED,
        )
        self.scheduler = Scheduler(BlockPool(capacity.num_blocks), limits)
        self.requests: dict[Sequence, _Request] = {}
        self.clock = 0.0

    def submit(self, arrival: Arrival) -> None:
        if len(self.requests) >= self._capacity.config.max_num_queued_reqs:
            self._tally.overloaded += 1
        elif (memory := self._memory(arrival)) is None:
            self._tally.too_long += 1
        else:
            sequence = Sequence(memory, array("i", [0]) * arrival.prompt_tokens, samples=True)
            self.clock = max(self.clock, arrival.time)
            self.requests[sequence] = _Request(arrival)
            self.scheduler.add(sequence)
            return
        self._advance(1)

    def run_until(self, time: float) -> None:
        """Run the steps that begin before `time`."""
        while self.requests and self.clock < time:
            batch = self.scheduler.schedule()
            assert batch, "the scheduler left requests waiting on an idle server"
            self.scheduler.pool.take_edits()
            began, seconds = (
                self.clock,
                self._timing.step([work_of(scheduled) for scheduled in batch]),
            )
            self.clock += seconds
            self.scheduler.commit(batch, ())
            self._count_memory(seconds)
            for scheduled in batch:
                self._update(scheduled, began)

    def _memory(self, arrival: Arrival) -> BlockTable | Ring | None:
        """A ring is asked for where it is smaller than the request's pages, or the only way."""
        capacity, pool = self._capacity, self.scheduler.pool
        layout, length = capacity.layout, arrival.prompt_tokens + arrival.output_tokens
        params = SamplingParams(max_tokens=arrival.output_tokens, window=self._window)
        try:
            request = Request(prompt_token_ids=(), params=params)
            shape = request_ring(request, arrival.prompt_tokens, capacity)
        except RequestError:
            return None
        pages = peak_blocks(layout, length, capacity.config.max_num_batched_tokens)
        if shape and (length > capacity.max_model_len or shape.num_blocks(layout) < pages):
            return Ring(pool, layout, shape)
        if self._policy != "contiguous":
            return BlockTable(pool, layout)
        table = Contiguous(pool, layout, capacity.max_model_len)
        return table if table.missing(length) <= pool.num_blocks else None

    def _count_memory(self, seconds: float) -> None:
        pool, tally, layout = self.scheduler.pool, self._tally, self._capacity.layout
        in_tables = in_rings = 0
        for sequence in self.scheduler.running:
            memory = sequence.memory
            if isinstance(memory, BlockTable):
                in_tables += memory.empty_slots
                continue
            in_rings += memory.num_blocks * layout.block_size
            for group in memory.groups:
                sinks = memory.shape.sinks if group.kept else 0
                in_rings -= min(sequence.num_computed, group.window + sinks)
        used = pool.num_blocks - pool.available
        tally.steps += 1
        tally.wasted_slots += in_tables
        tally.peak_blocks = max(tally.peak_blocks, used)
        tally.held_slot_seconds += used * layout.block_size * seconds
        tally.idle_slot_seconds += (in_tables + in_rings) * seconds

    def _update(self, scheduled: ScheduledSequence, began: float) -> None:
        sequence, tally = scheduled.sequence, self._tally
        state = self.requests[sequence]
        arrival = state.arrival
        if not state.started:
            state.started = True
            tally.queue.append(began - arrival.time)
        if not scheduled.samples:
            return
        sequence.extend((0,))
        state.tokens += 1
        if state.tokens == 1:
            state.first_token = self.clock
        if state.tokens < arrival.output_tokens:
            return
        tally.first_token.append(state.first_token - arrival.time)
        tally.total.append(self.clock - arrival.time)
        if state.tokens > 1:
            tally.per_token.append((self.clock - state.first_token) / (state.tokens - 1))
        tally.output_tokens += state.tokens
        tally.end = max(tally.end, self.clock)
        if isinstance(sequence.memory, Ring):
            tally.evicted_tokens += sequence.memory.evicted(sequence.num_tokens)
        self.scheduler.remove(sequence)
        del self.requests[sequence]
        self._advance(1)


def work_of(scheduled: ScheduledSequence) -> Work:
    memory, tokens, context = (
        scheduled.sequence.memory,
        scheduled.end - scheduled.start,
        scheduled.end,
    )
    if isinstance(memory, Ring):
        context = min(context, memory.shape.window + memory.shape.sinks + tokens // 2)
    return Work(tokens, context, scheduled.samples)


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in PERCENTILES}
