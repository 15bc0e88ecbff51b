"""The memory of an ask: its stream's blocks, read in place, and ordinary blocks of its own."""

from array import array
from dataclasses import replace

from ringserve.scheduling.ring import Ring, RingGroup
from ringserve.scheduling.spans import runs
from ringserve.scheduling.state import RecurrentState
from ringserve.scheduling.table import BlockTable, blocks_for
from ringserve.step import Chunk, Segment


class Fork(BlockTable):
    """Sees what the ring would see if it went on from `origin`, and writes nothing to it."""

    def __init__(self, ring: Ring, origin: int) -> None:
        super().__init__(ring.pool, ring.layout, origin)
        self.fixed_context = ring.fixed_context
        self._ring = ring
        self.spans = tuple(ring.spans)

    def peak(self, end: int, step_tokens: int) -> int:
        each = blocks_for(end - self.origin, self.layout.block_size)
        return each * len(self.groups) + self.layout.state_blocks

    def trim(self, computed: int) -> None:
        """Keep everything: a span may reach into the fork's first blocks."""

    def chunks(self, token_ids: "array[int]", start: int) -> list[Chunk]:
        ring, chunks = self._ring, []
        end = start + len(token_ids)
        for first, last, evicts in runs(self.spans, ring.shape.window, ring.origin, start, end):
            segments = [
                self._segments(group, own, first, last, evicts)
                for group, own in zip(ring.groups, self.groups, strict=True)
            ]
            chunks.append(Chunk(token_ids[first - start : last - start], first, segments))
        return chunks

    def _reserve_state(self, state: RecurrentState) -> None:
        stream = self._ring.state
        assert stream is not None
        has_moved_on = stream.settled > self.origin
        state.reserve()
        state.copy_from(stream, stream.forked if has_moved_on else stream.find(self.origin))

    def _segments(
        self, group: RingGroup, own: "array[int]", start: int, end: int, evicts: bool
    ) -> list[Segment]:
        fork, segments = self.origin, []
        for part in self._ring.segments(group, self.spans, start, end, evicts):
            if part.start < fork:
                segments.append(replace(part, end=min(part.end, fork)))
            if part.end > fork:
                segments.append(
                    replace(part, blocks=own, start=max(part.start, fork), offset=-fork)
                )
        return segments
