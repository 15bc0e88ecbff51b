"""What `LLM` returns, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ringserve.frontend.outputs import Delta
from ringserve.request import Request
from ringserve.step import ScoredToken
from ringserve.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None  # these two need SamplingParams.logprobs
    logprobs: list[dict[int, Logprob]] | None = None  # the token itself, then the likeliest
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    evicted_tokens: int = 0

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


def assemble(
    request_id: str,
    prompt: str | None,
    request: Request,
    deltas: Sequence[Delta],
    tokenizer: Tokenizer,
) -> RequestOutput:
    """Join all the deltas of a request."""
    params = request.params
    scores: list[dict[int, Logprob] | None] = [None]
    choices: list[list[Delta]] = [[] for _ in range(params.n)]
    for delta in deltas:
        scores += (_logprobs(token, tokenizer) for token in delta.prompt_scores)
        choices[delta.index].append(delta)
    return RequestOutput(
        request_id=request_id,
        prompt=prompt,
        prompt_token_ids=list(request.prompt_token_ids),
        prompt_logprobs=None if params.prompt_logprobs is None else scores,
        outputs=[_completion(each, params.logprobs is not None, tokenizer) for each in choices],
        num_cached_tokens=choices[0][-1].cached_tokens,
    )


def _completion(deltas: list[Delta], scored: bool, tokenizer: Tokenizer) -> CompletionOutput:
    tokens, last = [token for delta in deltas for token in delta.tokens], deltas[-1]
    return CompletionOutput(
        index=last.index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token.token_id for token in tokens],
        cumulative_logprob=sum(token.logprob for token in tokens) if scored else None,
        logprobs=[_logprobs(token, tokenizer) for token in tokens] if scored else None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        evicted_tokens=last.evicted_tokens,
    )


def _logprobs(token: ScoredToken, tokenizer: Tokenizer) -> dict[int, Logprob]:
    ranked = {token.token_id: (token.logprob, token.rank)}
    for rank, (token_id, logprob) in enumerate(token.top, start=1):
        ranked.setdefault(token_id, (logprob, rank))
    return {
        token_id: Logprob(logprob, rank, tokenizer.token_text(token_id))
        for token_id, (logprob, rank) in ranked.items()
    }
