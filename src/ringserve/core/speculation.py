"""`--speculative-config`, and prompt lookup: drafts what followed the same tokens earlier."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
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

_LOOKUP_NAMES = ("ngram", "[ngram]")


@dataclass(frozen=True)
class Speculation:
    """The fields of vLLM's `--speculative-config` for its ngram method."""

    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int


@dataclass(frozen=True, kw_only=True)
class DraftModelConfig:
    """The same for its draft_model method. None takes the target's flag."""

    model: str
    num_speculative_tokens: int
    revision: str | None = None
    quantization: str = "auto"  # "auto": int8 on the cpu backend; "none": as in the checkpoint
    kv_cache_dtype: str | None = None
    max_model_len: int = 1024  # the window of the draft's rings
    draft_tensor_parallel_size: int = 1
    enforce_eager: bool | None = None
    attention_backend: str | None = None


def parse_speculation(config: Mapping[str, Any] | None) -> Speculation | DraftModelConfig | None:
    if config is None:
        return None
    given = {name: value for name, value in config.items() if value is not None}
    if given.get("model") in _LOOKUP_NAMES:  # vLLM's older spelling
        given.setdefault("method", given.pop("model"))
    methods = ("draft_model",) if "model" in given else _LOOKUP_NAMES
    if (method := given.pop("method", "draft_model")) not in methods:
        raise StartupError(
            '--speculative-config has two methods: {"method": "ngram", "num_speculative_tokens": '
            '5} and {"method": "draft_model", "model": NAME, "num_speculative_tokens": 5}.'
        )
    names = [each.name for each in fields(DraftModelConfig if "model" in given else Speculation)]
    if unknown := sorted(given.keys() - set(names)):
        raise StartupError(
            f"--speculative-config does not support {', '.join(unknown)} with the method "
            f"{method}. Its fields are method, {', '.join(names)}."
        )
    try:
        check_count("num_speculative_tokens", given.get("num_speculative_tokens", 0), 1, MAX_DRAFT)
        return _parse_draft_model(given) if "model" in given else _parse_lookup(given)
    except RequestError as error:
        raise StartupError(f"In --speculative-config, {error}") from None


def _parse_draft_model(given: dict[str, Any]) -> DraftModelConfig:
    for name, value in given.items():
        if name in ("num_speculative_tokens", "max_model_len", "draft_tensor_parallel_size"):
            check_count(name, value, 1)
        elif not isinstance(value, bool if name == "enforce_eager" else str):
            kind = "true or false" if name == "enforce_eager" else "a string"
            raise RequestError(f"{name} must be {kind}.")
    return DraftModelConfig(**given)


def _parse_lookup(given: dict[str, Any]) -> Speculation:
    shortest, longest = given.get("prompt_lookup_min"), given.get("prompt_lookup_max")
    check_count("prompt_lookup_min", shortest, 1, MAX_LOOKUP)
    check_count("prompt_lookup_max", longest, shortest or 1, MAX_LOOKUP)
    longest = longest or max(shortest or 1, DEFAULT_LOOKUP[1])
    shortest = shortest or min(longest, DEFAULT_LOOKUP[0])
    return Speculation(given["num_speculative_tokens"], shortest, longest)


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
