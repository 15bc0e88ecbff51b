"""A ring and its sequence as plain values. The blocks' bytes travel apart."""

from collections.abc import Iterable
from itertools import pairwise

from ringserve.saved import Count, Saved, require
from ringserve.scheduling.archive import UNIT, ArchiveState, archive_slots
from ringserve.scheduling.ring import RingShape
from ringserve.scheduling.spans import Span


class SavedArchive(Saved):
    history: list[ArchiveState]


class SavedRing(Saved):
    shape: RingShape
    floor: Count
    pins: dict[Count, Span]
    pins_made: Count
    next_slot: Count
    archive: SavedArchive | None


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
        self.check_spans(pinned)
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
