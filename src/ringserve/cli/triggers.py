"""What makes `watch` speak up: a line that matches, a line that surprises the model, or silence."""

import argparse
import re
from collections import deque
from collections.abc import Sequence

HISTORY_LINES = 256  # by which the threshold is set
WARM_UP_LINES = 30  # in which the model learns the feed's format, and nothing is surprising
ROUTINE_LINES = 3  # recent ones that differ only in their digits
_ORDINARY_NATS = 3.0  # of one token; a random digit has 2.3
_USUAL_SHARE = 0.9
_FACTOR = 1.25
_MARGIN_NATS = 3.0
_DIGIT = re.compile(r"\d")


def regex(text: str) -> re.Pattern[str]:
    """The argparse type of --when and --pin-by."""
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def surprise(logprobs: Sequence[float | None]) -> float:
    """The nats by which a line's tokens are less likely than ordinary ones.

    A plain sum or mean would be ruled by a feed's random digits, and by the line's length.
    """
    return sum(max(0.0, -each - _ORDINARY_NATS) for each in logprobs if each is not None)


class SurpriseThreshold:
    """Stands above what most recent lines score, so it follows the feed.

    A quantile is not moved by a few incidents. A rare but routine line, such as a heartbeat,
    surprises the model each time, so it must also stand out among the lines of its own pattern.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, str]] = deque(maxlen=HISTORY_LINES)

    def exceeded_by(self, score: float, text: str) -> float | None:
        """Take in a line's score, and return the threshold if the score is above it."""
        pattern, earlier = _DIGIT.sub("0", text), sorted(self._recent)
        self._recent.append((score, pattern))
        if len(earlier) < WARM_UP_LINES:
            return None
        alike = [each for each in earlier if each[1] == pattern]
        groups = [earlier, alike] if len(alike) >= ROUTINE_LINES else [earlier]
        usual = max(group[int(_USUAL_SHARE * len(group))][0] for group in groups)
        threshold = _FACTOR * usual + _MARGIN_NATS
        return threshold if score > threshold else None


class Silence:
    """Reports each gap in the input once. Times are on the monotonic clock."""

    def __init__(self, limit: float, now: float) -> None:
        self._limit = limit
        self._since: float | None = now  # None once this gap was reported

    def check(self, now: float) -> float | None:
        """The gap's length so far, if it has just passed the limit."""
        if self._since is None or (gap := now - self._since) < self._limit:
            return None
        self._since = None
        return gap

    def heard(self, arrived: float) -> float | None:
        """As `check`, for a gap that began and ended while `watch` was busy."""
        gap = self.check(arrived)
        self._since = arrived
        return gap
