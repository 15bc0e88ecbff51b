"""`/v1/completions`."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from ringserve.errors import RequestError
from ringserve.frontend.outputs import Delta
from ringserve.server.http.limits import MAX_TOTAL_CHOICES
from ringserve.server.openai.job import ChoicesJob, Piece
from ringserve.server.openai.params import Caller, RequestBuilder
from ringserve.server.openai.schemas import CompletionBody
from ringserve.server.service import Service
from ringserve.step import ScoredToken
from ringserve.text.replies import ReplyPlan

Prompt = str | list[int]

_NO_OUTPUT = {"text": ""} | dict.fromkeys(
    ("logprobs", "finish_reason", "stop_reason", "prompt_token_ids", "token_ids")
)


class CompletionJob(ChoicesJob):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody, caller: Caller) -> None:
        service.check_model(body.model)
        prompts = _prompts(body, min(MAX_TOTAL_CHOICES, service.engine.config.max_num_queued_reqs))
        builder = RequestBuilder(service, body, caller)
        plan = builder.plan(None)
        self._writers = [
            _PromptWriter(builder, body, plan, prompt, number * body.n)
            for number, prompt in enumerate(prompts)
        ]
        repeats = body.n * (body.echo + body.return_token_ids)
        super().__init__(builder, [writer.request for writer in self._writers], plan, repeats)

    def opening(self) -> Iterator[Piece]:
        for writer in self._writers:
            yield from writer.opening()

    def pieces(self, delta: Delta) -> Iterator[Piece]:
        return self._writers[delta.request].pieces(delta)

    def whole_choice(self, joined: Piece) -> Piece:
        return {"prompt_logprobs": None} | joined


def _prompts(body: CompletionBody, limit: int) -> list[Prompt]:
    prompt = body.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = cast("list[Prompt]", [prompt] if is_one else prompt)
    # Checked here, since a tokenizer may give an empty text a start token.
    if not all(prompts):
        raise RequestError("The prompt is empty. Send at least one token.", param="prompt")
    if len(prompts) > 1 and len(prompts) * body.n > limit:
        raise RequestError(f"The number of prompts times n may be at most {limit}.", param="prompt")
    return prompts


class _PromptWriter:
    """One prompt's request, and the pieces of its choices."""

    def __init__(
        self,
        builder: RequestBuilder,
        body: CompletionBody,
        plan: ReplyPlan,
        prompt: Prompt,
        first_index: int,
    ) -> None:
        engine = builder.service.engine
        if isinstance(prompt, str):
            special, check = body.add_special_tokens, builder.check_length
            whole = engine.inputs.prompt(prompt, special, check_length=check)
        else:
            whole = array("i", prompt)
        token_ids = builder.truncated(whole)
        # The engine scores a prompt once, for `echo` and `prompt_logprobs` together.
        wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
        top = max((count for count in wanted if count is not None), default=None)
        self.request = builder.request(
            token_ids, plan, max_tokens=body.max_tokens, prompt_logprobs=top
        )
        self._echo = ""
        if body.echo:
            verbatim = isinstance(prompt, str) and len(token_ids) == len(whole)
            self._echo = str(prompt) if verbatim else engine.tokenizer.decode(token_ids, False)
        self._body = body
        self._first_index = first_index
        self._prompt_scores = builder.score_writer()
        self._scores = [builder.score_writer() for _ in range(body.n)]
        self._echoes_scores = body.echo and body.logprobs is not None
        self._scores_to_come = 0 if top is None else len(token_ids) - 1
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
                scores = _with_top(delta.prompt_scores, body.logprobs)
                fields["logprobs"] = self._prompt_scores.completion(scores)
            if body.prompt_logprobs is not None:
                scores = _with_top(delta.prompt_scores, body.prompt_logprobs)
                fields["prompt_logprobs"] = self._prompt_scores.prompt(scores)
            yield from self._for_every_choice(fields)
            self._scores_to_come -= len(delta.prompt_scores)
        if delta.tokens or delta.text or delta.finish_reason:
            self._held.append(delta)
        if not self._scores_to_come:
            held, self._held = self._held, []
            yield from map(self._output, held)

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
        return {"index": self._first_index + index, **_NO_OUTPUT}


def _with_top(scores: Sequence[ScoredToken], count: int | None) -> list[ScoredToken]:
    return [replace(score, top=score.top[:count]) for score in scores]
