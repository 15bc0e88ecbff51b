"""Chooses the hits that the model is given, and lays them out before the question."""

from array import array
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cache

from ringserve.frontend.recall.search import Hit

HEADING = "Earlier text, oldest first:\n"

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
    """The best hits that are out of view, in at most `budget` tokens with their heading."""
    encode = cache(encode)
    frame = len(encode(HEADING)) + len(encode("\n"))

    def cost(hit: Hit) -> int:
        return len(encode(_line(hit)))

    displaced = 0
    while chosen := _fill(hits, lambda hit: view.holds(hit, displaced), budget - frame, cost):  # noqa: B023
        if (length := frame + sum(map(cost, chosen))) <= displaced:
            # Small models answer from what stands next to the question.
            chosen.sort(key=lambda hit: (hit.terms == hits[0].terms, hit.number))
            parts = map(encode, [HEADING, *map(_line, chosen), "\n"])
            return Selection(chosen, sum(parts, array("i")))
        displaced = length
    return Selection()


def _fill(
    hits: list[Hit], in_view: Callable[[Hit], bool], room: int, cost: Callable[[Hit], int]
) -> list[Hit]:
    wanted = [hit for hit in hits if not in_view(hit)]
    if not any(hit.terms for hit in wanted):
        return []
    if in_view(hits[0]) and any(hit.terms == hits[0].terms for hit in wanted):
        # Otherwise an old value would stand nearer to the question than the one that replaced it.
        wanted.insert(0, hits[0])
    chosen = []
    for hit in wanted:
        if hit.passage.num_tokens <= room and cost(hit) <= room:
            chosen.append(hit)
            room -= cost(hit)
    return chosen


def _line(hit: Hit) -> str:
    role, text = hit.passage.role, hit.passage.text
    return f"{text}\n" if role is None else f"({role}) {text}\n"
