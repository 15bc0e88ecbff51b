"""Chooses the hits that the model is given, and lays them out before the question."""

from array import array
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cache

from ringserve.frontend.recall.search import Hit

HEADING = "Earlier text:\n"
# Of two lines that differ in a value, a small model takes the first unless they are set apart.
LATEST = "\nMost recent:\n"

Encode = Callable[[str], "array[int]"]


@dataclass(frozen=True, slots=True)
class View:
    """What the model would see of the stream while it answers, if nothing were recalled."""

    first_position: int  # of the window
    sinks: int
    pins: Set[int]
    recalled_at: Mapping[int, int]  # by number: the passages that generates brought into the stream

    def holds(self, hit: Hit, displaced: int) -> bool:
        """Recalled tokens push as many out of the window, which are then `displaced`."""
        passage = hit.passage
        start = self.recalled_at.get(hit.number, passage.position)
        return start is not None and (
            passage.pin in self.pins
            or start >= self.first_position + displaced
            or start + passage.num_tokens <= self.sinks
        )


@dataclass(frozen=True, slots=True)
class Selection:
    hits: list[Hit] = field(default_factory=list)  # in the order given
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))


def select(hits: list[Hit], view: View, budget: int, encode: Encode) -> Selection:
    """The best hits that are out of view, in at most `budget` tokens with their headings."""
    encode, displaced = cache(encode), 0
    while chosen := _fill(_wanted(hits, view, displaced), budget, encode):
        # Small models answer from what stands next to the question.
        best = next((hit for hit in chosen if hit.terms), chosen[0])
        chosen.sort(key=lambda hit: (hit.terms == best.terms, hit.number))
        lines = list(map(_line, chosen))
        if len(chosen) > 1 and chosen[-2].terms == chosen[-1].terms == best.terms:
            lines.insert(-1, LATEST)
        token_ids = sum(map(encode, [HEADING, *lines, "\n"]), array("i"))
        if len(token_ids) <= displaced:
            return Selection(chosen, token_ids)
        displaced = len(token_ids)
    return Selection()


def _wanted(hits: list[Hit], view: View, displaced: int) -> list[Hit]:
    unseen = [hit for hit in hits if not view.holds(hit, displaced)]
    wanted = [hit for hit in unseen if not hit.is_look_alike]
    if not any(hit.terms for hit in wanted):
        wanted = []
    if unseen and view.holds(best := hits[0], displaced):
        # The best line is repeated if one that could be taken for it would be nearer the question.
        has_older_value = any(hit.terms == best.terms for hit in wanted)
        is_buried = any(hit.is_look_alike and hit.number > best.number for hit in hits)
        if has_older_value or (is_buried and any(hit.is_look_alike for hit in unseen)):
            wanted.insert(0, best)
    return wanted


def _fill(hits: list[Hit], budget: int, encode: Encode) -> list[Hit]:
    chosen: list[Hit] = []
    room, has_equals = budget - len(encode(HEADING)) - len(encode("\n")), False
    for hit in hits:
        if hit.passage.num_tokens > room:
            continue
        is_first_equal = not has_equals and any(hit.terms == each.terms for each in chosen)
        if (cost := len(encode(_line(hit))) + is_first_equal * len(encode(LATEST))) <= room:
            chosen.append(hit)
            room, has_equals = room - cost, has_equals or is_first_equal
    return chosen


def _line(hit: Hit) -> str:
    role, text = hit.passage.role, hit.passage.text
    return f"{text}\n" if role is None else f"({role}) {text}\n"
