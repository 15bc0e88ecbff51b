"""The token counts that repetition, frequency and presence penalties act on."""

import copy
from array import array
from collections import deque
from collections.abc import Iterable


class SeenTokens:
    """The distinct tokens of prompt and output, over the last `horizon` tokens if there is one."""

    def __init__(self, prompt: Iterable[int], horizon: int | None) -> None:
        self.ids = array("i")
        self.output_counts = array("i")
        self._totals: list[int] = []
        self._places: dict[int, int] = {}
        self._horizon = horizon
        self._recent: deque[tuple[int, bool]] = deque()
        for token_id in prompt:
            self.add(token_id, is_output=False)

    def latest(self) -> "array[int]":
        """The tokens within the horizon, oldest first."""
        return array("i", (token_id for token_id, _ in self._recent))

    def replace(self, token_ids: "array[int]", num_outputs: int) -> None:
        """Count these instead, of which the last `num_outputs` are output."""
        while self._recent:
            self._remove(*self._recent.popleft())
        for index, token_id in enumerate(token_ids):
            self.add(token_id, index >= len(token_ids) - num_outputs)

    def copy(self) -> "SeenTokens":
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def add(self, token_id: int, is_output: bool = True) -> None:
        place = self._places.setdefault(token_id, len(self.ids))
        if place == len(self.ids):
            self.ids.append(token_id)
            self.output_counts.append(0)
            self._totals.append(0)
        self._totals[place] += 1
        self.output_counts[place] += is_output
        if self._horizon is not None:
            self._recent.append((token_id, is_output))
            if len(self._recent) > self._horizon:
                self._remove(*self._recent.popleft())

    def _remove(self, token_id: int, is_output: bool) -> None:
        place = self._places[token_id]
        self._totals[place] -= 1
        self.output_counts[place] -= is_output
        if not self._totals[place]:
            self._places[self.ids[-1]] = place
            del self._places[token_id]
            for column in (self.ids, self.output_counts, self._totals):
                column[place] = column[-1]
                column.pop()
