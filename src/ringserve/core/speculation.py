"""Speculative decoding by prompt lookup: drafts what followed the same tokens earlier."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ringserve.errors import RequestError, StartupError
from ringserve.request import check_count
from ringserve.scheduling.ring import MAX_DRAFT

HISTORY = 8192  # the latest tokens, which are searched
MAX_LOOKUP = 64
DEFAULT_LOOKUP = (2, 4)
WORTHWHILE = 0.35  # the chance of being right at which a guessed token pays for its arithmetic
FIRST_RATE = 0.5
RATE_WEIGHT = 0.125
# A step with a draft cannot be scheduled ahead. Drafts are worth that loss only while they gain
# this share of the tokens.
LEAST_GAIN = 0.12
GAIN_WEIGHT = 1 / 32


@dataclass(frozen=True)
class Speculation:
    """The fields of vLLM's `--speculative-config` for its ngram method."""

    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Speculation":
        names = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
        methods = [config[key] for key in ("method", "model") if config.get(key) is not None]
        if not methods or any(method not in ("ngram", "[ngram]") for method in methods):
            raise StartupError(
                "--speculative-config supports prompt lookup only, with no draft model. Use "
                '{"method": "ngram", "num_speculative_tokens": 5}.'
            )
        if unknown := sorted(config.keys() - {"method", "model", *names}):
            raise StartupError(
                f"--speculative-config does not support {', '.join(unknown)}. "
                f"Its fields are method, {', '.join(names)}."
            )
        tokens, shortest, longest = (config.get(name) for name in names)
        try:
            check_count(names[0], 0 if tokens is None else tokens, 1, MAX_DRAFT)
            check_count(names[1], shortest, 1, MAX_LOOKUP)
            check_count(names[2], longest, shortest or 1, MAX_LOOKUP)
        except RequestError as error:
            raise StartupError(f"In --speculative-config, {error}") from None
        longest = longest or max(shortest or 1, DEFAULT_LOOKUP[1])
        return cls(tokens or 1, shortest or min(longest, DEFAULT_LOOKUP[0]), longest)


class Drafter:
    """Predicts every token, which is nearly free, and drafts only where that has been right.

    The history is a string of one character per token, so that a search is one `rfind` and there
    is no index to grow.
    """

    def __init__(self, speculation: Speculation, history: Iterable[int]) -> None:
        self._speculation = speculation
        self._history = "".join(map(chr, history))
        self._hit_rates = [FIRST_RATE] * (speculation.prompt_lookup_max + 1)  # by match length
        self._match = 0  # the length of the longest suffix that stands earlier too, or 0
        self._source = 0  # where the text went on after it, the last time
        self._gain = 2 * LEAST_GAIN  # the share of recent tokens that drafts would have had right

    @property
    def pays(self) -> bool:
        return self._gain >= LEAST_GAIN

    def accept(self, token_id: int) -> None:
        token, gained = chr(token_id), False
        if self._match:
            hit = self._history[self._source] == token
            gained = hit and self._hit_rates[self._match] >= WORTHWHILE
            self._hit_rates[self._match] += RATE_WEIGHT * (hit - self._hit_rates[self._match])
        self._gain += GAIN_WEIGHT * (gained - self._gain)
        history = self._history = self._history[1 - HISTORY :] + token
        self._match, end = 0, len(history) - 1
        longest = min(self._speculation.prompt_lookup_max, end)
        for length in range(self._speculation.prompt_lookup_min, longest + 1):
            if (found := history.rfind(history[-length:], 0, end)) < 0:
                break
            self._match, self._source = length, (end := found + length)

    def draft(self, most: int) -> "array[int]":
        tokens, chance = array("i"), 1.0
        period = len(self._history) - self._source  # a guess that reaches the end repeats itself
        for index in range(min(most, self._speculation.num_speculative_tokens) * bool(self._match)):
            chance *= self._hit_rates[min(self._match + index, len(self._hit_rates) - 1)]
            if chance < WORTHWHILE:
                break
            tokens.append(ord(self._history[self._source + index % period]))
        return tokens
