"""`/v1/completions`."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from ringserve.errors import RequestError
from ringserve.frontend.outputs import Delta
from ringserve.request import Request
from ringserve.server.http.limits import MAX_TOTAL_CHOICES
from ringserve.server.openai.job import Caller, CompletionJob, Job, Piece, Writer
from ringserve.server.openai.params import (
    engine_request,
    length_check,
    sampling_params,
    score_writer,
    structured_outputs,
    truncated,
)
from ringserve.server.openai.schemas import CompletionBody
from ringserve.server.openai.scores import ScoreWriter
from ringserve.server.service import Service
from ringserve.step import ScoredToken

DEFAULT_MAX_TOKENS = 16


def start_completion(service: Service, body: CompletionBody, caller: Caller) -> Job:
    service.check_model(body.model)
    tokenizer = service.engine.tokenizer
    prompts = _prompts(body)
    limit = min(MAX_TOTAL_CHOICES, service.engine.config.max_num_queued_reqs)
    if len(prompts) > 1 and len(prompts) * body.n > limit:
        raise RequestError(f"The number of prompts times n may be at most {limit}.", param="prompt")
    plan = service.engine.inputs.plan_reply(
        None, response_format=body.response_format, structured_outputs=structured_outputs(body)
    )
    # The engine scores a prompt once, for `echo` and `prompt_logprobs` together.
    wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
    chosen = {
        "max_tokens": body.max_tokens
        if "max_tokens" in body.model_fields_set
        else DEFAULT_MAX_TOKENS,
        "logprobs": body.logprobs,
        "prompt_logprobs": max((count for count in wanted if count is not None), default=None),
    }
    writers, new_scores = [], partial(score_writer, service, body)
    for number, prompt in enumerate(prompts):
        if isinstance(prompt, str):
            check = length_check(service, body)
            whole = service.engine.inputs.prompt(
                prompt, body.add_special_tokens, check_length=check
            )
        else:
            whole = array("i", prompt)
        token_ids = truncated(service, body, whole)
        params = plan.apply(sampling_params(service, body, len(token_ids), **chosen))
        echo = ""
        if body.echo:
            verbatim = isinstance(prompt, str) and len(token_ids) == len(whole)
            echo = str(prompt) if verbatim else tokenizer.decode(token_ids, False)
        request = engine_request(body, caller, token_ids, params)
        writers.append(_CompletionWriter(request, body, new_scores, number * body.n, echo))
    return CompletionJob(service, body, caller, writers, plan)


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    prompt = body.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = cast("list[str | list[int]]", [prompt] if is_one else prompt)
    # Checked here, since a tokenizer may give an empty text a start token.
    if not all(prompts):
        raise RequestError("The prompt is empty. Send at least one token.", param="prompt")
    return prompts


class _CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        request: Request,
        body: CompletionBody,
        new_scores: Callable[[], ScoreWriter],
        first_index: int,
        echo: str,
    ) -> None:
        super().__init__(request, body.n * (body.echo + body.return_token_ids))
        self._body = body
        self._first_index = first_index
        self._echo = echo
        self._prompt_scores = new_scores()
        self._scores = [new_scores() for _ in range(body.n)]
        self._echoes_scores = body.echo and body.logprobs is not None
        scored = request.params.prompt_logprobs is not None
        self._scores_to_come = len(request.prompt_token_ids) - 1 if scored else 0
        self._held: list[Delta] = []  # only choice 0 scores the prompt, and others may outrun it

    def opening(self) -> Iterator[Piece]:
        fields: dict[str, Any] = {}
        if self._body.echo:
            fields["text"] = self._echo
        if self._echoes_scores:
            first = ScoredToken(self.request.prompt_token_ids[0])
            fields["logprobs"] = self._prompt_scores.completion([first], scored=False)
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None]
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = list(self.request.prompt_token_ids)
        yield from self._for_every_choice(fields)

    def pieces(self, delta: Delta) -> Iterator[Piece]:
        body = self._body
        if delta.prompt_scores:
            fields: dict[str, Any] = {}
            if self._echoes_scores:
                fields["logprobs"] = self._prompt_scores.completion(
                    _with_top(delta.prompt_scores, body.logprobs)
                )
            if body.prompt_logprobs is not None:
                fields["prompt_logprobs"] = self._prompt_scores.prompt(
                    _with_top(delta.prompt_scores, body.prompt_logprobs)
                )
            yield from self._for_every_choice(fields)
            self._scores_to_come -= len(delta.prompt_scores)
        if delta.tokens or delta.text or delta.finish_reason:
            self._held.append(delta)
        if not self._scores_to_come:
            held, self._held = self._held, []
            yield from map(self._output, held)

    def whole(self, choices: list[Piece]) -> dict[str, Any]:
        return {"choices": [{"prompt_logprobs": None} | choice for choice in choices]}

    def _output(self, delta: Delta) -> Piece:
        body = self._body
        piece = self._piece(delta.index) | {
            "text": delta.text,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if body.logprobs is not None:
            piece["logprobs"] = self._scores[delta.index].completion(delta.tokens)
        if body.return_token_ids:
            piece["token_ids"] = [token.token_id for token in delta.tokens]
        return piece

    def _for_every_choice(self, fields: dict[str, Any]) -> Iterator[Piece]:
        if fields:
            for index, scores in enumerate(self._scores):
                scores.offset = self._prompt_scores.offset
                yield self._piece(index) | fields

    def _piece(self, index: int) -> Piece:
        return {
            "index": self._first_index + index,
            "text": "",
            "logprobs": None,
            "finish_reason": None,
            "stop_reason": None,
            "prompt_token_ids": None,
            "token_ids": None,
        }


def _with_top(scores: Sequence[ScoredToken], count: int | None) -> list[ScoredToken]:
    return [replace(score, top=score.top[:count]) for score in scores]
