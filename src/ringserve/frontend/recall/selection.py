"""Chooses the hits that the model is given, and lays them out before the question."""

from array import array
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cache

from msgspec.structs import replace

from ringserve.frontend.recall.index import Passage
from ringserve.frontend.recall.search import Hit, have_one_pattern

HEADING = "Earlier text:\n"
# Of two lines that differ in a value, a small model takes the first unless they are set apart.
LATEST = "\nMost recent:\n"
ELLIPSIS = "..."
_MIN_ELIDED_WORDS = 3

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
        token_ids = sum(map(encode, [HEADING, *_lines(chosen, best, encode), "\n"]), array("i"))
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
        if (cost := len(encode(_line(hit.passage))) + is_first_equal * len(encode(LATEST))) <= room:
            chosen.append(hit)
            room, has_equals = room - cost, has_equals or is_first_equal
    return chosen


def _lines(chosen: list[Hit], best: Hit, encode: Encode) -> list[str]:
    """`chosen` ends with the best hit and its equals, of which the last is the most recent."""
    lines = [_line(hit.passage) for hit in chosen]
    older = [at for at, hit in enumerate(chosen[:-1]) if hit.terms == best.terms]
    for at in older:
        short = _line(_shortened(chosen[at].passage, chosen[-1].passage))
        if short != lines[at] and len(encode(short)) <= len(encode(lines[at])):
            lines[at] = short
    if older:
        lines.insert(-1, LATEST)
    return lines


def _shortened(older: Passage, latest: Passage) -> Passage:
    """Leave out the words that lead up to an older value, if the latest line has them too.

    A model answers by copying what follows those words. With two places to copy from, a small one
    takes the older about as often as the newer, whatever the headings say.
    """
    if not have_one_pattern(older.text, latest.text):
        return older
    words: list[str] = []
    shared: list[str] = []
    for word, latest_word in zip(older.text.split(), latest.text.split(), strict=True):
        if word == latest_word:
            shared.append(word)
        else:
            words += [ELLIPSIS, word] if len(shared) >= _MIN_ELIDED_WORDS else [*shared, word]
            shared = []
    return replace(older, text=" ".join(words + shared)) if ELLIPSIS in words else older


def _line(passage: Passage) -> str:
    return f"{passage.text}\n" if passage.role is None else f"({passage.role}) {passage.text}\n"
