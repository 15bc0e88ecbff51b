"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopScanner:
    """Holds back any text that may turn out to start a stop string.

    The stop string that is completed first wins, and the longest of those that end together, so
    the result does not depend on how the text was cut into pieces.
    """

    def __init__(self, stops: Iterable[str], include: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._include = include
        self._held = ""
        self.matched: str | None = None

    @property
    def holding(self) -> bool:
        """Whether `flush` would return text."""
        return bool(self._held)

    def push(self, text: str) -> str:
        """The text that is now safe to send. After a match there is no more."""
        if self.matched is not None:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop)) >= 0
        ]
        if matches:
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._include else start]
        safe = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, once it is known that no more text follows."""
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
