"""`watch --pin-by`: keeps the latest line for each key in the model's view."""

import re
from collections.abc import Callable
from hashlib import sha256

from ringserve.client import Appended, Stream, StreamError


class KeyedPins:
    """When the pins are full, the key that has been quiet for longest loses its pin."""

    def __init__(
        self, stream: Stream, pattern: re.Pattern[str], notice: Callable[[str], None]
    ) -> None:
        self._stream = stream
        self._pattern = pattern
        self._notice: Callable[[str], None] | None = notice
        self._names: dict[str, None] = {}  # least recently updated first

    def name(self, text: str) -> str | None:
        """The pin's name for a line that has a key: its groups, or else its whole match."""
        if (match := self._pattern.search(text)) is None:
            return None
        # A digest, because a key may be empty or longer than a pin's name may be.
        return sha256(repr(match.groups() or match[0]).encode()).hexdigest()[:16]

    def append(self, text: str, name: str, logprobs: bool) -> Appended:
        while True:
            try:
                appended = self._stream.append(text, pin=name, logprobs=logprobs)
            except StreamError as error:
                if error.code != "pin_budget_exceeded":
                    raise
                self._say_full()
                # Bytes bound tokens, so a line that may never fit costs no other key its pin.
                fits = len(text.encode()) <= self._stream.info.pin_budget
                others = [each for each in self._names if each != name]
                if fits and others:
                    self._unpin(others[0])
                    continue
                self._unpin(name)  # its old line is out of date
                return self._stream.append(text, logprobs=logprobs)
            self._names.pop(name, None)
            self._names[name] = None
            return appended

    def _unpin(self, name: str) -> None:
        if name in self._names:
            del self._names[name]
            self._stream.unpin(name)

    def _say_full(self) -> None:
        if self._notice is not None:
            tokens, keys = self._stream.info.pin_budget, self._stream.info.limits["max_pins"]
            self._notice(
                f"The pins are full ({tokens} tokens or {keys:.0f} keys), so some keys are not "
                "kept. Raise --pin-budget, or narrow --pin-by."
            )
            self._notice = None
