"""One response: a chat completion under other names, which a later response may continue."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from ringserve.errors import RequestError, RingserveError
from ringserve.request import Request
from ringserve.scheduling.prefixes import Scope
from ringserve.server.http.errors import HttpError
from ringserve.server.http.limits import MAX_BODY_BYTES, MAX_REPLY_ENTRIES
from ringserve.server.openai import schemas
from ringserve.server.openai.chat import chat_request
from ringserve.server.openai.job import Job
from ringserve.server.openai.params import Caller, RequestBuilder
from ringserve.server.openai.responses import items
from ringserve.server.openai.responses.events import Event, EventWriter, response_id_of
from ringserve.server.openai.responses.history import StoredResponse, shortened
from ringserve.server.service import Service
from ringserve.text.messages import Message

_SHARED_FIELDS = schemas.ChatBody.model_fields.keys() & schemas.ResponseBody.model_fields.keys()
_ECHOED_FIELDS = (
    *("instructions", "previous_response_id", "max_output_tokens", "max_tool_calls", "metadata"),
    *("parallel_tool_calls", "top_logprobs", "truncation", "prompt_cache_key", "safety_identifier"),
    "user",
)
_SAMPLING_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_TOO_LARGE = f"A response may hold {MAX_REPLY_ENTRIES} tokens and log-probabilities. Ask for less."


class ResponseJob(Job):
    names_events = True

    def __init__(self, service: Service, body: schemas.ResponseBody, caller: Caller) -> None:
        self._service, self._body = service, body
        self._scope = Scope(caller.owner, user=body.user, connection=caller.connection)
        earlier, self._size = self._earlier_messages(RequestBuilder(service, body, caller).may_roll)
        given = body.input
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        self._messages = items.read_items(given, earlier, self._find_item)
        self._size += len(str(given))
        if self._size > 2 * MAX_BODY_BYTES:
            message = f"The conversation has passed {2 * MAX_BODY_BYTES} bytes. Start another."
            raise RequestError(message, param="input", code="context_length_exceeded")
        tools, namespaced = items.read_tools(body.tools or ())
        chat = _as_chat(body, self._prompt_messages(), tools)
        builder = RequestBuilder(service, chat, caller)
        request, plan = chat_request(builder, stream_calls=True)
        if not body.generate:  # one token, which is dropped, has the prompt computed and kept
            request.params = replace(request.params, max_tokens=1, min_tokens=0)
        super().__init__(service, [request], plan, streamed=body.stream)

        on_socket = caller.connection is not None
        self.is_stored = body.store and service.settings.stores_responses and not on_socket
        self._is_kept = self.is_stored or on_socket
        response = _new_response(service, body, request)
        response.update(self._notes, store=self.is_stored)
        scores = builder.score_writer() if chat.logprobs else None
        self.id: str = response["id"]
        self._writer = EventWriter(response, namespaced, scores)
        if self._is_kept:  # now, so that an erasure meanwhile finds it
            service.responses.put(self._scope, self.id, StoredResponse(response, [], 0), 0)

    async def chunks(self) -> AsyncIterator[list[Event]]:
        writer, body = self._writer, self._body
        writer.start()
        yield writer.take()
        async for deltas in self._queue.batches():
            for delta in deltas:
                if not body.generate:
                    delta.tokens, delta.events, delta.reasoning_tokens = [], [], 0
                self._count(delta)
                self.entries += len(delta.tokens) * (1 + body.top_logprobs)
                if self.entries > MAX_REPLY_ENTRIES:  # even a streamed one ends with its whole text
                    raise RequestError(
                        _TOO_LARGE, param="max_output_tokens", code="reply_too_large"
                    )
                writer.add(delta)
                if delta.finish_reason is not None:
                    is_cut = body.generate and delta.finish_reason == "length"
                    writer.finish(is_cut, _as_response_usage(self.usage()))
                    self._keep()
            if events := writer.take():
                yield events
            await asyncio.sleep(0)  # a backlog must share the loop

    async def whole(self) -> dict[str, Any]:
        async for _ in self.chunks():
            pass
        return self._writer.response

    def failure(self, error: RingserveError) -> list[Event]:
        self._writer.fail(error)
        return self._writer.take()

    def cancel(self) -> None:
        super().cancel()
        if self._writer.response["usage"] is None:
            self._service.responses.remove(self._scope, self.id)

    def _earlier_messages(self, may_roll: bool) -> tuple[list[Message], int]:
        if not (previous_id := self._body.previous_response_id):
            return [], 0
        stored = self._find(previous_id)
        if stored is None or stored.response["usage"] is None:
            if stored is not None:
                cause = "has not ended yet. Wait for its last event, or send"
            elif self._scope.connection or self._service.settings.stores_responses:
                cause = "is not known here, or is no longer kept. Send"
            else:
                cause = "is not kept without --enable-response-store. Use a WebSocket, or send"
            raise HttpError(
                400,
                f"The previous response {cause} the whole conversation as input.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        window = self._body.window or self._service.engine.max_model_len
        return shortened(stored, window if may_roll else None)

    def _find(self, response_id: str) -> StoredResponse | None:
        """A socket finds its own responses, and those that its key has stored over HTTP."""
        find, scope = self._service.responses.get, self._scope
        return find(scope, response_id) or find(Scope(scope.owner), response_id)

    def _find_item(self, item_id: str) -> items.Item | None:
        stored = self._find(response_id_of(item_id))
        output = stored.response["output"] if stored else ()
        return next((item for item in output if item["id"] == item_id), None)

    def _prompt_messages(self) -> list[Message]:
        messages = items.with_instructions(self._body.instructions, self._messages)
        if not self._body.generate and items.count_system_messages(messages) == len(messages):
            return [*messages, {"role": "user", "content": ""}]  # many templates insist on one
        if not messages:
            raise RequestError("input is empty. Send a string or a list of items.", param="input")
        return messages

    def _keep(self) -> None:
        if self._is_kept:
            response, output = self._writer.response, self._writer.output
            messages = items.read_items(output, self._messages, self._find_item)
            if self._body.generate and not output:  # so that the roles still alternate
                messages.append({"role": "assistant", "content": ""})
            stored = StoredResponse(response, messages, self._size + len(str(output)))
            size = stored.size + len(str(response))
            self._service.responses.put(self._scope, self.id, stored, size, only_over=True)


def _as_chat(
    body: schemas.ResponseBody, messages: list[Message], tools: list[items.Item]
) -> schemas.ChatBody:
    form = body.text.format
    if form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": form}
    fields: dict[str, Any] = {name: getattr(body, name) for name in _SHARED_FIELDS} | {
        "messages": messages,
        "tools": tools or None,
        "tool_choice": items.read_tool_choice(body.tool_choice),
        "response_format": form,
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
    }
    return schemas.ChatBody.model_construct(**fields)


def _new_response(service: Service, body: schemas.ResponseBody, request: Request) -> dict[str, Any]:
    """The specification has a response repeat its request's settings, with their defaults."""
    form = body.text.format
    if form.get("type") == "json_schema":
        form = {"name": "response", "description": None, "strict": False} | form
    function = {"type": "function", "description": None, "parameters": None, "strict": None}
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": service.settings.model_names[0],
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
        **{name: getattr(body, name) for name in _ECHOED_FIELDS},
        **{name: getattr(request.params, name) for name in _SAMPLING_FIELDS},
        "tools": [tool if "tools" in tool else function | tool for tool in body.tools or ()],
        "tool_choice": body.tool_choice or "auto",
        "text": {"format": form, "verbosity": body.text.verbosity or "medium"},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "background": False,
        "service_tier": "default",
    }


def _as_response_usage(usage: dict[str, Any]) -> dict[str, Any]:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
        "evicted_tokens": usage["evicted_tokens"],
    }
