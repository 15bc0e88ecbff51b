"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from typing import Any

from ringserve.errors import RequestError
from ringserve.frontend.outputs import Delta
from ringserve.request import Request
from ringserve.scheduling.prefixes import Scope
from ringserve.server.openai.job import Caller, CompletionJob, Job, Piece, Writer
from ringserve.server.openai.params import (
    engine_request,
    length_check,
    sampling_params,
    score_writer,
    structured_outputs,
    truncated,
)
from ringserve.server.openai.schemas import ChatBody, ToolChoice
from ringserve.server.openai.scores import ScoreWriter
from ringserve.server.openai.tokenization import chat_prompt
from ringserve.server.service import Service
from ringserve.text.replies import (
    CallArguments,
    CallStart,
    Content,
    Event,
    Reasoning,
    ReplyPlan,
    ToolCall,
)
from ringserve.text.tools import Tool, check_tools

_MESSAGE_NULLS = dict.fromkeys(("refusal", "reasoning", "annotations", "audio", "function_call"))
_PROMPT_NULLS = dict.fromkeys(("prompt_logprobs", "prompt_token_ids", "prompt_text"))


def start_chat(service: Service, body: ChatBody, caller: Caller) -> Job:
    request, plan = chat_request(service, body, caller, stream_calls=body.stream)
    writer = _ChatWriter(request, body, score_writer(service, body))
    return CompletionJob(service, body, caller, [writer], plan)


def chat_request(
    service: Service, body: ChatBody, caller: Caller, *, stream_calls: bool
) -> tuple[Request, ReplyPlan]:
    """What the engine is asked for a conversation, by this route or by `/v1/responses`."""
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    if body.tool_choice == "none" and service.settings.hides_unusable_tools:
        body.tools = None
    scope = Scope(caller.owner, body.cache_salt, body.user, caller.connection)
    prompt = chat_prompt(service, body, body.messages, length_check(service, body), scope)
    tools, tool_choice = _allowed_tools(body)
    token_ids = truncated(service, body, prompt.token_ids)
    plan = service.engine.inputs.plan_reply(
        token_ids,
        tools=tools,
        tool_choice=tool_choice,
        response_format=body.response_format,
        structured_outputs=structured_outputs(body),
        parallel_tool_calls=body.parallel_tool_calls,
        stream_calls=stream_calls,
    )
    logprobs = body.top_logprobs if body.logprobs else None
    params = sampling_params(
        service, body, len(token_ids), max_tokens=body.max_tokens, logprobs=logprobs
    )
    pinned = prompt.pinned_tokens
    if body.truncation_side == "left":
        pinned -= len(prompt.token_ids) - len(token_ids)
    pinned = max(0, min(pinned, len(token_ids)))
    return engine_request(body, caller, token_ids, plan.apply(params), pinned), plan


def _allowed_tools(body: ChatBody) -> tuple[list[Tool] | None, ToolChoice | None]:
    """`allowed_tools` narrows what may be called, while the prompt still shows every tool."""
    choice = body.tool_choice
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return body.tools, choice
    allowed = choice.get("allowed_tools")
    if isinstance(allowed, dict):
        names = {tool["function"]["name"] for tool in check_tools(allowed.get("tools"))}
        tools = [tool for tool in body.tools or () if tool["function"]["name"] in names]
        if len(tools) == len(names) > 0:
            return tools, allowed.get("mode", "auto")
    raise RequestError("allowed_tools must list some of the request's tools.", param="tool_choice")


class _ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: Request, body: ChatBody, scores: ScoreWriter) -> None:
        super().__init__(request, repeats=int(body.return_token_ids))
        self._body = body
        self._scores = scores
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
        chunk = super().chunk(envelope, piece)
        if self._about_prompt:
            chunk |= self._about_prompt
            self._about_prompt = {}
        return chunk

    def whole(self, choices: list[Piece]) -> dict[str, Any]:
        for choice in choices:
            message = _MESSAGE_NULLS | choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            if "tool_calls" in message and not message["content"]:
                message["content"] = None
            choice["message"] = message
        return {"choices": choices} | _PROMPT_NULLS | self._about_prompt

    def _change(self, index: int, events: Sequence[Event]) -> dict[str, Any]:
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
