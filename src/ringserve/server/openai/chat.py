"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from typing import Any

from ringserve.errors import RequestError
from ringserve.frontend.outputs import Delta
from ringserve.request import Request
from ringserve.scheduling.prefixes import Scope
from ringserve.server.openai.job import ChoicesJob, Piece
from ringserve.server.openai.params import Caller, RequestBuilder
from ringserve.server.openai.schemas import ChatBody, ToolChoice
from ringserve.server.openai.tokenization import chat_prompt
from ringserve.server.service import Service
from ringserve.text.events import CallArguments, CallStart, Content, Event, Reasoning, ToolCall
from ringserve.text.replies import ReplyPlan
from ringserve.text.tools import Tool, check_tools

_MESSAGE_NULLS = dict.fromkeys(("refusal", "reasoning", "annotations", "audio", "function_call"))


def chat_request(builder: RequestBuilder, stream_calls: bool) -> tuple[Request, ReplyPlan]:
    """What the engine is asked for a conversation, by this route or by `/v1/responses`."""
    service, body, caller = builder.service, builder.body, builder.caller
    assert isinstance(body, ChatBody)
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    if body.tool_choice == "none" and service.settings.hides_unusable_tools:
        body.tools = None
    scope = Scope(caller.owner, body.cache_salt, body.user, caller.connection)
    prompt = chat_prompt(service, body, body.messages, builder.check_length, scope)
    tools, tool_choice = _allowed_tools(body)
    token_ids = builder.truncated(prompt.token_ids)
    plan = builder.plan(
        token_ids,
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        stream_calls=stream_calls,
    )
    logprobs = body.top_logprobs if body.logprobs else None
    request = builder.request(token_ids, plan, max_tokens=body.max_tokens, logprobs=logprobs)
    pinned = prompt.pinned_tokens
    if body.truncation_side == "left":
        pinned -= len(prompt.token_ids) - len(token_ids)
    request.pinned_tokens = max(0, min(pinned, len(token_ids)))
    return request, plan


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


class ChatJob(ChoicesJob):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    reply_nulls = dict.fromkeys(("prompt_logprobs", "prompt_token_ids", "prompt_text"))

    def __init__(self, service: Service, body: ChatBody, caller: Caller) -> None:
        builder = RequestBuilder(service, body, caller)
        request, plan = chat_request(builder, stream_calls=body.stream)
        super().__init__(builder, [request], plan, repeats=int(body.return_token_ids))
        self._body = body
        self._scores = builder.score_writer()
        self._calls = [0] * body.n
        if body.prompt_logprobs is not None:
            self._notes["prompt_logprobs"] = [None]
        if body.return_token_ids:
            self._notes["prompt_token_ids"] = list(request.prompt_token_ids)

    def opening(self) -> Iterator[Piece]:
        for index in range(self._body.n):
            yield _piece(index, {"role": "assistant", "content": ""})

    def pieces(self, delta: Delta) -> Iterator[Piece]:
        if delta.prompt_scores:
            self._notes["prompt_logprobs"] += self._scores.prompt(delta.prompt_scores)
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

    def whole_choice(self, joined: Piece) -> Piece:
        message = _MESSAGE_NULLS | joined.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return joined | {"message": message}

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
