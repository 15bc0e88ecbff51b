"""Keeps the control markers that users type from being read as tokens.

A tokenizer finds its added tokens first and normalises the rest afterwards. So a marker with a
`BREAK` inside is not found, and a normaliser that drops every `BREAK` hands the model exactly what
the user typed. Escaped text passes through a chat template like any other, and the whole prompt is
tokenised in one piece, as Transformers does it.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from ringserve.errors import RequestError

BREAK = "\ufdd0\ufdd1"  # two noncharacters, so that a user's own BREAK can be broken too
_PRINTED_BREAK = ascii(BREAK)[1:-1]  # as Python's repr and ASCII-only JSON write it
MAX_NESTING = 64
_SCAN = 1 << 16  # characters that one search covers; it holds the GIL


class Markers:
    """The spellings of a tokenizer's control markers."""

    def __init__(self, spellings: Iterable[str]) -> None:
        words = sorted({BREAK, _PRINTED_BREAK, *spellings})
        self._marker = re.compile(_prefix_tree(words))
        self._longest = max(map(len, words))

    def escape(self, text: str) -> str:
        if len(text) <= _SCAN and self._marker.search(text) is None:
            return text
        return "".join([self._escape_part(text, at) for at in range(0, len(text), _SCAN)])

    def _escape_part(self, text: str, start: int) -> str:
        """Break each marker after its first character, and look on from there: they may overlap."""
        end, parts = start + _SCAN, []
        while (found := self._marker.search(text, start, end + self._longest)) and (
            found.start() < end
        ):
            parts.append(text[start : found.start() + 1])
            start = found.start() + 1
        return BREAK.join([*parts, text[start:end]])

    def escape_json(self, value: Any, param: str, depth: int = 0) -> Any:
        """Copy JSON data with every string escaped, keys included."""
        if depth > MAX_NESTING:
            raise RequestError(f"{param} may nest at most {MAX_NESTING} levels deep.", param=param)
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, Mapping):
            return {
                self.escape(str(key)): self.escape_json(item, param, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape_json(item, param, depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise RequestError(f"{param} must hold only JSON values.", param=param)

    def find(self, text: str) -> int:
        """Where the first marker or BREAK starts, or the text's length."""
        match = self._marker.search(text)
        return match.start() if match else len(text)


def keep_breaks(text: str) -> str:
    """Escape only what the normaliser would drop, so that markers are read as tokens."""
    return text.replace(BREAK, BREAK[0] + BREAK + BREAK[1])


def restore_breaks(rendered: str) -> str:
    """Undo a template's own escaping of BREAK, which the model would otherwise read."""
    return rendered.replace(_PRINTED_BREAK, BREAK)


def _prefix_tree(words: list[str]) -> str:
    """A pattern for any of the sorted words. A flat list is slow for Gemma's thousands."""
    if not words[0]:
        return ""  # a whole word has matched; longer ones start at the same place
    branches = [
        re.escape(first) + _prefix_tree([word[1:] for word in group])
        for first, group in groupby(words, key=lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
