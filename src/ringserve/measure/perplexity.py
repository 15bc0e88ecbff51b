"""Perplexity of a text, read through a ring."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ringserve.errors import RequestError
from ringserve.frontend.engine import Engine
from ringserve.request import Request, SamplingParams


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    perplexity: float
    tokens: int
    scored_tokens: int
    window: int | None  # None for a model that can have no ring
    attention_sinks: int | None
    evicted_tokens: int


def measure_perplexity(
    engine: Engine, token_ids: Sequence[int], last: int | None, advance: Callable[[int], None]
) -> Perplexity:
    """Score each token but the first, with the engine's default ring, and average the `last`."""
    if len(token_ids) < 2:
        raise RequestError("The text has fewer than 2 tokens, so there is nothing to score.")
    window = engine.config.window or engine.default_window or None
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, window=window)
    logprobs: deque[float] = deque(maxlen=last)
    generation = engine.submit(Request(prompt_token_ids=token_ids, params=params))
    try:
        for delta in generation:
            logprobs.extend(token.logprob for token in delta.prompt_scores)
            advance(len(delta.prompt_scores))
    finally:
        generation.cancel()
    return Perplexity(
        perplexity=math.exp(-math.fsum(logprobs) / len(logprobs)),
        tokens=len(token_ids),
        scored_tokens=len(logprobs),
        window=window,
        attention_sinks=engine.config.attention_sinks if window else None,
        evicted_tokens=delta.evicted_tokens,
    )
