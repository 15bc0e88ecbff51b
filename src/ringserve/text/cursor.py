"""Lets a recursive-descent parser read text that is still being generated.

A reading method is a generator that yields whenever it needs more text. So the parser reads top to
bottom and may back up, and how the text was cut into pieces cannot change the result.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ringserve.text.formats import pieces

MAX_HELD = 256 * 1024  # characters that may be read before it is known what they are
_MAX_SPACE = 256  # characters of whitespace in a row, inside markup

T = TypeVar("T")
Reading = Generator[None, None, T]


class Mismatch(Exception):
    """The text is not what the parser tried to read it as."""


class Cut(Exception):
    """The reply was stopped from outside, before the text that the parser needs."""


class Cursor:
    """The text from `start` to `at` has been read, but is held until the parser settles it."""

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.start = self.at = 0
        self.ended = ended
        self.cut = False

    def feed(self, text: str) -> None:
        self.text = self.text[self.start :] + text
        self.start, self.at = 0, self.at - self.start

    @property
    def held(self) -> int:
        """How many characters are held. Assign an earlier value to back up."""
        return self.at - self.start

    @held.setter
    def held(self, count: int) -> None:
        self.at = self.start + count

    @property
    def held_text(self) -> str:
        return self.text[self.start : self.at]

    def settle(self) -> str:
        """The held text, which is not read again."""
        text, self.start = self.held_text, self.at
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        if self.held > MAX_HELD:
            raise Mismatch
        while self.at == len(self.text) and not self.ended:
            yield
        if self.cut and self.at == len(self.text):
            raise Cut
        return self.text[self.at : self.at + 1]

    def take(self) -> Reading[str]:
        if not (character := (yield from self.peek())):
            raise Mismatch
        self.at += 1
        return character

    def take_available(self, pattern: re.Pattern[str]) -> str:
        """What the pattern matches in the text so far, without waiting for more."""
        match = pattern.match(self.text, self.at, self.start + MAX_HELD + 1)
        text = match[0] if match else ""
        self.at += len(text)
        return text

    def take_while(self, test: Callable[[str], object], most: int) -> Reading[str]:
        text = ""
        while len(text) < most and (character := (yield from self.peek())) and test(character):
            text += character
            self.at += 1
        return text

    def skip_space(self, most: int = _MAX_SPACE) -> Reading[str]:
        """Skip whitespace, and give the character after it."""
        yield from self.take_while(str.isspace, most)
        return (yield from self.peek())

    def accept_exactly(self, text: str) -> Reading[bool]:
        before = self.held
        for character in text:
            if (yield from self.peek()) != character:
                self.held = before
                return False
            self.at += 1
        return True

    def accept(self, literal: str) -> Reading[bool]:
        """Pass over a format's text, with any whitespace before each piece, if it comes next."""
        before = self.held
        for piece in pieces(literal):
            yield from self.skip_space()
            if not (yield from self.accept_exactly(piece)):
                self.held = before
                return False
        return True

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise Mismatch

    def read_until(self, end: str, write: Callable[[str], object]) -> Reading[None]:
        """Write out the text before `end` as it arrives, and pass over `end`."""
        plain = re.compile(f"[^{re.escape(end[0])}]+")
        while not (yield from self.accept_exactly(end)):
            write(self.take_available(plain) or (yield from self.take()))


def finish(reading: Reading[T]) -> T:
    """The result of reading a text that has ended."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("A reader waited for more of a text that has ended.")
