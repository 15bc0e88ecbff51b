"""Admits sequences, gives them blocks for each step, and preempts when blocks run out."""

from collections import abc, deque

from ringserve.scheduling import reuse
from ringserve.scheduling.admission import Holdings, WaitingQueue
from ringserve.scheduling.budget import TokenBudget
from ringserve.scheduling.kept_rings import KeptRings
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.prefixes import Scope
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduled import Limits, ScheduledSequence
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable
from ringserve.step import UNBOUNDED

__all__ = ["Limits", "Scheduler", "Slice"]
Slice = ScheduledSequence  # its released name


class Scheduler:
    """Continuous batching with chunked prefill: computed tokens catch up with known tokens."""

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.kept_rings = None if pool.prefixes is None else KeptRings(pool, pool.prefixes)
        self.budget = TokenBudget(limits)
        self.waiting = WaitingQueue()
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
        self.waiting.add(sequence)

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
            self._preempt_one()
        sequence.in_stream = True
        sequence.long_rope = self._is_long(sequence)
        self.stream_blocks += ring.num_blocks
        self._reserve(ring)
        return True

    def wake(self, sequence: Sequence) -> None:
        """Note that an open stream has tokens to compute."""
        self.running[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        memory = sequence.memory
        if sequence in self.running:
            del self.running[sequence]
        else:
            self.waiting.discard(sequence)
        if sequence in sequence.siblings:
            sequence.siblings.remove(sequence)
        if isinstance(memory, Ring) and memory.groups:
            self.reserved_blocks -= memory.num_blocks
            self.stream_blocks -= memory.num_blocks if sequence.in_stream else 0
            if self.kept_rings is not None and sequence.scope is not None:
                self.kept_rings.keep(sequence)
        memory.release()
        sequence.void()
        sequence.wipe()
        sequence.task = None
        self.num_removed += 1

    def erase_prefixes(
        self, owner: str | None, user: str | None = None, connection: str | None = None
    ) -> None:
        """Zero an owner's cached prefixes, or with None everyone's. Blocks in use go when freed."""

        def matches(scope: Scope) -> bool:
            return owner is None or scope.belongs_to(owner, user, connection)

        if self.pool.prefixes is not None and self.kept_rings is not None:
            for sequence in (*self.running, *self.waiting):
                if sequence.scope and matches(sequence.scope):
                    sequence.scope = None
            self.pool.free(self.pool.prefixes.erase(owner, user, connection))
            self.kept_rings.erase(matches)

    def seconds_to_expiry(self) -> float | None:
        """Until `schedule` has a cached prefix or a kept ring to zero."""
        caches = (cache for cache in (self.pool.prefixes, self.kept_rings) if cache is not None)
        waits = (cache.seconds_to_expiry() for cache in caches)
        return min((wait for wait in waits if wait is not None), default=None)

    def schedule(
        self, placeholders: abc.Mapping[Sequence, int] | None = None
    ) -> list[ScheduledSequence]:
        """Choose the next step. The pool's edits must run before it.

        A sequence that is in an uncommitted step sits this one out, unless `placeholders` names the
        logits request of the previous step that samples its token.
        """
        placeholders = placeholders or {}
        if self.pool.prefixes is not None and self.kept_rings is not None:
            self.pool.free(self.pool.prefixes.expire())
            self.kept_rings.expire()
        for sequence in [each for each in self.running if not each.samples and each.in_stream]:
            if not sequence.remaining:
                del self.running[sequence]
        if self.limits.long_rope_after < UNBOUNDED:
            for sequence in [s for s in self.running if self._is_long(s) != s.long_rope]:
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
            token_ids = sequence.tokens(scheduled.start, scheduled.end)
            if scheduled.has_placeholder:
                token_ids.append(~placeholders[sequence])
            elif scheduled.draft:
                token_ids += scheduled.draft
                self.drafted_tokens += len(scheduled.draft)
            scheduled.chunks = sequence.memory.chunks(token_ids, scheduled.start)
            if (state := sequence.memory.state) is not None:
                reuse.offer_state(sequence, scheduled.start)
                run = state.advance(scheduled.start, len(token_ids), sequence.num_certain)
                scheduled.chunks[0].state = run
            if sequence.long_rope:
                for chunk in scheduled.chunks:
                    chunk.long_rope = True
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
            if sequence.scored_from < scheduled.end:
                sequence.scored_from = scheduled.end
            if isinstance(memory, Ring):
                memory.commit(scheduled.chunks, probes)
                sequence.forget(memory.shape.window + memory.shape.slack)
                continue
            if sequence.scope is not None and self.pool.prefixes is not None:
                reuse.offer_prefix(sequence, memory, self.pool.prefixes)
            if memory.slides:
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
        """Start waiting sequences, each time for the key that holds the fewest blocks.

        One that lacks blocks holds back every other request, so that small ones cannot starve it.
        """
        if not self.waiting.by_owner:
            return
        holdings = Holdings(self.running, self.limits)
        queues = {owner: deque(queue) for owner, queue in self.waiting.by_owner.items()}
        rings_wait = requests_wait = False
        while queues:
            owner = min(queues, key=lambda key: (holdings.of[key].blocks, queues[key][0].arrival))
            sequence = queues[owner].popleft()
            if not queues[owner]:
                del queues[owner]
            if not sequence.in_stream and (requests_wait or not holdings.may_start_request(owner)):
                queues.pop(owner, None)
                continue
            if sequence.paused or reuse.waits_for_sibling(sequence, self.running):
                continue
            if isinstance(memory := sequence.memory, Ring):
                rings_wait |= (
                    self.reserved_blocks + memory.num_blocks > self.limits.reservable_blocks
                )
                if rings_wait:
                    continue
            preemptions = self.preemptions
            if self._start(sequence, holdings):
                self.waiting.discard(sequence)
                self.running[sequence], sequence.last_served = None, self.budget.tick()
                holdings.count(sequence)
                requests_wait |= self.preemptions > preemptions  # behind those just preempted
            else:
                requests_wait = True
                queues.pop(owner, None)

    def _start(self, sequence: Sequence, holdings: Holdings) -> bool:
        """Take what can be reused, if the rest of the sequence's tokens will fit."""
        if isinstance(table := sequence.memory, Ring):
            if has_room := self._make_room(sequence, holdings):
                self._start_ring(sequence, table)
            return has_room
        cache = self.pool.prefixes if sequence.scope is not None else None
        if cache is not None:
            reuse.reuse_prefix(sequence, table, cache)
        cached = table.length
        if not table.length:
            reuse.reuse_sibling(sequence, table)
        if not self._make_room(sequence, holdings):
            table.release()
            return False
        sequence.num_computed = table.origin + table.length
        if cache is not None and sequence.cached_tokens is None:
            self._count_hit(sequence, cached)
        return True

    def _start_ring(self, sequence: Sequence, ring: Ring) -> None:
        if self.kept_rings is None or sequence.scope is None:
            self._reserve(ring)
            return
        sequence.num_computed = self.kept_rings.start(sequence, self.running)
        self.reserved_blocks += ring.num_blocks
        self._count_hit(sequence, sequence.num_computed)

    def _count_hit(self, sequence: Sequence, cached: int) -> None:
        sequence.cached_tokens = cached
        self.prefix_queries += sequence.num_tokens
        self.prefix_hits += cached

    def _allocate(self, batch: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """Grow the block tables, oldest first, and drop what is preempted to make room."""
        pool, short, preemptions = self.pool, [], self.preemptions
        for scheduled in batch:
            table = scheduled.sequence.memory
            if isinstance(table, BlockTable) and not table.grow_in_place(scheduled.end):
                short.append((scheduled, table))
        for scheduled, table in sorted(short, key=lambda pair: pair[0].sequence.arrival):
            while not scheduled.is_void and table.missing(scheduled.end) > pool.available:
                if scheduled.has_placeholder:  # the token in flight may be its last
                    batch.remove(scheduled)
                    break
                self._preempt_one()
            else:
                if not scheduled.is_void:
                    table.grow(scheduled.end)
        if self.preemptions > preemptions:
            batch = [scheduled for scheduled in batch if not scheduled.is_void]
        for scheduled in batch:
            if scheduled.draft and isinstance(table := scheduled.sequence.memory, BlockTable):
                if table.missing(scheduled.end + len(scheduled.draft)) > pool.available:
                    del scheduled.draft[:]
                table.grow(scheduled.end, spare=len(scheduled.draft))
        return batch

    def _make_room(self, sequence: Sequence, holdings: Holdings) -> bool:
        """Whether the sequence's blocks are free, after preempting those that it may displace."""
        blocks = holdings.blocks_to_come(sequence)
        while self.pool.available < holdings.promised + blocks:
            victim = holdings.victim(
                each
                for each in self._preemptable()
                if holdings.may_displace(sequence, blocks, each)
            )
            if victim is None:
                return False
            holdings.count(victim, -1)
            self._preempt(victim)
        return True

    def _preemptable(self) -> list[Sequence]:
        """A wrapped ring cannot be recomputed from its tokens, so rings are never preempted."""
        return [sequence for sequence in self.running if isinstance(sequence.memory, BlockTable)]

    def _preempt_one(self) -> None:
        victim = Holdings(self.running, self.limits).victim(self._preemptable())
        assert victim is not None
        self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        sequence.memory.release()
        sequence.void()
        sequence.num_computed = sequence.memory.origin
        sequence.long_rope = self._is_long(sequence)
        sequence.digests, sequence.blocks_offered = [], 0
        self.waiting.add(sequence)
        self.preemptions += 1

    def _reserve(self, ring: Ring) -> None:
        ring.reserve()
        self.reserved_blocks += ring.num_blocks

    def _is_long(self, sequence: Sequence) -> bool:
        """A ring's keys cannot be rotated again, so its size decides for its whole life."""
        length = sequence.memory.fixed_context or sequence.num_tokens
        return length > self.limits.long_rope_after
