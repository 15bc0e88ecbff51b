"""The draft model's KV cache: a few short rings, each of which follows a request or a stream.

A ring holds nothing that cannot be computed again from the target's tokens. So whatever happens to
the target, be it a rewind, a preemption or a move from another replica, the ring keeps the tokens
that still agree, or starts afresh from the latest ones.
"""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field, replace

from ringserve.config import CacheLayout
from ringserve.core.draft_model.policy import Acceptance
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring, RingShape
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.scheduling.sequence import Sequence

MAX_SEQUENCES = 8
MAX_STEP_TOKENS = 128  # a ring that is far behind catches up by this many for each target step
BLOCK_SIZE = 16
SINKS = 4


@dataclass(eq=False)
class DraftCache:
    sequence: Sequence  # the target's tokens at the target's positions, and then guesses
    ring: Ring
    ask: Sequence | None = None  # the stream's ask whose tokens it holds
    longest: int = 0  # no position from here on was ever written
    acceptance: Acceptance = field(default_factory=Acceptance)


class DraftCaches:
    """To the draft's own scheduler, each ring is an open stream."""

    def __init__(self, layout: CacheLayout, window: int) -> None:
        self._layout = layout
        self._shape = RingShape(window=window, sinks=SINKS)
        self.num_blocks = MAX_SEQUENCES * self._shape.num_blocks(layout)
        limits = Limits(
            max_num_seqs=MAX_SEQUENCES,
            max_tokens=MAX_STEP_TOKENS,
            max_logits_requests=MAX_SEQUENCES,
            reservable_blocks=self.num_blocks,
            prefill_quantum=MAX_STEP_TOKENS,
        )
        self.scheduler = Scheduler(BlockPool(self.num_blocks), limits)
        # By the target's request or stream. The one that was used longest ago comes first.
        self._caches: dict[Sequence, DraftCache] = {}

    def get(self, target: Sequence) -> DraftCache | None:
        return self._caches.get(target.parent or target)

    def missing(self, target: Sequence) -> int:
        """About how many tokens the draft model must read before it can guess."""
        cache = self.get(target)
        computed = cache.sequence.num_computed if cache else 0
        return min(target.num_tokens - computed, self._shape.window)

    def follow(self, targets: list[Sequence]) -> list[DraftCache]:
        """Give each target a ring whose tokens are the target's own."""
        for target in targets:  # first, so that none of their rings makes room for another's
            if (owner := target.parent or target) in self._caches:
                self._caches[owner] = self._caches.pop(owner)
        return [self._follow(target) for target in targets]

    def release_ended(self) -> None:
        """Free what ended requests, streams and asks have left. The pool's edits zero it."""
        for owner, cache in list(self._caches.items()):
            if owner.task is None:
                self._release(owner)
            elif cache.ask is not None and cache.ask.task is None:
                self._erase_ask(owner, cache, cache.ask.memory.origin)

    def _follow(self, target: Sequence) -> DraftCache:
        owner = target.parent or target
        cache = self._caches.get(owner)
        if cache is None or (common := self._reusable(cache, target)) is None:
            cache = self._open(target)
            common = cache.sequence.num_tokens
        sequence = cache.sequence
        if common < sequence.num_tokens or common == target.num_tokens:
            cache.longest = max(cache.longest, sequence.num_tokens)
            sequence.truncate(common)
        sequence.extend(_tokens(target, common, target.num_tokens))
        sequence.samples, sequence.paused, sequence.guessed_from = True, False, target.num_tokens
        cache.ask = target if target.parent else None
        self.scheduler.wake(sequence)
        return cache

    def _reusable(self, cache: DraftCache, target: Sequence) -> int | None:
        """Where the ring's tokens and the target's part, or None if a new ring would be better."""
        sequence, shape = cache.sequence, cache.ring.shape
        start = max(_earliest(cache), _first_held(target))
        end = min(sequence.num_tokens, target.num_tokens)
        if start >= end:
            return None
        ours, theirs = sequence.tokens(start, end), _tokens(target, start, end)
        # The first index at which the prefixes differ, by comparing whole slices.
        count = bisect_left(
            range(end - start), True, key=lambda i: ours[: i + 1] != theirs[: i + 1]
        )
        if (state := cache.ring.state) is not None and state.find(start + count - 1) is None:
            return None
        behind = target.num_tokens - min(start + count, sequence.num_computed)
        return start + count if count and behind < shape.window + MAX_STEP_TOKENS else None

    def _open(self, target: Sequence) -> DraftCache:
        owner = target.parent or target
        if owner in self._caches:
            self._release(owner)
        elif len(self._caches) == MAX_SEQUENCES:
            self._release(next(iter(self._caches)))
        # The draft should not see much further back than the model that it imitates.
        window = min(self._shape.window, target.memory.fixed_context or self._shape.window)
        origin = max(_first_held(target), target.num_tokens - window)
        ring = Ring(self.scheduler.pool, self._layout, replace(self._shape, window=window), origin)
        self._caches[owner] = cache = DraftCache(Sequence(ring), ring)
        has_room = self.scheduler.open(cache.sequence)
        assert has_room
        return cache

    def _erase_ask(self, owner: Sequence, cache: DraftCache, fork: int) -> None:
        """Keep the stream's part of the ring, so that the next ask need not read it again."""
        sequence, start = cache.sequence, fork - fork % BLOCK_SIZE
        cache.longest, cache.ask = max(cache.longest, sequence.num_tokens), None
        # A recurrent state holds the ask too, and cannot be rid of it.
        if start <= _earliest(cache) + SINKS or cache.ring.state is not None:
            self._release(owner)
            return
        sequence.truncate(min(start, sequence.num_tokens))
        sequence.paused = True
        pool = self.scheduler.pool
        for group in cache.ring.groups:
            for position in range(start, cache.longest, BLOCK_SIZE):
                index = position // BLOCK_SIZE % len(group.ring)
                pool.release([group.ring[index]])
                (group.ring[index],) = pool.allocate(1)

    def _release(self, owner: Sequence) -> None:
        self.scheduler.remove(self._caches.pop(owner).sequence)


def _earliest(cache: DraftCache) -> int:
    """The position back to which the ring can be rewound with its whole window."""
    longest = max(cache.longest, cache.sequence.num_tokens)
    return max(cache.sequence.first_held, longest - cache.ring.shape.slack)


def _first_held(target: Sequence) -> int:
    return min(target.first_held, (target.parent or target).first_held)


def _tokens(target: Sequence, start: int, end: int) -> "array[int]":
    """An ask holds only its own tokens, and its stream has those before them."""
    fork = target.memory.origin
    if target.parent is None or start >= fork:
        return target.tokens(start, end)
    return target.parent.tokens(start, min(end, fork)) + target.tokens(fork, max(end, fork))
