"""What a guess is worth and what it costs, both as measured while serving.

Costs are stated in tokens: those that the engine would have made in the same time, at its recent
rate. A guess is worth its chance of being kept, so it pays when that chance is above its cost.
"""

import math
from collections import deque

_CONFIDENCE_BINS = 5
_FIRST_ACCEPTANCE = 0.7
_ACCEPTANCE_WEIGHT = 1 / 24
_TIME_WEIGHT = 1 / 32
_RATE_WEIGHT = 1 / 16
# Until steps of different sizes say otherwise, one more token is taken to lengthen a step by this
# share. The belief counts as much as this variance in the steps' sizes.
_FIRST_TOKEN_SHARE, _FIRST_VARIANCE = 0.05, 0.25


class Acceptance:
    """How often one sequence's guesses were right, by the draft model's confidence in them."""

    def __init__(self) -> None:
        self.mean = _FIRST_ACCEPTANCE
        # A draft that is unsure is still right more often than it thinks.
        self._rates = [0.25 + 0.75 * (i + 0.6) / _CONFIDENCE_BINS for i in range(_CONFIDENCE_BINS)]

    def chance(self, logprob: float) -> float:
        return self._rates[_bin(logprob)]

    def observe(self, logprob: float, was_right: bool) -> None:
        self.mean += _ACCEPTANCE_WEIGHT * (was_right - self.mean)
        self._rates[_bin(logprob)] += _ACCEPTANCE_WEIGHT * (was_right - self.chance(logprob))


def _bin(logprob: float) -> int:
    return min(int(math.exp(logprob) * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)


class StepTimes:
    """A line through the times of the latest steps against their tokens, by least squares."""

    def __init__(self) -> None:
        self._count = 0
        self._tokens = self._seconds = 0.0  # the means
        self._variance = self._covariance = 0.0

    @property
    def per_token(self) -> float:
        belief = _FIRST_VARIANCE * _FIRST_TOKEN_SHARE * self._seconds
        slope = (self._covariance + belief) / (self._variance + _FIRST_VARIANCE)
        return min(max(slope, 0.0), self._seconds / max(self._tokens, 1))

    def seconds(self, tokens: int) -> float:
        return self._seconds + self.per_token * (tokens - self._tokens)

    def observe(self, tokens: int, seconds: float) -> None:
        if self._count:  # one stall of the host must not tilt the line
            seconds = min(seconds, 2 * max(self.seconds(tokens), self._seconds))
        self._count += 1
        weight = max(1 / self._count, _TIME_WEIGHT)
        more, longer = tokens - self._tokens, seconds - self._seconds
        self._tokens += weight * more
        self._seconds += weight * longer
        self._variance = (1 - weight) * (self._variance + weight * more * more)
        self._covariance = (1 - weight) * (self._covariance + weight * more * longer)


class DraftCosts:
    def __init__(self) -> None:
        self._target = StepTimes()
        # The least of these counts, so that one quick step undoes any number of slow ones.
        self._draft_steps: deque[float] = deque(maxlen=8)
        self._unpaid = 0.0  # seconds of drafting since the target's last step
        self._tokens = self._seconds = 0.0  # the means of a round

    def in_tokens(self, step_tokens: int, sequences: int) -> tuple[float, float]:
        """The costs of one draft step and of verifying one guess, beside a step of this size."""
        if not self._seconds:
            return 0.0, 0.0
        rate = max(self._tokens / self._seconds, sequences / self._target.seconds(step_tokens))
        return rate * min(self._draft_steps, default=0.0), rate * self._target.per_token

    def observe_draft(self, seconds: float) -> None:
        self._draft_steps.append(seconds)
        self._unpaid += seconds

    def observe_target(self, step_tokens: int, sampled: int, seconds: float) -> None:
        self._target.observe(step_tokens, seconds)
        self._tokens += _RATE_WEIGHT * (sampled - self._tokens)
        self._seconds += _RATE_WEIGHT * (seconds + self._unpaid - self._seconds)
        self._unpaid = 0.0
