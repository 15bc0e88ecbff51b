"""A response's output items, and the streamed events that announce them."""

import time
from collections.abc import Mapping
from typing import Any

from ringserve.errors import RingserveError
from ringserve.frontend.outputs import Delta
from ringserve.server.openai.responses.items import Item
from ringserve.server.openai.scores import ScoreWriter
from ringserve.text import events as reply

Event = dict[str, Any]

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
# For each type of item, the name of the events that carry its text.
_TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


def response_id_of(item_id: str) -> str:
    """An item's id holds its response's, so that a reference to it needs no index."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class EventWriter:
    """Builds the response as the model writes. One item is open at a time."""

    def __init__(
        self, response: dict[str, Any], namespaced: Mapping[str, Item], scores: ScoreWriter | None
    ) -> None:
        self.response = response
        self.output: list[Item] = []  # the items that are done
        self._namespaced = namespaced
        self._scores = scores
        self._events: list[Event] = []
        self._count = 0
        self._item: Item | None = None
        self._texts: list[str] = []  # of the open item
        self._logprobs: list[Any] = []  # of the open item
        self._unsent_logprobs: list[Any] = []  # of tokens whose text is still held back

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def start(self) -> None:
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)

    def add(self, delta: Delta) -> None:
        if self._scores is not None:
            self._unsent_logprobs += self._scores.chat(delta.tokens)["content"]
        for event in delta.events:
            match event:
                case reply.Content():
                    self._write("message", event.text)
                case reply.Reasoning():
                    self._write("reasoning", event.text)
                case reply.CallStart():
                    names = self._namespaced.get(event.name, {"name": event.name})
                    self._open("function_call", call_id=event.id, arguments="", **names)
                case reply.CallArguments():
                    self._write("function_call", event.text)
                case reply.ToolCall():
                    self._texts = [event.arguments]
                    self._close("completed")

    def finish(self, is_cut: bool, usage: dict[str, Any]) -> None:
        status = "incomplete" if is_cut else "completed"
        self._close("incomplete" if is_cut else None)
        self.response = self.response | {
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self.output,
            "usage": usage,
        }
        self._emit(status, response=self.response)

    def fail(self, error: RingserveError) -> None:
        self._close("incomplete")
        cause = {"code": "server_error", "message": str(error)}
        self.response = self.response | {"status": "failed", "error": cause, "output": self.output}
        self._emit("failed", response=self.response)

    def _open(self, kind: str, **fields: Any) -> None:
        self._close(None)
        unique = self.response["id"].removeprefix("resp_")
        id = f"{_ID_PREFIXES[kind]}_{unique}_{len(self.output)}"
        self._item = {"type": kind, "id": id, "status": "in_progress", **fields}
        self._emit("output_item.added", output_index=len(self.output), item=self._item)
        if kind != "function_call":
            self._emit("content_part.added", **self._place(), part=self._part(""))

    def _write(self, kind: str, text: str) -> None:
        if self._item is None or self._item["type"] != kind:
            fields: Item = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open(kind, content=[], **fields)
        self._texts.append(text)
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        scored = {}
        if kind == "message":
            self._logprobs += logprobs
            scored = {"logprobs": logprobs}
        self._emit(f"{_TEXT_EVENTS[kind]}.delta", **self._place(), delta=text, **scored)

    def _close(self, status: str | None) -> None:
        """Without a `status`, only a call is incomplete: a whole one was closed by its end."""
        if (item := self._item) is None:
            return
        kind, text, place = item["type"], "".join(self._texts), self._place()
        done = f"{_TEXT_EVENTS[kind]}.done"
        if kind == "function_call":
            self._emit(done, **place, name=item["name"], arguments=text)
            item = item | {"arguments": text, "status": status or "incomplete"}
        else:
            scored = {"logprobs": self._logprobs} if kind == "message" else {}
            part = self._part(text) | scored
            self._emit(done, **place, text=text, **scored)
            self._emit("content_part.done", **place, part=part)
            item = item | {"content": [part], "status": status or "completed"}
        self._emit("output_item.done", output_index=len(self.output), item=item)
        self.output.append(item)
        self._item, self._texts, self._logprobs = None, [], []

    def _place(self) -> dict[str, Any]:
        assert self._item is not None
        place = {"item_id": self._item["id"], "output_index": len(self.output)}
        return place if self._item["type"] == "function_call" else place | {"content_index": 0}

    def _part(self, text: str) -> dict[str, Any]:
        assert self._item is not None
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._events.append({"type": f"response.{name}", "sequence_number": self._count, **fields})
        self._count += 1
