"""Spans that outlast the window, and the positions at which a query meets them.

Sinks, pins and archived blocks are all spans. A query at t sees the ring, t-W+1..t, and every span
position before it. Positions count places in the cache, so the query meets a span as if the
evicted tokens between the two had never been there.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ringserve.step import Segment


@dataclass(frozen=True, slots=True)
class Span:
    """Positions `start..end-1`, packed into a ring's kept area from `slot` on."""

    start: int
    end: int
    slot: int

    def __len__(self) -> int:
        return self.end - self.start


def kept_before(spans: Sequence[Span], position: int) -> int:
    return sum(min(span.end, position) - span.start for span in spans if span.start < position)


def runs(
    spans: Sequence[Span], window: int, origin: int, start: int, end: int
) -> Iterator[tuple[int, int, bool]]:
    """Cut queries `start..end-1` into runs: (start, end, whether they evict).

    Within a run, either every query pushes a token out of sight, and so meets each span at the
    same position, or none does, and the position moves on with the query.
    """
    kept = [(start, origin + window), *((s.start + window, s.end + window) for s in spans)]
    for first, last in kept:
        if first >= end:
            break
        if start < first:
            yield start, first, True
            start = first
        if start < min(last, end):
            yield start, min(last, end), False
            start = min(last, end)
    if start < end:
        yield start, end, True


def span_segments(
    spans: Sequence[Span], blocks: "array[int]", window: int, start: int, end: int, evicts: bool
) -> list[Segment]:
    """The segments through which one run of queries sees the spans, oldest first."""
    segments = []
    evicted = 0  # between the span and the first query's ring
    boundary = start - window + 1
    for span in reversed(spans):
        if span.start >= end - window:
            continue
        evicted += max(0, boundary - span.end)
        boundary = min(boundary, span.start)
        last = min(span.end, end - window)
        offset = span.slot - span.start
        segments.append(
            Segment(blocks, span.start, last, start - evicted, not evicts, offset, near=window)
        )
    return segments[::-1]


def spans_in_window(
    spans: Sequence[Span], blocks: "array[int]", window: int, start: int, floor: int
) -> Iterator[Segment]:
    """The spans that queries from `start` on would read in the ring, had it not lost them."""
    for span in spans:
        first, last = max(span.start, start - window + 1), min(span.end, floor)
        if first < last:
            yield Segment(blocks, first, last, start, offset=span.slot - span.start, far=window)
