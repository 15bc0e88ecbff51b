"""Reads a tool's arguments as models write them, and writes them out as JSON meanwhile."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from ringserve.text.cursor import Cursor, Mismatch, Reading, finish
from ringserve.text.json_schema import Schema, is_plain_string, types_of

Write = Callable[[str], object]

_KEY_CHARACTER = re.compile(r"[\w $@.\[\]/-]")
BARE_KEY = re.compile(r"[\w$@.-]{1,128}")  # a key that can be read without quotes

_MAX_DEPTH = 48  # so that the call is not too deep to be sent back in the history
_MAX_WORD = 512  # characters of a number or of a key without quotes
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_UNESCAPED = re.compile(r"""[^"'\\]+""")
_TYPES_BY_INITIAL = {
    '"': "string",
    "[": "array",
    "{": "object",
    "n": "null",
    "t": "boolean",
    "f": "boolean",
}


class ValueReader:
    """Reads JSON, Python's literals, and values whose strings stand between `quote` tags."""

    def __init__(self, cursor: Cursor, write: Write, quote: str | None = None) -> None:
        self._cursor = cursor
        self._write = write
        self._tag = quote if quote and len(quote) > 1 else None

    def value(self, depth: int = 0) -> Reading[None]:
        first = yield from self._cursor.skip_space()
        if not first or depth > _MAX_DEPTH:
            raise Mismatch
        if first in "[({":
            yield from self._collection(depth)
        elif not (yield from self._string()):
            word = yield from self._cursor.take_while(_is_in_number, _MAX_WORD)
            is_number = _NUMBER.fullmatch(word) and math.isfinite(float(word))
            if not is_number and word.lower() not in _CONSTANTS:
                raise Mismatch
            self._write(word if is_number else _CONSTANTS[word.lower()])

    def key(self, end: str) -> Reading[str]:
        """A key, with or without quotes. It passes over `end` too."""
        cursor = self._cursor
        parts: list[str] = []
        yield from cursor.skip_space()
        if (yield from ValueReader(cursor, parts.append, self._tag)._string()):
            key: str = decoded("".join(parts))
        else:
            key = (yield from cursor.take_while(_KEY_CHARACTER.match, _MAX_WORD)).strip()
        yield from cursor.expect(end)
        return key

    def bare_value(self, end: str, choices: list[Schema]) -> Reading[None]:
        """A value up to the tag `end`, whose type only its schema's alternatives tell."""
        is_text = any(map(is_plain_string, choices)) and types_of(choices) <= {"string", "null"}
        held, streaming = "", False

        def write(text: str) -> None:
            nonlocal held, streaming
            held += text
            if is_text and not streaming and len(held.strip()) > len("null"):
                streaming = True
                self._write('"')
            if streaming:
                # A last newline may turn out to belong to the closing tag.
                ready = held.removesuffix("\n")
                held = held[len(ready) :]
                self._write(_escaped(ready))

        tag = end.strip()
        if end.startswith("\n"):
            yield from self._cursor.accept_exactly("\n")
        yield from self._cursor.read_until(tag, write)
        if end.startswith("\n"):
            held = held.removesuffix("\n")
        self._write(f'{_escaped(held)}"' if streaming else _typed(held, choices))

    def _collection(self, depth: int) -> Reading[None]:
        cursor = self._cursor
        closing = {"[": "]", "(": ")", "{": "}"}[(yield from cursor.take())]
        self._write("{" if closing == "}" else "[")
        separator = ""
        while not (yield from cursor.accept(closing)):
            self._write(separator)
            if closing == "}":
                self._write(to_json((yield from self.key(":"))) + ": ")
            yield from self.value(depth + 1)
            separator = ", "
            if not (yield from cursor.accept(",")):
                yield from cursor.expect(closing)
                break
        self._write("}" if closing == "}" else "]")

    def _string(self) -> Reading[bool]:
        """Read a string, if one comes next."""
        cursor = self._cursor
        if self._tag and (yield from cursor.accept_exactly(self._tag)):
            self._write('"')
            yield from cursor.read_until(self._tag, lambda text: self._write(_escaped(text)))
        elif (quote := (yield from cursor.peek())) in ('"', "'"):
            yield from cursor.take()
            if (yield from cursor.accept_exactly(quote * 2)):
                quote *= 3
            self._write('"')
            while not (yield from cursor.accept_exactly(quote)):
                text = cursor.take_available(_UNESCAPED) or (yield from cursor.take())
                self._write((yield from self._escape()) if text == "\\" else _escaped(text))
        else:
            return False
        self._write('"')
        return True

    def _escape(self) -> Reading[str]:
        """JSON for what follows a backslash."""
        character = yield from self._cursor.take()
        if character in '"\\/bfnrtu':
            return "\\" + character
        return {"'": "'", "x": "\\u00"}.get(character) or _escaped("\\" + character)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def decoded(text: str) -> Any:
    """The value of JSON text, if it could be sent back in a request."""
    try:
        value = json.loads(text)
        to_json(value).encode()  # an escape may have spelled half of a surrogate pair
    except (ValueError, RecursionError):
        raise Mismatch from None
    return value


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]


def _is_in_number(character: str) -> bool:
    return character.isalnum() or character in "+-."


def _typed(text: str, choices: list[Schema]) -> str:
    """JSON for a bare value: what it spells, unless the schema wants it as a string."""
    cursor = Cursor(text.strip(), ended=True)
    parts: list[str] = []
    try:
        finish(ValueReader(cursor, parts.append).value())
    except Mismatch:
        return to_json(text)
    spelled, types = "".join(parts), types_of(choices)
    kind = _TYPES_BY_INITIAL.get(spelled[0], "number")
    if kind == "string":
        # Quotes belong to the text, except in a string that a grammar had to write as JSON.
        fits = not any(map(is_plain_string, choices))
    else:
        fits = kind in types or "string" not in types
    return spelled if fits and cursor.at == len(cursor.text) else to_json(text)
