"""Admits sequences, gives them blocks for each step, and preempts when blocks run out."""

from bisect import insort
from collections import abc
from operator import attrgetter

from ringserve.scheduling import reuse
from ringserve.scheduling.budget import TokenBudget
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduled import Limits, ScheduledSequence
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable

__all__ = ["Limits", "Scheduler", "Slice"]
Slice = ScheduledSequence  # its released name

MAX_PARTIAL_PROMPTS = 4  # taking turns; more would delay every first token and free no request

_by_arrival = attrgetter("arrival")


class Scheduler:
    """There is no prefill or decode phase: computed tokens catch up with known tokens."""

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.budget = TokenBudget(limits)
        self.waiting: list[Sequence] = []  # by arrival
        self.running: dict[Sequence, None] = {}  # these hold blocks; a stream at rest is not here
        self.reserved_blocks = 0  # by all rings
        self.stream_blocks = 0  # of those, by streams, which need never end
        self.num_removed = 0
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0
        self.drafted_tokens = 0
        self.drafted_tokens_kept = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self.budget.tick()
        sequence.long_rope = self._is_long(sequence)
        self.waiting.append(sequence)

    def open(self, sequence: Sequence) -> bool:
        """Reserve a stream's ring now, preempting if need be, or say that there is no room."""
        ring = sequence.memory
        assert isinstance(ring, Ring)
        # Streams may stay for ever, so they leave room for every windowed request that waits.
        rings = (other.memory for other in self.waiting)
        owed = max((other.num_blocks for other in rings if isinstance(other, Ring)), default=0)
        taken = max(self.reserved_blocks, self.stream_blocks + owed)
        if taken + ring.num_blocks > self.limits.reservable_blocks:
            return False
        while self.pool.available < ring.num_blocks:
            self._preempt(self._victim())
        sequence.in_stream = True
        self.stream_blocks += ring.num_blocks
        self._reserve(ring)
        return True

    def wake(self, sequence: Sequence) -> None:
        """Note that an open stream has tokens to compute."""
        if sequence not in self.running:
            sequence.last_served = self.budget.tick()
            self.running[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        memory = sequence.memory
        if sequence in self.running:
            del self.running[sequence]
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence in sequence.siblings:
            sequence.siblings.remove(sequence)
        if isinstance(memory, Ring) and memory.groups:
            self.reserved_blocks -= memory.num_blocks
            self.stream_blocks -= memory.num_blocks if sequence.in_stream else 0
        memory.release()
        sequence.void()
        sequence.wipe()
        sequence.task = None
        self.num_removed += 1

    def erase_prefixes(self, owner: str | None, user: str | None = None) -> None:
        """Zero an owner's cached prefixes, or with None everyone's. Blocks in use go when freed."""
        if self.pool.prefixes is not None:
            for sequence in (*self.running, *self.waiting):
                if owner is not None and sequence.scope and sequence.scope.belongs_to(owner, user):
                    sequence.scope = None
            self.pool.free(self.pool.prefixes.erase(owner, user))

    def schedule(
        self, placeholders: abc.Mapping[Sequence, int] | None = None
    ) -> list[ScheduledSequence]:
        """Choose the next step. The pool's edits must run before it.

        A sequence that is in an uncommitted step sits this one out, unless `placeholders` names the
        logits request of the step before that draws its token.
        """
        placeholders = placeholders or {}
        if self.pool.prefixes is not None:
            self.pool.free(self.pool.prefixes.expire())
        for sequence in list(self.running):
            if sequence.in_stream and isinstance(sequence.memory, Ring) and not sequence.remaining:
                del self.running[sequence]
            elif self._is_long(sequence) != sequence.long_rope:
                self._preempt(sequence)  # its keys were rotated with the short factors
        while True:
            preemptions = self.preemptions
            self._admit()
            batch = self._allocate(self.budget.share(self.running, placeholders))
            if batch or self.preemptions == preemptions:
                break
        for scheduled in batch:
            sequence = scheduled.sequence
            sequence.in_flight += 1
            self.drafted_tokens += len(scheduled.draft)
            token_ids = sequence.tokens(scheduled.start, scheduled.end) + scheduled.draft
            if scheduled.has_placeholder:
                token_ids.append(~placeholders[sequence])
            scheduled.chunks = sequence.memory.chunks(token_ids, scheduled.start)
            scheduled.chunks[0].long_rope = sequence.long_rope
        return batch

    def commit(
        self, batch: list[ScheduledSequence], attention: abc.Iterable[abc.Sequence[float]]
    ) -> None:
        """Note that the step has run. Steps are committed in the order of their scheduling."""
        probes = iter(attention)
        for scheduled in batch:
            sequence, memory = scheduled.sequence, scheduled.sequence.memory
            if scheduled.is_void:
                for chunk in scheduled.chunks:
                    if chunk.probe:
                        next(probes)
                continue
            sequence.in_flight -= 1
            sequence.num_computed = scheduled.end
            sequence.scored_from = max(sequence.scored_from, scheduled.end)
            if isinstance(memory, Ring):
                memory.commit(scheduled.chunks, probes)
                sequence.forget(memory.shape.window + memory.shape.slack)
                continue
            if self.pool.prefixes is not None:
                reuse.offer_prefix(sequence, memory, self.pool.prefixes)
            memory.trim(scheduled.end)
        if self.waiting and any(len(scheduled.sequence.siblings) > 1 for scheduled in batch):
            self._admit()  # now, because a choice may end with its first token and free the prompt

    def keep_drafted_token(self, sequence: Sequence) -> None:
        """The sequence's newest token is the one that its draft had, so it is computed already."""
        sequence.num_computed += 1
        self.drafted_tokens_kept += 1
        if isinstance(sequence.memory, BlockTable):
            sequence.memory.grow(sequence.num_computed)

    def _admit(self) -> None:
        """Start waiting sequences in order. One that lacks blocks holds back all later ones."""
        if not self.waiting:
            return
        limits = self.limits
        active = [sequence for sequence in self.running if not sequence.paused]
        free_seqs = limits.max_num_seqs - sum(not sequence.in_stream for sequence in active)
        prompts = [s for s in active if isinstance(s.memory, BlockTable) and s.remaining > 1]
        promised = sum(map(self._blocks_to_come, prompts))
        num_prompts, backlog = len(prompts), sum(sequence.remaining for sequence in prompts)
        rings_wait = False
        for sequence in list(self.waiting):
            memory = sequence.memory
            busy = num_prompts >= MAX_PARTIAL_PROMPTS and backlog >= limits.max_tokens
            if sequence.paused or (not sequence.in_stream and (free_seqs <= 0 or busy)):
                continue
            if isinstance(memory, Ring):
                rings_wait |= self.reserved_blocks + memory.num_blocks > limits.reservable_blocks
                if rings_wait:
                    continue
                if not self._make_room(promised + memory.num_blocks):
                    return
                self._reserve(memory)
            elif reuse.waits_for_sibling(sequence, self.running):
                continue
            elif self._start(sequence, memory, promised):
                promised += self._blocks_to_come(sequence)
                num_prompts, backlog = num_prompts + 1, backlog + sequence.remaining
            else:
                return
            self.waiting.remove(sequence)
            self.wake(sequence)
            free_seqs -= not sequence.in_stream

    def _start(self, sequence: Sequence, table: BlockTable, promised: int) -> bool:
        """Take what can be reused, if the rest of the sequence's tokens will fit."""
        cache = self.pool.prefixes if sequence.scope is not None else None
        if cache is not None:
            reuse.reuse_prefix(sequence, table, cache)
        cached = table.length
        if not table.length:
            reuse.reuse_sibling(sequence, table)
        if not self._make_room(promised + self._blocks_to_come(sequence)):
            table.release()
            return False
        sequence.num_computed = table.origin + table.length
        if cache is not None and sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.prefix_queries += sequence.num_tokens
            self.prefix_hits += cached
        return True

    def _allocate(self, batch: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """Grow the tables, oldest first and at the cost of the youngest, so the oldest ends."""
        waits = set()
        for scheduled in sorted(batch, key=lambda scheduled: scheduled.sequence.arrival):
            table = scheduled.sequence.memory
            if not isinstance(table, BlockTable):
                continue
            while not scheduled.is_void and table.missing(scheduled.end) > self.pool.available:
                if scheduled.has_placeholder:  # the token in flight may be its last
                    waits.add(scheduled)
                    break
                self._preempt(self._victim())
            if not scheduled.is_void and scheduled not in waits:
                table.grow(scheduled.end)
        batch = [
            scheduled for scheduled in batch if not scheduled.is_void and scheduled not in waits
        ]
        for scheduled in batch:
            if scheduled.draft and isinstance(table := scheduled.sequence.memory, BlockTable):
                if table.missing(scheduled.end + len(scheduled.draft)) > self.pool.available:
                    del scheduled.draft[:]
                table.grow(scheduled.end, spare=len(scheduled.draft))
        return batch

    def _make_room(self, blocks: int) -> bool:
        """Whether that many blocks are free, after taking those of paused sequences."""
        if self.pool.available < blocks:
            for sequence in [s for s in self._preemptable() if s.paused]:
                self._preempt(sequence)
        return self.pool.available >= blocks

    def _preemptable(self) -> list[Sequence]:
        """A wrapped ring cannot be recomputed from its tokens, so rings are never preempted."""
        return [sequence for sequence in self.running if isinstance(sequence.memory, BlockTable)]

    def _victim(self) -> Sequence:
        return max(self._preemptable(), key=attrgetter("paused", "arrival"))

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        sequence.memory.release()
        sequence.void()
        sequence.num_computed = sequence.memory.origin
        sequence.long_rope = self._is_long(sequence)
        sequence.digests, sequence.blocks_offered = [], 0
        insort(self.waiting, sequence, key=_by_arrival)
        self.preemptions += 1

    def _reserve(self, ring: Ring) -> None:
        ring.reserve()
        self.reserved_blocks += ring.num_blocks

    def _blocks_to_come(self, sequence: Sequence) -> int:
        table = sequence.memory
        assert isinstance(table, BlockTable)
        return max(0, table.peak(sequence.num_tokens, self.limits.max_tokens) - table.num_held)

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.num_tokens > self.limits.long_rope_after
