"""A sequence's recurrent state, and the snapshots from which it can go back.

A state cannot forget a token. So its matrices only take in tokens that are sure to stay, and the
newest few wait in its log: dropping a draft, a step that ran ahead or the last token costs nothing.
Going back further restores a snapshot, and the tokens after that are computed again.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from ringserve.scheduling.pool import BlockPool
from ringserve.step import UNBOUNDED, StateRun

# Two that take turns while a reply is generated, and the anchor.
STREAM_SNAPSHOTS = 3


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A sequence can go on from it at any position from `settled` to `end`."""

    copy: int
    settled: int
    end: int


class RecurrentState:
    """Its blocks hold several copies. Steps use copy 0, and the others are for snapshots."""

    def __init__(self, pool: BlockPool, size: int, origin: int, snapshots: int = 0) -> None:
        self._pool = pool
        self.size = size  # blocks in one copy
        self.num_copies = 1 + snapshots
        self.blocks = array("i")  # empty until reserved
        self.adopted: Sequence[int] = ()  # from the prefix cache, until they are copied
        self.settled = origin  # the matrices hold the positions below this, once all steps have run
        self.due = UNBOUNDED  # a step must start here, so that a snapshot can be taken before it
        self.interval = UNBOUNDED  # from one such snapshot to the next
        self.recent: list[Snapshot] = []  # oldest first
        self.anchor: Snapshot | None = None  # where the latest turns of a chat began
        self.forked: Snapshot | None = None  # for an ask that appends have passed
        self._origin = origin

    def adopt(self, blocks: Sequence[int], position: int) -> None:
        """Begin with a state that another sequence has saved."""
        for block in blocks:
            self._pool.share(block)
        self.adopted, self.settled = blocks, position

    def reserve(self) -> None:
        self.blocks = array("i", self._pool.allocate(self.size * self.num_copies))
        if self.adopted:
            self.load(self.adopted, self.settled)
        self._pool.release(self.adopted)
        self.adopted = ()

    def release(self) -> None:
        self._pool.release([*self.blocks, *self.adopted])
        self.blocks, self.adopted, self.settled = array("i"), (), self._origin

    def blocks_of(self, copy: int) -> "array[int]":
        return self.blocks[copy * self.size : (copy + 1) * self.size]

    def blocks_in_use(self) -> list[int]:
        return [block for copy in sorted(self._copies_in_use()) for block in self.blocks_of(copy)]

    def load(self, blocks: Sequence[int], settled: int) -> None:
        self._pool.copy_blocks(blocks, self.blocks_of(0))
        self.settled = settled

    def advance(self, start: int, count: int, certain: int) -> StateRun:
        """Describe a step over `count` positions. Those from `certain` on may be taken back."""
        if start == self.due:
            self._roll(start)
        before, self.settled = self.settled, max(self.settled, min(start + count, certain))
        return StateRun(self.blocks_of(0), count, start - before, self.settled - before)

    def limit(self, start: int) -> int:
        """The position before which a step that begins at `start` must end."""
        return self.due if start < self.due else start + self.interval

    def begin_reply(self, computed: int, interval: int) -> None:
        """Stay able to go back by `interval` tokens, wherever the reply ends."""
        self.recent, self.forked, self.interval = [], None, interval
        self._roll(computed)

    def begin_append(self, fork: int | None) -> None:
        """`fork` is where an ask that is still running began."""
        self.recent, self.due, self.interval = [], UNBOUNDED, UNBOUNDED
        if fork is not None and self.settled <= fork:
            self.forked = self._snapshot(fork)

    def set_anchor(self, computed: int) -> None:
        is_taken = self.recent and self.recent[-1].end == computed
        self.anchor = None
        self.anchor = self.recent[-1] if is_taken else self._snapshot(computed)

    def find(self, position: int) -> Snapshot | None:
        """The copy that leaves the fewest tokens to compute again, from its `end` on."""
        for each in (Snapshot(0, self.settled, position), *reversed(self.recent), self.anchor):
            if each is not None and each.settled <= position:
                return Snapshot(each.copy, each.settled, min(each.end, position))
        return None

    def go_back(self, position: int) -> int:
        """Return the position from which the sequence must be computed."""
        found = self.find(position)
        assert found is not None
        if found.copy:
            self.copy_from(self, found)
        self.recent = [each for each in self.recent if each.end <= position]
        self.due = self.recent[-1].end + self.interval if self.recent else UNBOUNDED
        return found.end

    def copy_from(self, other: "RecurrentState", snapshot: Snapshot | None) -> None:
        assert snapshot is not None
        self.load(other.blocks_of(snapshot.copy), snapshot.settled)

    def _roll(self, position: int) -> None:
        self.recent = self.recent[-1:] if self.interval < UNBOUNDED else []
        self.recent.append(self._snapshot(position))
        self.due = min(position + self.interval, UNBOUNDED)

    def _snapshot(self, position: int) -> Snapshot:
        copy = min(set(range(self.num_copies)) - self._copies_in_use())
        self._pool.copy_blocks(self.blocks_of(0), self.blocks_of(copy))
        return Snapshot(copy, self.settled, position)

    def _copies_in_use(self) -> set[int]:
        return {0, *(each.copy for each in (*self.recent, self.anchor, self.forked) if each)}
