"""What callers ask of the engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ringserve.config import EngineConfig
from ringserve.errors import RequestError, StartupError

MAX_CHOICES = 128
MAX_LOGPROBS = 20  # by default, and on a GPU
MOST_LOGPROBS = 1024  # that --max-logprobs can allow
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in stop_token_ids, and in logit_bias
MAX_COUNT = 1 << 53  # the largest whole number that every JSON reader keeps exactly

_OVERRIDES = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "max_new_tokens"),
)

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that the output must have. Set exactly one field."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate, under vLLM's names, with `window` and `attention_sinks` beside them."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: all
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16  # None: to the context's end, or for one window. 0: score only
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    window: int | None = None
    attention_sinks: int | None = None

    def __post_init__(self) -> None:
        check_count("n", self.n, 1, MAX_CHOICES)
        check_count("top_k", self.top_k, -1)
        check_count("seed", self.seed, -(1 << 63), (1 << 64) - 1)
        check_count("max_tokens", self.max_tokens, 0)
        most = MAX_COUNT if self.max_tokens is None else self.max_tokens
        check_count("min_tokens", self.min_tokens, 0, most)
        check_count("logprobs", self.logprobs, 0, MOST_LOGPROBS)
        check_count("prompt_logprobs", self.prompt_logprobs, 0, MOST_LOGPROBS)
        check_count("window", self.window, 1)
        check_count("attention_sinks", self.attention_sinks, 0)
        _check_number("temperature", self.temperature, 0, 100)
        _check_number("top_p", self.top_p, 0, 1, above=True)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("presence_penalty", self.presence_penalty, -2, 2)
        _check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_number("repetition_penalty", self.repetition_penalty, 0, 100, above=True)
        _check_length("logit_bias", len(self.logit_bias or ()), MAX_LISTED_TOKENS)
        _check_length("stop_token_ids", len(self.stop_token_ids or ()), MAX_LISTED_TOKENS)
        _check_length("stop", len(self.stop_strings), MAX_STOP_STRINGS)
        for bias in (self.logit_bias or {}).values():
            _check_number("logit_bias", bias, -100, 100)
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop_strings):
            raise RequestError(
                f"Each stop string must have 1 to {MAX_STOP_LENGTH} characters.", param="stop"
            )

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


def limited_to(params: SamplingParams, max_tokens: int) -> SamplingParams:
    """A copy with this `max_tokens`, and a `min_tokens` that fits it."""
    return replace(params, max_tokens=max_tokens, min_tokens=min(params.min_tokens, max_tokens))


def sampling_overrides(config: EngineConfig) -> dict[str, Any]:
    """Check --override-generation-config, and give its fields SamplingParams' names."""
    overrides: dict[str, Any] = {}
    for name, value in (config.override_generation_config or {}).items():
        if name not in _OVERRIDES or not isinstance(value, int | float):
            raise StartupError(
                f"--override-generation-config cannot set {name} so. "
                f"It takes numbers for {', '.join(_OVERRIDES)}."
            )
        overrides["max_tokens" if name == "max_new_tokens" else name] = value
    try:
        SamplingParams(**overrides)
    except RequestError as error:
        raise StartupError(f"--override-generation-config: {error}") from None
    return overrides


def check_count(name: str, value: int | None, low: int, high: int = MAX_COUNT) -> None:
    """Refuse a value that is neither None nor a whole number in `low..high`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise RequestError(f"{name} must be a whole number from {low} to {high}.", param=name)


def _check_number(name: str, value: float, low: float, high: float, above: bool = False) -> None:
    if not low <= value <= high or math.isnan(value) or (above and value == low):
        bound = "above" if above else "at least"
        raise RequestError(f"{name} must be {bound} {low} and at most {high}.", param=name)


def _check_length(name: str, length: int, limit: int) -> None:
    if length > limit:
        raise RequestError(f"{name} has {length} entries; send at most {limit}.", param=name)


@dataclass(kw_only=True)
class Request:
    """One prompt, to be continued `params.n` times."""

    prompt_token_ids: Sequence[int]
    params: SamplingParams
    pinned_tokens: int = 0  # with a window, this many leading tokens stay, beside the window
    owner: str = ""  # the API key's identity; cached prefixes never cross owners
    cache_salt: str | None = None
    user: str | None = None  # narrows erasure
    priority: int = 0  # lower goes first, among the owner's requests
    connection: str | None = None  # its cache is kept for this connection alone, until erased
    roll_context: bool = False  # as --roll-context, for this request
