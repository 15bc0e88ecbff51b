"""Chooses which of the tokens that leave a ring are kept, by the attention that they drew.

Everything happens at fixed positions, so the choice does not depend on how the input was chunked.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ringserve.scheduling.spans import Span
from ringserve.step import Segment

UNIT = 16  # tokens that are scored and kept together; the last of each unit probes
EPOCH = 64  # once in this many tokens, the best unit about to leave may enter
MIN_WINDOW = 2 * EPOCH


def archive_slots(tokens: int, slack: int) -> int:
    """Room for `tokens`, and for dropped units that a rewind or an ask may still need."""
    return (tokens // UNIT + slack // EPOCH + 2) * UNIT if tokens else 0


@dataclass(frozen=True, slots=True)
class ArchiveState:
    computed: int
    scores: dict[int, float]  # by a unit's first position
    spans: tuple[Span, ...]
    free_slots: tuple[int, ...]  # longest free first


class Archive:
    def __init__(self, tokens: int, window: int, slack: int, first_slot: int) -> None:
        self._capacity = tokens // UNIT
        self._window = window
        slots = range(first_slot, first_slot + archive_slots(tokens, slack), UNIT)
        self._history = deque([ArchiveState(0, {}, (), tuple(slots))], maxlen=slack // UNIT + 3)

    @property
    def spans(self) -> tuple[Span, ...]:
        return self._history[-1].spans

    @staticmethod
    def next_change(computed: int) -> int:
        return (computed // EPOCH + 1) * EPOCH

    def rewind(self, computed: int) -> None:
        while self._history[-1].computed > computed:
            self._history.pop()

    def observe(
        self, computed: int, segments: list[Segment], mass: Sequence[float], pinned: Sequence[Span]
    ) -> Span | None:
        """Take the probe of the token before `computed`. Return a unit that is to be stored."""
        state = self._history[-1]
        scores = self._score(state, computed, segments, mass)
        spans, free_slots, entrant = list(state.spans), list(state.free_slots), None
        leaving = computed - self._window
        candidates = [
            start
            for start in scores
            if computed % EPOCH == 0
            and leaving <= start < leaving + EPOCH
            and not any(span.start < start + UNIT and start < span.end for span in pinned)
        ]
        if candidates:
            best = max(candidates, key=scores.__getitem__)
            if len(spans) == self._capacity:
                worst = min(spans, key=lambda span: scores.get(span.start, 0.0))
                if scores.get(worst.start, 0.0) < scores[best]:
                    spans.remove(worst)
                    free_slots.append(worst.slot)
            if len(spans) < self._capacity:
                entrant = Span(best, best + UNIT, free_slots.pop(0))
                spans.append(entrant)
        self._history.append(ArchiveState(computed, scores, tuple(spans), tuple(free_slots)))
        return entrant

    def _score(
        self, state: ArchiveState, computed: int, segments: list[Segment], mass: Sequence[float]
    ) -> dict[int, float]:
        """Each unit's moving average of attention, over about half a window.

        The newest quarter of the ring is left out: it draws attention just for being near.
        """
        drawn: dict[int, float] = {}
        newest, index = computed - self._window // 4, 0
        for segment in segments:
            for start in range(segment.start // UNIT * UNIT, min(segment.end, newest), UNIT):
                low = index + max(start, segment.start) - segment.start
                high = index + min(start + UNIT, segment.end) - segment.start
                drawn[start] = drawn.get(start, 0.0) + sum(map(float, mass[low:high]))
            index += segment.end - segment.start
        archived = {span.start for span in state.spans}
        weight = 2 * UNIT / self._window
        return {
            start: (1 - weight) * state.scores.get(start, now) + weight * now
            for start, now in sorted(drawn.items())
            if start >= computed - self._window or start in archived
        }
