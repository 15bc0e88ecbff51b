"""Remembers enough of the latest generate to say how many of its tokens a rewind takes back."""

from bisect import bisect_left, bisect_right
from collections import deque

from ringserve.errors import RequestError
from ringserve.protocol.frames import RewindFrame


class RewindLog:
    def __init__(self, max_rewind: int) -> None:
        self._max_rewind = max_rewind
        self._tokens = 0
        # The text's length after each of the latest tokens, and before the first of them.
        self._ends = deque([0], maxlen=max_rewind + 1)

    def add(self, chars_so_far: int) -> None:
        self._tokens += 1
        self._ends.append(chars_so_far)

    def take_back(self, command: RewindFrame) -> int:
        ends = self._ends
        if command.keep_chars is not None:
            param, keep, most, fewest = "keep_chars", command.keep_chars, ends[-1], ends[0]
        else:
            param, keep = "keep_tokens", command.keep_tokens or 0
            most, fewest = self._tokens, self._tokens - len(ends) + 1
        if not fewest <= keep <= most:
            raise RequestError(
                f"{param} must be from {fewest} to {most}: a rewind stays within the latest "
                f"generate and takes back at most max_rewind ({self._max_rewind}) tokens.",
                param=param,
                code="cannot_rewind",
            )
        count = self._tokens - keep
        if command.keep_chars is not None:
            # A token that was heard in part goes, and so do the bytes of an unfinished character.
            heard = ends[bisect_right(ends, keep) - 1]
            count = len(ends) - 1 - bisect_left(ends, heard)
        for _ in range(count):
            ends.pop()
        self._tokens -= count
        return count
