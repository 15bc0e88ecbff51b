"""Turns sampling parameters and the output so far into the SamplingMetadata for the next token."""

import copy
import math
from array import array
from collections import deque
from collections.abc import Collection, Iterable

from ringserve.request import SamplingParams
from ringserve.step import SamplingMetadata

_MASK = (1 << 64) - 1
_GREEDY_BELOW = 1e-5  # a smaller temperature would overflow the logits


def uniform(seed: int, index: int) -> float:
    """The `index`-th number of SplitMix64, so a draw depends on nothing but seed and place."""
    x = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return ((x ^ x >> 31) >> 11) / (1 << 53)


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


class Draws:
    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt: "array[int]",
        horizon: int | None,
        stop_token_ids: Collection[int],
    ) -> None:
        self._params = params
        self._seed = seed
        self._stop_token_ids = stop_token_ids
        self._seen = None
        if params.repetition_penalty != 1:
            self._seen = SeenTokens(prompt[-horizon:] if horizon else prompt, horizon)
        elif params.frequency_penalty or params.presence_penalty:
            self._seen = SeenTokens((), horizon)
        bias = params.logit_bias or {}
        self._bias = (array("i", bias), array("f", bias.values())) if bias else None

    def accept(self, token_id: int) -> None:
        if self._seen is not None:
            self._seen.add(token_id)

    @property
    def depend_on_output(self) -> bool:
        return self._seen is not None

    def after(self, token_id: int) -> "Draws":
        """The draws that would follow a token. These, and the Draws that they gave, stay."""
        if self._seen is None:
            return self
        twin = copy.copy(self)
        twin._seen = self._seen.copy()
        twin.accept(token_id)
        return twin

    def draw(self, index: int, allowed: "array[int] | None") -> SamplingMetadata:
        """How to sample output token `index`. With a mask, the grammar says when to stop."""
        params = self._params
        draw = SamplingMetadata(allowed=allowed)
        if params.temperature >= _GREEDY_BELOW:
            draw.temperature, draw.min_p = params.temperature, params.min_p
            draw.top_k, draw.top_p = max(0, min(params.top_k, 1 << 30)), params.top_p
            draw.uniform = uniform(self._seed, index)
        if self._seen is not None:
            draw.seen_ids, draw.seen_counts = self._seen.ids, self._seen.output_counts
            draw.repetition_penalty = params.repetition_penalty
            draw.frequency_penalty = params.frequency_penalty
            draw.presence_penalty = params.presence_penalty
        if self._bias is not None:
            draw.bias_ids, draw.bias_values = self._bias
        if index < params.min_tokens:
            ids, values = self._bias or (array("i"), array("f"))
            # Beside a grammar that allows nothing else, a stop token must stay possible.
            penalty = -math.inf if allowed is None else -1e4
            draw.bias_ids = ids + array("i", self._stop_token_ids)
            draw.bias_values = values + array("f", [penalty] * len(self._stop_token_ids))
        return draw
