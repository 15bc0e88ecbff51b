"""The fixed memory of a windowed sequence: a ring of recent tokens, and a kept area for spans."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ringserve.config import CacheLayout
from ringserve.scheduling.archive import UNIT, Archive, archive_slots
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.spans import Span, kept_before, runs, span_segments, spans_in_window
from ringserve.scheduling.state import STREAM_SNAPSHOTS, RecurrentState
from ringserve.scheduling.table import BlockTable, blocks_for
from ringserve.step import Chunk, Segment

DEFAULT_SLACK = 256
# A ring with pins has room for this many leading tokens, so that a chat template's own opening
# costs no more than sinks, and as many streams fit as start-up and the planner say.
SHORT_OPENING = 32
MAX_DRAFT = 16  # slots beside the slack, so that a wrong guess costs a rewind none of its reach


@dataclass(frozen=True, kw_only=True)
class RingShape:
    window: int
    sinks: int  # leading tokens that stay: the attention sinks, or a longer system prompt
    pin_budget: int = 0
    archive: int = 0
    slack: int = DEFAULT_SLACK  # bounds a chunk, a rewind, and appends beside an ask
    snapshots: int = 0  # of a recurrent state

    @property
    def kept_tokens(self) -> int:
        return self.sinks + self.pin_budget + self.archive

    def for_stream(self, layout: CacheLayout) -> "RingShape":
        """With what a recurrent state needs to go back by this shape's slack.

        It goes on from a snapshot that may be as far back again, whose window must still be there.
        """
        if layout.state is None:
            return self
        return replace(self, slack=2 * self.slack, snapshots=STREAM_SNAPSHOTS)

    def group_blocks(self, layout: CacheLayout) -> Iterator[tuple[int, int, int]]:
        """For each layer group: its window, its ring's blocks and its kept area's blocks."""
        leading = max(self.sinks, SHORT_OPENING) if self.pin_budget else self.sinks
        kept = leading + self.pin_budget + archive_slots(self.archive, self.slack)
        size, spare = layout.block_size, self.slack + MAX_DRAFT
        for own in layout.group_windows:
            if own is not None and own <= self.window:  # these layers never see past the ring
                yield own, blocks_for(own + spare, size), 0
            else:
                yield self.window, blocks_for(self.window + spare, size), blocks_for(kept, size)

    def reach(self, layout: CacheLayout) -> int:
        """How many tokens a stream may take back to drop a reply's reasoning.

        Beyond the slack, the window lacks its oldest tokens for a while. An archive cannot go
        back that far, and a layer with a short window of its own would lack the newest too.
        """
        is_short = any(own is not None and own < self.window for own in layout.group_windows)
        return self.slack if self.archive or is_short else max(self.slack, self.window)

    def num_blocks(self, layout: CacheLayout) -> int:
        states = layout.state_blocks * (1 + self.snapshots)
        return states + sum(ring + kept for _, ring, kept in self.group_blocks(layout))


@dataclass(frozen=True, slots=True)
class RingGroup:
    window: int
    ring: "array[int]"
    kept: "array[int]"


class Ring:
    """A token's slot is its position modulo the ring's size.

    A span's keys and values are copied to the kept area as soon as they are computed, and are read
    from there once they leave the window. `origin` is the position of the first token.
    """

    def __init__(
        self, pool: BlockPool, layout: CacheLayout, shape: RingShape, origin: int = 0
    ) -> None:
        self.pool = pool
        self.layout = layout
        self.shape = shape
        self.origin = origin
        self.num_blocks = shape.num_blocks(layout)
        self.fixed_context = shape.window + shape.kept_tokens  # the most that a token attends to
        self.groups: list[RingGroup] = []  # empty until reserved
        self.held_from: int | None = None  # an ask that forked here is reading the blocks
        self.floor = origin  # the slots of earlier positions may have been used again
        self.resumable_from = 0  # of a ring that was taken over or copied: see earliest_resume
        self.spans: list[Span] = []  # all of them, by position
        self.state = None
        if layout.state is not None:
            self.state = RecurrentState(pool, layout.state_blocks, origin, shape.snapshots)
        # With each, the position at which it went. Tokens that are computed again still see it.
        self._unpinned: list[tuple[Span, int]] = []
        self._sinks = Span(origin, origin + shape.sinks, 0)
        self._pins: dict[int, Span] = {}
        self._pins_made = 0
        self._next_slot = shape.sinks
        self._archive = None
        if shape.archive:
            first_slot = shape.sinks + shape.pin_budget
            self._archive = Archive(shape.archive, shape.window, shape.slack, first_slot)
        self.list_spans()

    def reserve(self) -> None:
        allocate = self.pool.allocate
        self.groups = [
            RingGroup(window, array("i", allocate(ring)), array("i", allocate(kept)))
            for window, ring, kept in self.shape.group_blocks(self.layout)
        ]
        if self.state is not None:
            self.state.reserve()

    def release(self) -> None:
        for group in self.groups:
            self.pool.release(group.ring + group.kept)
        self.groups = []
        if self.state is not None:
            self.state.release()

    def swap_blocks(self, other: "Ring") -> None:
        self.groups, other.groups = other.groups, self.groups
        self.state, other.state = other.state, self.state

    def written_blocks(self, computed: int) -> list[int]:
        """All blocks but those that a young ring has yet to reach, in an order that is fixed."""
        reached = blocks_for(computed, self.layout.block_size)
        blocks = [block for group in self.groups for block in group.ring[:reached] + group.kept]
        return blocks if self.state is None else blocks + self.state.blocks_in_use()

    def earliest_resume(self, length: int) -> int:
        """The shortest prefix whose whole window is still here, after `length` were written."""
        if length <= min(group.window for group in self.groups) + self.shape.slack:
            return self.resumable_from
        return max(self.resumable_from, length - self.shape.slack)

    def copy_ring(self, other: "Ring", earliest: int, length: int) -> None:
        """Begin with the first `length` positions of a ring of the same shape, without pins."""
        self.resumable_from = earliest
        if self.state is not None and other.state is not None:
            self.state.copy_from(other.state, other.state.find(length))
        for number, (ours, theirs) in enumerate(zip(self.groups, other.groups, strict=True)):
            self._copy_in(number, theirs.ring, ours.ring, max(0, earliest - ours.window), length)
            if ours.kept:
                self._copy_in(number, theirs.kept, ours.kept, 0, min(self.shape.sinks, length))

    def copy_table(self, table: BlockTable) -> None:
        """Begin with what ordinary blocks hold, which must be no more than a window."""
        self.resumable_from = table.length if any(table.first_held) else 0
        if self.state is not None and table.state is not None:
            self.state.load(table.state.adopted, table.length)
        for number, (ours, theirs) in enumerate(zip(self.groups, table.groups, strict=True)):
            start = table.first_held[number] * self.layout.block_size
            self._copy_in(number, theirs, ours.ring, start, table.length)
            if ours.kept:
                self._copy_in(number, theirs, ours.kept, 0, min(self.shape.sinks, table.length))

    def evicted(self, length: int) -> int:
        """Of the positions below `length`, how many the last one does not see."""
        if self.layout.group_windows[0] is not None:
            own = self.layout.group_windows[0]
            return max(self._dropped(length), length - self.origin - own)
        return self._dropped(length)

    def _dropped(self, length: int) -> int:
        boundary = max(self.floor, length - self.shape.window)
        return boundary - self.origin - kept_before(self.spans, boundary)

    def limit(self, start: int) -> int:
        """The position before which a step that begins at `start` must end."""
        oldest_reader = start if self.held_from is None else min(start, self.held_from)
        end = oldest_reader + self.shape.slack
        for span in self.spans:
            if span.end > start:  # it reaches the kept area only after the step
                end = min(end, max(span.start, start) + self.shape.window)
                break
        if self._archive is not None:  # the spans may change there
            end = min(end, self._archive.next_change(start))
        if self.state is not None:
            unpins = (until for _, until in self._unpinned if until > start)
            end = min(end, self.state.limit(start), *unpins)
        return end

    def draft_limit(self, start: int, end: int) -> int:
        """The same for a draft from `end` on. The archive must not probe a token that may go."""
        last = end + MAX_DRAFT if self._archive is None else (end // UNIT + 1) * UNIT - 1
        return min(last, self.limit(start))

    def chunks(self, token_ids: "array[int]", start: int) -> list[Chunk]:
        chunks = []
        window, end = self.shape.window, start + len(token_ids)
        spans = self.spans
        if unpinned := self._still_pinned(start):
            spans = sorted([*spans, *unpinned], key=lambda span: span.start)
        for low, high, evicts in runs(spans, window, self.origin, start, end):
            probes = range(low // UNIT * UNIT + UNIT, high, UNIT) if self._archive else ()
            for first, last in pairwise([low, *probes, high]):
                segments = [self.segments(g, spans, first, last, evicts) for g in self.groups]
                probe = self._archive is not None and last % UNIT == 0
                part = token_ids[first - start : last - start]
                chunks.append(Chunk(part, first, segments, probe=probe))
        return chunks

    def segments(
        self, group: RingGroup, spans: Sequence[Span], start: int, end: int, evicts: bool
    ) -> list[Segment]:
        """All that one run of queries sees in a layer group, oldest first."""
        oldest = max(self.origin, start - group.window + 1)
        recent = Segment(group.ring, max(oldest, self.floor), end, start, far=group.window)
        if not group.kept:
            return [recent]
        segments = span_segments(spans, group.kept, group.window, start, end, evicts)
        if oldest < self.floor:
            segments += spans_in_window(spans, group.kept, group.window, start, self.floor)
        return [*segments, recent]

    def commit(self, chunks: list[Chunk], attention: Iterator[Sequence[float]]) -> None:
        """Note that the chunks have run. Takes one item of `attention` per probe."""
        for chunk in chunks:
            end = chunk.position + len(chunk.token_ids)
            for span in reversed(self.spans):
                if span.end <= chunk.position:
                    break
                self._store(span, max(span.start, chunk.position), min(span.end, end))
            if chunk.probe and self._archive is not None:
                pinned = [self._sinks, *self._pins.values(), *self._still_pinned(end - 1)]
                unit = self._archive.observe(end, chunk.segments[0], next(attention), pinned)
                if unit is not None:
                    self._store(unit, unit.start, unit.end)
                    self.list_spans()

    def note_length(self, length: int) -> None:
        """Call before a rewind. The floor follows from lengths alone, so never from timing."""
        self.floor = max(self.floor, length - self.shape.slack - self.shape.window)

    def rewind(self, computed: int) -> int:
        """Return the position from which to compute, which a recurrent state may put earlier."""
        if self.state is not None:
            self._unpinned = [(span, min(until, computed)) for span, until in self._unpinned]
            computed = self.state.go_back(computed)
        if self._archive is not None:
            self._archive.rewind(computed)
            self.list_spans()
        return computed

    def must_compact(self, tokens: int) -> bool:
        """Whether a pin of this size would move the others, which an ask may be reading."""
        return self._next_slot + tokens > self.shape.sinks + self.shape.pin_budget

    def pin(self, start: int, end: int) -> int:
        """Keep positions that are not computed yet. Return a handle for `unpin`."""
        start = min(max(start, self._sinks.end), end)
        self._unpinned = []  # no rewind goes back past a pin
        if self.must_compact(end - start):
            self._compact()
        assert not self.must_compact(end - start)
        self._pins_made += 1
        self._pins[self._pins_made] = Span(start, end, self._next_slot)
        self._next_slot += end - start
        self.list_spans()
        return self._pins_made

    def unpin(self, handle: int, computed: int) -> None:
        if len(span := self._pins.pop(handle)) and self.state is not None:
            self._unpinned.append((span, computed))
        self.list_spans()

    def _still_pinned(self, position: int) -> list[Span]:
        return [span for span, until in self._unpinned if position < until]

    def _compact(self) -> None:
        assert self.held_from is None
        self._next_slot = self.shape.sinks
        for handle, span in self._pins.items():
            if span.slot != self._next_slot:
                for number, group in enumerate(self.groups):
                    if group.kept:
                        self.pool.copy(
                            self._slots(group.kept, span.slot, len(span)),
                            self._slots(group.kept, self._next_slot, len(span)),
                            number,
                        )
                self._pins[handle] = replace(span, slot=self._next_slot)
            self._next_slot += len(span)

    def _store(self, span: Span, start: int, end: int) -> None:
        for number, group in enumerate(self.groups):
            if group.kept:
                self.pool.copy(
                    self._slots(group.ring, start, end - start),
                    self._slots(group.kept, span.slot + start - span.start, end - start),
                    number,
                )

    def _copy_in(
        self, group: int, source: "array[int]", target: "array[int]", start: int, end: int
    ) -> None:
        sources, targets = (self._slots(blocks, start, end - start) for blocks in (source, target))
        self.pool.copy(sources, targets, group)

    def _slots(self, blocks: "array[int]", first: int, count: int) -> list[int]:
        size = self.layout.block_size
        indices = range(first, first + count)
        return [blocks[i // size % len(blocks)] * size + i % size for i in indices]

    def list_spans(self) -> None:
        spans = [self._sinks, *self._pins.values(), *(self._archive.spans if self._archive else ())]
        self.spans = sorted((span for span in spans if len(span)), key=lambda span: span.start)
