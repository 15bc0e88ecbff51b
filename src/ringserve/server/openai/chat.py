"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any

from ringserve.errors import RequestError
from ringserve.frontend.outputs import Delta
from ringserve.request import Request
from ringserve.server.openai.job import Caller, Job, Piece, Writer
from ringserve.server.openai.params import (
    engine_request,
    length_check,
    sampling_params,
    structured_outputs,
    truncated,
)
from ringserve.server.openai.schemas import ChatBody
from ringserve.server.openai.scores import ScoreWriter
from ringserve.server.openai.tokenization import chat_prompt
from ringserve.server.service import Service
from ringserve.text.replies import CallArguments, CallStart, Content, Event, Reasoning, ToolCall
from ringserve.text.tokenizer import Tokenizer


def start_chat(service: Service, body: ChatBody, caller: Caller) -> Job:
    service.check_model(body.model)
    engine = service.engine
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    prompt = chat_prompt(service, body, body.messages, length_check(service, body))
    token_ids = truncated(service, body, prompt.token_ids)
    plan = engine.inputs.plan_reply(
        token_ids,
        tools=body.tools,
        tool_choice=body.tool_choice,
        response_format=body.response_format,
        structured_outputs=structured_outputs(body),
        parallel_tool_calls=body.parallel_tool_calls,
        stream_calls=body.stream,
    )
    logprobs = body.top_logprobs if body.logprobs else None
    params = sampling_params(
        service, body, len(token_ids), max_tokens=body.max_tokens, logprobs=logprobs
    )
    pinned = prompt.pinned_tokens
    if body.truncation_side == "left":
        pinned -= len(prompt.token_ids) - len(token_ids)
    pinned = max(0, min(pinned, len(token_ids)))
    request = engine_request(body, caller, token_ids, plan.apply(params), pinned)
    return Job(service, body, caller, [_ChatWriter(request, body, engine.tokenizer)], plan)


class _ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: Request, body: ChatBody, tokenizer: Tokenizer) -> None:
        super().__init__(request, repeats=int(body.return_token_ids))
        self._body = body
        self._scores = ScoreWriter(tokenizer, body.return_tokens_as_token_ids)
        self._calls = [0] * body.n
        # What is said of the prompt stands beside the choices, once.
        self._about_prompt: dict[str, Any] = {}
        if body.prompt_logprobs is not None:
            self._about_prompt["prompt_logprobs"] = [None]
        if body.return_token_ids:
            self._about_prompt["prompt_token_ids"] = list(request.prompt_token_ids)

    def opening(self) -> Iterator[Piece]:
        for index in range(self._body.n):
            yield _piece(index, {"role": "assistant", "content": ""})

    def pieces(self, delta: Delta) -> Iterator[Piece]:
        if delta.prompt_scores:
            self._about_prompt["prompt_logprobs"] += self._scores.prompt(delta.prompt_scores)
        extra: dict[str, Any] = {}
        if self._body.logprobs:
            extra["logprobs"] = self._scores.chat(delta.tokens)
        if self._body.return_token_ids:
            extra["token_ids"] = [token.token_id for token in delta.tokens]
        change = self._change(delta.index, delta.events)
        if delta.finish_reason:
            extra |= {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        if change or extra:
            piece = _piece(delta.index, change)
            yield piece | extra if extra else piece

    def chunk(self, envelope: dict[str, Any], piece: Piece) -> dict[str, Any]:
        chunk = {**envelope, "choices": [piece], **self._about_prompt}
        self._about_prompt.clear()
        return chunk

    def whole(self, choices: list[Piece]) -> dict[str, Any]:
        for choice in choices:
            message = {"refusal": None, "reasoning": None} | choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            if "tool_calls" in message and not message["content"]:
                message["content"] = None
            choice["message"] = message
        return {"choices": choices} | self._about_prompt

    def _change(self, index: int, events: list[Event]) -> dict[str, Any]:
        change: dict[str, Any] = {}
        for event in events:
            if isinstance(event, Content):
                change["content"] = change.get("content", "") + event.text
            elif isinstance(event, CallArguments):
                more = {"index": self._calls[index] - 1, "function": {"arguments": ""}}
                change.setdefault("tool_calls", [more])[-1]["function"]["arguments"] += event.text
            elif isinstance(event, CallStart) or (
                isinstance(event, ToolCall) and not self._body.stream
            ):
                arguments = event.arguments if isinstance(event, ToolCall) else ""
                function = {"name": event.name, "arguments": arguments}
                call = {"index": self._calls[index], "id": event.id, "type": "function"}
                change.setdefault("tool_calls", []).append(call | {"function": function})
                self._calls[index] += 1
            elif isinstance(event, Reasoning) and self._body.include_reasoning:
                # vLLM renamed the field, and clients read one name or the other.
                reasoning = change.get("reasoning", "") + event.text
                change |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return change


def _piece(index: int, change: dict[str, Any]) -> Piece:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}
