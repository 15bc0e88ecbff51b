"""The blocks of an ordinary sequence, which grow with it and can be given back."""

from array import array
from collections.abc import Callable

from ringserve.config import CacheLayout
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.state import RecurrentState
from ringserve.step import UNBOUNDED, Chunk, Segment

PLACEHOLDER = 0  # stands for a block that slid out of its layers' window; never read


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def peak_blocks(layout: CacheLayout, tokens: int, step_tokens: int) -> int:
    """The most blocks that a table holds on its way to `tokens` tokens."""
    size = layout.block_size
    return layout.state_blocks + sum(
        min(blocks_for(tokens, size), blocks_for((window or UNBOUNDED) + step_tokens, size) + 2)
        for window in layout.group_windows
    )


class BlockTable:
    """One list of blocks per layer group, for the positions from `origin` on."""

    def __init__(self, pool: BlockPool, layout: CacheLayout, origin: int = 0) -> None:
        self.pool = pool
        self.layout = layout
        self.origin = origin
        self.slides = any(layout.group_windows)  # some layers have a sliding window
        self.fixed_context: int | None = None  # see Ring; an ordinary sequence's context grows
        self.length = 0  # tokens that the blocks hold, once the step under way has run
        self.groups = [array("i") for _ in layout.group_windows]
        self.first_held = [0] * len(self.groups)  # entries before these are placeholders
        self.state = RecurrentState(pool, layout.state_blocks, origin) if layout.state else None
        self.save_at: list[int] = []  # where that state goes to the prefix cache, in order

    @property
    def num_held(self) -> int:
        return sum(map(len, self.groups)) - sum(self.first_held) + self._held_for_state

    @property
    def empty_slots(self) -> int:
        return (len(self.groups[0]) * self.layout.block_size - self.length) * len(self.groups)

    def peak(self, end: int, step_tokens: int) -> int:
        return peak_blocks(self.layout, end - self.origin, step_tokens)

    def missing(self, end: int) -> int:
        """The blocks to allocate before positions below `end` can be written."""
        lacks_state = self.layout.state_blocks - self._held_for_state
        return self._missing_in_each_group(end) * len(self.groups) + lacks_state

    def grow_in_place(self, end: int) -> bool:
        """As `grow`, if that takes no new block."""
        length, groups = end - self.origin, self.groups
        if length > len(groups[0]) * self.layout.block_size:
            return False
        self.pool.empty_slots -= (length - self.length) * len(groups)
        self.length = length
        return True

    def grow(self, end: int, spare: int = 0) -> None:
        """Make room for positions below `end`, and for a draft of `spare` tokens after them."""
        if self.state is not None and not self.state.blocks:
            self._reserve_state(self.state)
        if each := self._missing_in_each_group(end + spare):
            for blocks in self.groups:
                blocks.extend(self.pool.allocate(each))
            self.pool.empty_slots += each * len(self.groups) * self.layout.block_size
        self.grow_in_place(end)

    def first_needed(self, group: int, position: int) -> int:
        """The first block of a group that a query at `position` reads."""
        window = self.layout.group_windows[group] or UNBOUNDED
        return max(0, position - self.origin - window + 1) // self.layout.block_size

    def adopt(self, num_blocks: int, find: Callable[[int, int], int | None]) -> bool:
        """Begin with others' full blocks, if `find(group, index)` has all that are needed."""
        length = num_blocks * self.layout.block_size
        firsts = [self.first_needed(group, length) for group in range(len(self.groups))]
        found: list[list[int]] = []
        for group, first in enumerate(firsts):
            found.append([])
            for index in reversed(range(first, num_blocks)):
                if (block := find(group, index)) is None:
                    return False
                found[-1].append(block)
        for blocks, first, shared in zip(self.groups, firsts, found, strict=True):
            blocks.extend([PLACEHOLDER] * first + shared[::-1])
            for block in shared:
                self.pool.share(block)
        self.first_held, self.length = firsts, length
        return True

    def block(self, group: int, index: int) -> int | None:
        return self.groups[group][index] if index >= self.first_held[group] else None

    def chunks(self, token_ids: "array[int]", start: int) -> list[Chunk]:
        end, size = start + len(token_ids), self.layout.block_size
        segments = []
        for group, blocks in enumerate(self.groups):
            first = self.first_needed(group, start) * size if self.slides else 0
            segments.append([Segment(blocks, first, end, start)])
        return [Chunk(token_ids, start, segments)]

    def trim(self, computed: int) -> None:
        """Give back what slid out of each group's window.

        One more block stays, for a sibling that starts from the prompt's last block boundary.
        """
        for group, blocks in enumerate(self.groups):
            first = self.first_needed(group, computed) - 1
            for index in range(self.first_held[group], first):
                self.pool.release([blocks[index]])
                blocks[index] = PLACEHOLDER
                self.first_held[group] = index + 1

    def release(self) -> None:
        self.pool.empty_slots -= self.empty_slots
        # Last blocks first, so that the prefix cache evicts a prefix from its end.
        for blocks, first in zip(self.groups, self.first_held, strict=True):
            self.pool.release(reversed(blocks[first:]))
            del blocks[:]
        self.first_held = [0] * len(self.groups)
        self.length = 0
        self.save_at = []
        if self.state is not None:
            self.state.release()

    @property
    def _held_for_state(self) -> int:
        return 0 if self.state is None else len(self.state.blocks)

    def _missing_in_each_group(self, end: int) -> int:
        return max(0, blocks_for(end - self.origin, self.layout.block_size) - len(self.groups[0]))

    def _reserve_state(self, state: RecurrentState) -> None:
        state.reserve()
