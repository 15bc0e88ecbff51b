"""Prefix caching for requests with a window: a finished request's ring waits for the next turn.

A ring's keys and values follow from its tokens and its shape alone. So a request that begins with
the same tokens can go on from it, and gets the bits that it would have computed itself.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ringserve.compare import shared_length
from ringserve.scheduling import reuse
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.prefixes import PrefixCache, Scope
from ringserve.scheduling.ring import Ring, RingShape
from ringserve.scheduling.sequence import Sequence, zero
from ringserve.scheduling.table import BlockTable

_GLANCE = 16  # tokens, which are compared before any more are


@dataclass(eq=False, slots=True)
class _Source:
    """A ring, and what is known of the tokens that it has computed."""

    ring: Ring
    scope: Scope
    prompt_length: int
    earliest: int  # the shortest prefix that can be continued; older slots are overwritten
    first: int  # the position of tokens[0]
    forgotten: bytes  # the digest of all tokens before that
    tokens: "array[int]"  # the sequence's own array, until its ring is kept
    computed: int  # the position up to which the ring holds them
    kept_at: float = 0.0

    @classmethod
    def of(cls, sequence: Sequence) -> "_Source":
        ring, computed = sequence.memory, sequence.num_computed
        assert isinstance(ring, Ring) and sequence.scope is not None
        written = min(sequence.num_tokens, computed + ring.shape.slack)  # by a step in flight too
        return cls(
            ring,
            sequence.scope,
            sequence.prompt_length,
            ring.earliest_resume(written),
            sequence.first_held,
            sequence.forgotten.digest(),
            sequence.held_tokens,
            computed,
        )

    def match(self, sequence: Sequence, most: int) -> int:
        """How many of the sequence's tokens it can supply, if those that it forgot are the same."""
        first, earliest, most = self.first, self.earliest, min(most, self.computed)
        glance = max(first, earliest - _GLANCE)
        if sequence.tokens(glance, earliest) != self.tokens[glance - first : earliest - first]:
            return 0
        length = first + shared_length(self.tokens, sequence.tokens(first, most))
        if self.ring.state is not None:
            length = found.end if (found := self.ring.state.find(length)) else 0
        return length if earliest <= length <= most else 0

    @property
    def blocks(self) -> list[int]:
        blocks = [block for group in self.ring.groups for block in group.ring + group.kept]
        return blocks if self.ring.state is None else [*blocks, *self.ring.state.blocks]


class KeptRings:
    """Their blocks count as available, and are zeroed when the pool needs them.

    They expire as prefixes do, but for a connection's, which stay until it is erased.
    """

    def __init__(self, pool: BlockPool, prefixes: PrefixCache) -> None:
        self._pool = pool
        self._prefixes = prefixes
        self._all: dict[_Source, None] = {}  # oldest first, as are the others
        self._expiring: dict[_Source, None] = {}
        self._by_kind: dict[tuple[Scope, RingShape], dict[_Source, None]] = {}
        self._spared: _Source | None = None  # is about to be copied
        pool.evict_ring = self._evict

    def keep(self, sequence: Sequence) -> None:
        """Take the ring of a request that has ended, if a later one could go on from it."""
        source = _Source.of(sequence)
        if sequence.num_computed < max(1, source.earliest):
            return
        source.tokens = sequence.tokens(0, source.computed)
        # The sequence's own ring is left without blocks, so that releasing it frees nothing.
        ended, source.ring = source.ring, Ring(self._pool, source.ring.layout, source.ring.shape)
        source.ring.swap_blocks(ended)
        source.kept_at = self._prefixes.clock()
        self._pool.set_aside(source.blocks)
        self._all[source] = None
        self._by_kind.setdefault((source.scope, ended.shape), {})[source] = None
        if source.scope.connection is None:
            self._expiring[source] = None

    def start(self, sequence: Sequence, running: Iterable[Sequence]) -> int:
        """Give a new sequence's ring its blocks. Returns how many of its tokens they hold.

        The next turn of a conversation takes the ring over. A branch of it gets a copy, as does a
        turn that interrupts a reply which is still running.
        """
        ring = sequence.memory
        assert isinstance(ring, Ring)
        length = self._fill(sequence, ring, running)
        if ring.state is not None and ring.shape.snapshots:  # for a turn that rewrites the reply
            ring.state.due = max(length, sequence.prompt_length - reuse.PROMPT_END)
        return length

    def seconds_to_expiry(self) -> float | None:
        if not self._expiring:
            return None
        age = self._prefixes.clock() - next(iter(self._expiring)).kept_at
        return max(0.0, self._prefixes.ttl - age)

    def expire(self) -> None:
        while self.seconds_to_expiry() == 0:
            self._free(next(iter(self._expiring)))

    def erase(self, matches: Callable[[Scope], bool]) -> None:
        for source in [source for source in self._all if matches(source.scope)]:
            self._free(source)

    def _fill(self, sequence: Sequence, ring: Ring, running: Iterable[Sequence]) -> int:
        source, length = self._best_source(sequence, running)
        if source in self._all:
            assert source is not None
            is_next_turn = length >= source.prompt_length - reuse.PROMPT_END
            if is_next_turn or self._pool.available < 2 * ring.num_blocks:
                self._forget(source)
                self._pool.take_back(source.blocks)
                ring.swap_blocks(source.ring)
                ring.resumable_from = source.earliest
                return ring.rewind(length)
        self._spared = source
        ring.reserve()
        self._spared = None
        if length < ring.shape.window and (cached := self._copy_prefix(sequence, ring, length)):
            return cached
        if source is not None:
            ring.copy_ring(source.ring, source.earliest, length)
        return length

    def _best_source(
        self, sequence: Sequence, running: Iterable[Sequence]
    ) -> tuple[_Source | None, int]:
        ring, scope = sequence.memory, sequence.scope
        assert isinstance(ring, Ring) and scope is not None
        sources = [*self._by_kind.get((scope, ring.shape), ())]
        sources += [
            _Source.of(other)
            for other in running
            if isinstance(other.memory, Ring)
            and (other.scope, other.memory.shape) == (scope, ring.shape)
        ]
        # The last token, and any that must be scored, have to be run for their logits.
        most = min(sequence.num_tokens - 1, sequence.scored_from)
        matches = [(source, source.match(sequence, most)) for source in sources]
        for source, length in sorted(matches, key=lambda match: -match[1]):
            if (
                length
                and source.forgotten == hashlib.sha256(sequence.tokens(0, source.first)).digest()
            ):
                return source, length
        return None, 0

    def _copy_prefix(self, sequence: Sequence, ring: Ring, to_beat: int) -> int:
        """Until a window is full, a ring holds what ordinary blocks hold.

        So the turn at which a chat outgrows its context starts from the turn before.
        """
        table = BlockTable(self._pool, ring.layout)
        reuse.reuse_prefix(sequence, table, self._prefixes, ring.shape.window)
        length = table.length if table.length > to_beat else 0
        if length:
            ring.copy_table(table)
        table.release()
        return length

    def _evict(self) -> bool:
        """Free the oldest ring, unless a cached prefix has been idle for longer."""
        oldest = next((source for source in self._all if source is not self._spared), None)
        if oldest is None or self._prefixes.idle_since() < oldest.kept_at:
            return False
        self._free(oldest)
        return True

    def _free(self, source: _Source) -> None:
        self._forget(source)
        self._pool.free(source.blocks)

    def _forget(self, source: _Source) -> None:
        kind = source.scope, source.ring.shape
        del self._all[source], self._by_kind[kind][source]
        self._expiring.pop(source, None)
        if not self._by_kind[kind]:
            del self._by_kind[kind]
        zero(source.tokens)
