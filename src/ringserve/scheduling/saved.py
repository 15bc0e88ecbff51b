"""A ring and its sequence as plain values. The blocks' bytes travel apart."""

from collections.abc import Iterable
from itertools import pairwise

from msgspec import field

from ringserve.config import StateSpec
from ringserve.saved import Count, Saved, require
from ringserve.scheduling.archive import UNIT, ArchiveState, archive_slots
from ringserve.scheduling.ring import RingShape
from ringserve.scheduling.spans import Span
from ringserve.scheduling.state import STREAM_SNAPSHOTS, Snapshot
from ringserve.step import UNBOUNDED


class SavedArchive(Saved):
    history: list[ArchiveState]


class SavedRecurrentState(Saved):
    settled: Count
    due: Count
    interval: Count
    recent: list[Snapshot]
    anchor: Snapshot | None
    forked: Snapshot | None

    def check(self, spec: StateSpec, computed: int, fork: int | None) -> None:
        """`fork` is where an ask that is under way began."""
        is_sound = 0 <= computed - self.settled <= spec.lag and len(self.recent) < STREAM_SNAPSHOTS
        is_rolling = self.due < UNBOUNDED or bool(self.recent)  # it then needs the fork's copy
        is_sound &= self.interval > 0 and not (is_rolling and self.forked)
        for each in filter(None, (*self.recent, self.anchor, self.forked)):
            is_sound &= 0 < each.copy <= STREAM_SNAPSHOTS and each.end <= computed
            is_sound &= max(0, each.end - spec.lag) <= each.settled <= each.end
        if fork is not None and self.settled > fork:
            is_sound &= self.forked is not None and self.forked.end == fork
        require(is_sound, "recurrent state")


class SavedRing(Saved):
    shape: RingShape
    floor: Count
    pins: dict[Count, Span]
    pins_made: Count
    next_slot: Count
    archive: SavedArchive | None
    state: SavedRecurrentState | None = None
    unpinned: list[tuple[Span, Count]] = field(default_factory=list)


class SavedSequence(Saved):
    memory: SavedRing
    tokens: bytes
    first: Count
    num_tokens: Count
    num_computed: Count
    scored_from: Count

    def check(self) -> None:
        """A fault in these numbers would stop a whole step, and the engine with it."""
        ring, shape = self.memory, self.memory.shape
        require(4 * (self.num_tokens - self.first) == len(self.tokens), "tokens")
        require(self.first <= self.num_computed < max(1, self.num_tokens) < 1 << 60, "positions")
        require(ring.floor <= self.num_computed, "positions")
        require(shape.sinks <= ring.next_slot <= shape.sinks + shape.pin_budget, "pins")
        pinned = [Span(0, shape.sinks, 0), *ring.pins.values()]
        self.check_spans([*pinned, *(span for span, _ in ring.unpinned)])
        require((ring.archive is not None) == (shape.archive > 0), "archive")
        if ring.archive is None:
            return
        computed = [state.computed for state in ring.archive.history] + [self.num_computed]
        require(len(computed) > 1 and computed == sorted(computed), "archive")
        first_slot = shape.sinks + shape.pin_budget
        slots = range(first_slot, first_slot + archive_slots(shape.archive, shape.slack), UNIT)
        for state in ring.archive.history:
            self.check_spans([*pinned, *state.spans])
            taken = [*(span.slot for span in state.spans), *state.free_slots]
            require(sorted(taken) == list(slots), "archive")
            require(len(state.spans) <= shape.archive // UNIT, "archive")

    def check_spans(self, spans: Iterable[Span]) -> None:
        shape = self.memory.shape
        num_slots = shape.sinks + shape.pin_budget + archive_slots(shape.archive, shape.slack)
        ordered = sorted((s for s in spans if s.start != s.end), key=lambda span: span.start)
        for span in ordered:
            require(0 <= span.start < span.end <= max(self.num_tokens, shape.sinks), "spans")
            require(0 <= span.slot <= num_slots - len(span), "spans")
        require(all(first.end <= second.start for first, second in pairwise(ordered)), "spans")
