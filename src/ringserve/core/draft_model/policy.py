"""What a guess is worth and what it costs, both as measured while serving.

Costs are stated in tokens: those that the engine would have made in the same time, at its recent
rate. A guess is worth its chance of being kept, so it pays when that chance is above its cost.
"""

import math
from collections import deque
from dataclasses import dataclass

_CONFIDENCE_BINS = 5
_FIRST_ACCEPTANCE = 0.7
_ACCEPTANCE_WEIGHT = 1 / 24
_RATE_WEIGHT = 1 / 16
_PACE_WEIGHT, _SIZE_WEIGHT = 1 / 4, 1 / 16
_UNTIMED_GROWTH = 1.05  # of a step's time with each token, until that size has been timed
_SIZE_MEMORY = 256  # steps after which a size that looked slow may be tried again


class Acceptance:
    """How often one sequence's guesses were right, by the draft model's confidence in them."""

    def __init__(self) -> None:
        self.mean = _FIRST_ACCEPTANCE
        # Until the sequence shows otherwise, a guess is right a little more often than it claims.
        self._rates = [0.1 + 0.9 * (i + 0.6) / _CONFIDENCE_BINS for i in range(_CONFIDENCE_BINS)]

    def chance(self, logprob: float) -> float:
        return self._rates[_bin(logprob)]

    def observe(self, logprob: float, was_right: bool) -> None:
        self.mean += _ACCEPTANCE_WEIGHT * (was_right - self.mean)
        self._rates[_bin(logprob)] += _ACCEPTANCE_WEIGHT * (was_right - self.chance(logprob))


def _bin(logprob: float) -> int:
    return min(int(math.exp(logprob) * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)


@dataclass(slots=True)
class _StepSize:
    seconds: float
    count: int = 1
    last_seen: int = 0


class StepTimes:
    """The time of a step, for each number of tokens.

    It does not grow evenly: one token more than a kernel's tile holds can add 40%. The host's pace
    and the depth of the context change all sizes alike, so every step corrects all of them.
    """

    def __init__(self) -> None:
        self._sizes: dict[int, _StepSize] = {}
        self._steps = 0

    def seconds(self, tokens: int) -> float:
        known = max((each for each in self._sizes if each <= tokens), default=min(self._sizes))
        return self._sizes[known].seconds * _UNTIMED_GROWTH ** (tokens - known)

    def observe(self, tokens: int, seconds: float) -> None:
        expected = self.seconds(tokens) if self._sizes else seconds
        seconds = min(seconds, 2 * expected)  # a stall of the host says little
        size = self._sizes.setdefault(tokens, _StepSize(expected))
        self._steps = size.last_seen = self._steps + 1
        size.count += 1
        size.seconds += max(1 / size.count, _SIZE_WEIGHT) * (seconds - size.seconds)
        pace = 1 + _PACE_WEIGHT * (seconds / size.seconds - 1)
        for key, each in list(self._sizes.items()):
            each.seconds *= pace
            if each.last_seen <= self._steps - _SIZE_MEMORY:
                del self._sizes[key]


class DraftCosts:
    def __init__(self) -> None:
        self._target = StepTimes()
        # The least of these counts, so that one quick step undoes any number of slow ones.
        self._draft_steps: deque[float] = deque(maxlen=8)
        self._unpaid = 0.0  # seconds of drafting since the target's last step
        self._tokens = self._seconds = 0.0  # the means of a round

    def in_tokens(self, step_tokens: int, sequences: int) -> tuple[float, float]:
        """The costs of one draft step, and of verifying one more guess in a step of this size."""
        if not self._seconds:
            return 0.0, 0.0
        seconds = self._target.seconds(step_tokens)
        longer = max(0.0, self._target.seconds(step_tokens + 1) - seconds)
        rate = max(self._tokens / self._seconds, sequences / seconds)
        return rate * min(self._draft_steps, default=0.0), rate * longer

    def observe_draft(self, seconds: float) -> None:
        self._draft_steps.append(seconds)
        self._unpaid += seconds

    def observe_target(self, step_tokens: int, sampled: int, seconds: float) -> None:
        self._target.observe(step_tokens, seconds)
        self._tokens += _RATE_WEIGHT * (sampled - self._tokens)
        self._seconds += _RATE_WEIGHT * (seconds + self._unpaid - self._seconds)
        self._unpaid = 0.0
