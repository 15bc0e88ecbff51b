"""A KV cache of labels in place of numbers, which shows exactly what each query reads."""

from ringserve.step import ZeroBlocks
from tests.support.layouts import uniform_layout


def layout(group_windows=(None,), block_size=8):
    return uniform_layout(group_windows, 1, 1, 8, block_size, "float32")


class Ledger:
    def __init__(self, layout):
        self.layout = layout
        self.slots = {}

    def edit(self, edits):
        size = self.layout.block_size
        for edit in edits:
            if isinstance(edit, ZeroBlocks):
                for block in edit.blocks:
                    for slot in range(block * size, (block + 1) * size):
                        self.slots.pop(slot, None)
            else:
                for source, target in zip(edit.sources, edit.targets, strict=True):
                    self.slots[target] = self.slots.get(source)

    def slot(self, segment, position):
        index, size = position + segment.offset, self.layout.block_size
        return segment.blocks[index // size % len(segment.blocks)] * size + index % size

    def store(self, chunk, label):
        """Write `label(position)` for each token, and return the blocks written."""
        written = set()
        for group, segments in enumerate(chunk.segments):
            for position in range(chunk.position, chunk.position + len(chunk.token_ids)):
                slot = self.slot(segments[-1], position)
                self.slots[slot] = (group, label(position))
                written.add(slot // self.layout.block_size)
        return written

    def read(self, chunk, group, row):
        """What a query sees, oldest first: (position, distance as RoPE has it, label)."""
        t, own = chunk.position + row, self.layout.group_windows[group]
        seen = []
        for segment in chunk.segments[group]:
            q = segment.query_position + row * segment.query_moves
            for p in range(segment.start, segment.end):
                if segment.near <= t - p < segment.far and (own is None or q - p < own):
                    seen.append((p, q - p, self.slots.get(self.slot(segment, p))))
        return seen

    def expected(self, group, positions, label):
        """The same for a cache that holds `positions`, packed, the last being the query's own."""
        own = self.layout.group_windows[group] or len(positions)
        last = len(positions) - 1
        return [(p, last - i, (group, label(p))) for i, p in enumerate(positions)][-own:]
