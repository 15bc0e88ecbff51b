"""Admits sequences, gives them blocks for each step, and preempts when blocks run out."""

from bisect import insort
from collections import abc
from operator import attrgetter

from ringserve.scheduling import reuse
from ringserve.scheduling.budget import Budget
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.slices import Limits, Slice
from ringserve.scheduling.table import BlockTable

__all__ = ["Limits", "Scheduler", "Slice"]

MAX_PARTIAL_PROMPTS = 4  # taking turns; more would delay every first token and free no request

_by_arrival = attrgetter("arrival")


class Scheduler:
    """There is no prefill or decode phase: computed tokens catch up with known tokens."""

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.budget = Budget(limits)
        self.waiting: list[Sequence] = []  # by arrival
        self.running: dict[Sequence, None] = {}  # these hold blocks; a stream at rest is not here
        self.reserved_blocks = 0  # by all rings
        self.stream_blocks = 0  # of those, by streams, which need never end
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

    def schedule(self, carried: abc.Mapping[Sequence, int] | None = None) -> list[Slice]:
        """Choose the next step. The pool's edits must run before it.

        A sequence that is in an uncommitted step sits this one out, unless `carried` names the
        logits request of the step before that draws its token.
        """
        carried = carried or {}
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
            slices = self._allocate(self.budget.share(self.running, carried))
            if slices or self.preemptions == preemptions:
                break
        for piece in slices:
            sequence = piece.sequence
            sequence.in_flight += 1
            self.drafted_tokens += len(piece.draft)
            token_ids = sequence.tokens(piece.start, piece.end) + piece.draft
            if piece.carried:
                token_ids.append(~carried[sequence])
            piece.chunks = sequence.memory.chunks(token_ids, piece.start)
            piece.chunks[0].long_rope = sequence.long_rope
        return slices

    def commit(self, slices: list[Slice], attention: abc.Iterable[abc.Sequence[float]]) -> None:
        """Note that the step has run. Steps are committed in the order of their scheduling."""
        probes = iter(attention)
        for piece in slices:
            sequence, memory = piece.sequence, piece.sequence.memory
            if piece.is_void:
                for chunk in piece.chunks:
                    if chunk.probe:
                        next(probes)
                continue
            sequence.in_flight -= 1
            sequence.computed = piece.end
            sequence.scored_from = max(sequence.scored_from, piece.end)
            if isinstance(memory, Ring):
                memory.commit(piece.chunks, probes)
                sequence.forget(memory.shape.window + memory.shape.slack)
                continue
            if self.pool.prefixes is not None:
                reuse.offer_prefix(sequence, memory, self.pool.prefixes)
            memory.trim(piece.end)
        if self.waiting and any(len(piece.sequence.siblings) > 1 for piece in slices):
            self._admit()  # now, because a choice may end with its first token and free the prompt

    def keep_drafted_token(self, sequence: Sequence) -> None:
        """The sequence's newest token is the one that its draft had, so it is computed already."""
        sequence.computed += 1
        self.drafted_tokens_kept += 1
        if isinstance(sequence.memory, BlockTable):
            sequence.memory.grow(sequence.computed)

    def _admit(self) -> None:
        """Start waiting sequences in order. One that lacks blocks holds back all later ones."""
        if not self.waiting:
            return
        limits = self.limits
        active = [sequence for sequence in self.running if not sequence.paused]
        seats = limits.max_sequences - sum(not sequence.in_stream for sequence in active)
        prompts = [s for s in active if isinstance(s.memory, BlockTable) and s.remaining > 1]
        promised = sum(map(self._blocks_to_come, prompts))
        num_prompts, backlog = len(prompts), sum(sequence.remaining for sequence in prompts)
        rings_wait = False
        for sequence in list(self.waiting):
            memory = sequence.memory
            busy = num_prompts >= MAX_PARTIAL_PROMPTS and backlog >= limits.max_tokens
            if sequence.paused or (not sequence.in_stream and (seats <= 0 or busy)):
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
            seats -= not sequence.in_stream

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
        sequence.computed = table.origin + table.length
        if cache is not None and sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.prefix_queries += sequence.known
            self.prefix_hits += cached
        return True

    def _allocate(self, slices: list[Slice]) -> list[Slice]:
        """Grow the tables, oldest first and at the cost of the youngest, so the oldest ends."""
        waits = set()
        for piece in sorted(slices, key=lambda piece: piece.sequence.arrival):
            table = piece.sequence.memory
            if not isinstance(table, BlockTable):
                continue
            while not piece.is_void and table.missing(piece.end) > self.pool.available:
                if piece.carried:  # the token in flight may be its last
                    waits.add(piece)
                    break
                self._preempt(self._victim())
            if not piece.is_void and piece not in waits:
                table.grow(piece.end)
        slices = [piece for piece in slices if not piece.is_void and piece not in waits]
        for piece in slices:
            if piece.draft and isinstance(table := piece.sequence.memory, BlockTable):
                if table.missing(piece.end + len(piece.draft)) > self.pool.available:
                    del piece.draft[:]
                table.grow(piece.end, spare=len(piece.draft))
        return slices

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
        sequence.computed = sequence.memory.origin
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
        return max(0, table.peak(sequence.known, self.limits.max_tokens) - table.num_held)

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.known > self.limits.long_rope_after
