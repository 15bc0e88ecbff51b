"""Fits the prompt tokens of a step to the time that a running generation may wait for a token."""

from ringserve.scheduling.budget import TokenBudget
from ringserve.scheduling.scheduled import ScheduledSequence

FEWEST_TOKENS = 4  # so that prompts end even when decoding alone misses the target
AIM = 0.9  # of the target, which leaves room for noise


class Pacer:
    """Scales the budget by target / time, which settles on the target from either side.

    A model of each token's cost would need the depth of every sequence and the machine's load.
    The last step's time already reflects both.
    """

    def __init__(self, budget: TokenBudget, target_seconds: float) -> None:
        self._budget = budget
        self._most = budget.prefill_tokens
        self._aim = AIM * target_seconds
        self._set(FEWEST_TOKENS)

    def observe(self, batch: list[ScheduledSequence], seconds: float) -> None:
        sizes = [scheduled.end - scheduled.start for scheduled in batch]
        prefill = sum(size for size in sizes if size > 1)
        if not prefill or 1 not in sizes:
            return
        fitting = prefill * self._aim / max(seconds, 1e-9)
        if seconds > self._aim:
            self._set(int(fitting))
        else:
            self._set(max(self._budget.prefill_tokens, min(round(fitting), 2 * prefill)))

    def _set(self, tokens: int) -> None:
        self._budget.prefill_tokens = min(self._most, max(FEWEST_TOKENS, tokens))
