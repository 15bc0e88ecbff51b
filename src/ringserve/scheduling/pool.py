"""The blocks of the KV cache: who holds them, and the edits that they are owed."""

from collections.abc import Callable, Iterable

from ringserve.scheduling.prefixes import PrefixCache
from ringserve.step import CacheEdit, CopyBlocks, CopySlots, ZeroBlocks


class BlockPool:
    """Counts references to blocks, and zeroes a block when the last one goes.

    Edits run before the next step's tokens, so a freed block can be handed out again at once.
    """

    def __init__(self, num_blocks: int, prefixes: PrefixCache | None = None) -> None:
        self.num_blocks = num_blocks
        self.prefixes = prefixes
        self.references: dict[int, int] = {}
        self.blocks_zeroed = 0
        self.empty_slots = 0  # in the blocks of all block tables, which keep this count
        self.evict_ring: Callable[[], bool] = lambda: False  # frees a kept ring, if one is to go
        # Freed blocks go out before fresh ones, whose pages the system has not had to supply yet.
        self._freed: list[int] = []
        self._next_fresh = 0
        self._edits: list[CacheEdit] = []

    @property
    def available(self) -> int:
        """Blocks that no sequence holds, cached prefixes and kept rings among them."""
        return self.num_blocks - len(self.references)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available
        blocks = [self._take() for _ in range(count)]
        self.references.update(dict.fromkeys(blocks, 1))
        return blocks

    def share(self, block: int) -> None:
        """Add a reference to a full block, which nobody writes again."""
        if block not in self.references and self.prefixes is not None:
            self.prefixes.claim(block)
        self.references[block] = self.references.get(block, 0) + 1

    def release(self, blocks: Iterable[int]) -> None:
        unused = []
        for block in blocks:
            self.references[block] -= 1
            if not self.references[block]:
                del self.references[block]
                if self.prefixes is None or not self.prefixes.keep(block):
                    unused.append(block)
        self.free(unused)

    def set_aside(self, blocks: list[int]) -> None:
        """Leave a ring's blocks as they are but count them as available, until freed or taken."""
        for block in blocks:
            del self.references[block]

    def take_back(self, blocks: list[int]) -> None:
        self.references.update(dict.fromkeys(blocks, 1))

    def free(self, blocks: list[int]) -> None:
        """Zero blocks that neither a sequence nor the prefix cache holds any more."""
        if not blocks:
            return
        if self._edits and isinstance(self._edits[-1], ZeroBlocks):
            self._edits[-1].blocks += blocks
        else:
            self._edits.append(ZeroBlocks(list(blocks)))
        self._freed += blocks
        self.blocks_zeroed += len(blocks)

    def copy(self, sources: list[int], targets: list[int], group: int = 0) -> None:
        if sources:
            self._edits.append(CopySlots(sources, targets, group))

    def copy_blocks(self, sources: Iterable[int], targets: Iterable[int]) -> None:
        self._edits.append(CopyBlocks(list(sources), list(targets)))

    def take_edits(self) -> list[CacheEdit]:
        edits, self._edits = self._edits, []
        return edits

    def _take(self) -> int:
        if not self._freed and self._next_fresh < self.num_blocks:
            self._next_fresh += 1
            return self._next_fresh - 1
        if not self._freed and not self.evict_ring():
            assert self.prefixes is not None
            self.free([self.prefixes.evict()])
        return self._freed.pop()
