"""A command that has not been answered yet, and its replies so far."""

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import Any

from ringserve.client.errors import StreamError
from ringserve.client.results import Recalled, Reply, Token, ToolCall, Usage
from ringserve.protocol import wire
from ringserve.protocol.wire import Frame

# An endless generate must not fill the client's memory, so of the tokens that the caller has
# iterated over, only this many stay for the Reply.
MAX_REMEMBERED_TOKENS = 65_536


def make_frame(kind: str, fields: Mapping[str, Any]) -> Frame:
    """A frame without the fields that were left at None."""
    frame = {"type": kind} | {name: value for name, value in fields.items() if value is not None}
    if (ids := frame.get("token_ids")) is not None:  # JSON takes no array, tensor or range
        frame["token_ids"] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    return frame


class PendingCommand:
    """One command. It is kept until its last reply, so that it can be sent again."""

    def __init__(self, frame: Frame, *, awaited: bool = True, replayed: bool = False) -> None:
        self.frame = frame
        self.id: int = frame["id"]
        try:
            self.text = wire.encode(frame)
            self.size = wire.utf8_size(self.text)
        except UnicodeEncodeError:
            raise StreamError(
                "The text has a lone surrogate; decode its source with errors='replace'."
            ) from None
        self.cost = wire.queue_cost(frame, self.size)
        self.awaited = awaited  # if not, a later `feed`, `flush` or `close` raises its error
        self.replayed = replayed  # whether a rebuild is resending it
        self.number: int | None = None  # once sent, its place in the server's count of commands
        self.cancelled = False

        self.unread: deque[Token] = deque()
        self.read: deque[Token] = deque(maxlen=MAX_REMEMBERED_TOKENS)
        self.tool_calls: list[ToolCall] = []
        self.outcome: Frame | StreamError | None = None
        self.progressed = asyncio.Event()
        self.finished = asyncio.Event()

    @property
    def generates(self) -> bool:
        return self.frame["type"] in ("generate", "ask")

    @property
    def has_output(self) -> bool:
        return bool(self.unread or self.read or self.tool_calls)

    @property
    def tokens(self) -> list[Token]:
        return [*self.read, *self.unread]

    def add_token(self, frame: Frame) -> None:
        self.unread.append(
            Token(
                frame["text"],
                frame["token_id"],
                frame.get("reasoning", ""),
                frame.get("logprob"),
                frame.get("top_logprobs"),
            )
        )
        self.progressed.set()

    def add_tool_call(self, frame: Frame) -> None:
        self.tool_calls.append(ToolCall(frame["tool_call_id"], frame["name"], frame["arguments"]))

    def next_token(self) -> Token:
        self.read.append(self.unread.popleft())
        return self.read[-1]

    def finish(self, outcome: Frame | StreamError) -> None:
        self.outcome = outcome
        self.progressed.set()
        self.finished.set()

    def last_frame(self) -> Frame:
        """The reply that finished the command, unless that was an error."""
        assert self.outcome is not None
        if isinstance(self.outcome, StreamError):
            raise self.outcome.with_traceback(None)
        return self.outcome

    def reply(self) -> Reply:
        done, tokens = self.last_frame(), self.tokens
        usage = done["usage"]
        return Reply(
            text="".join(token.text for token in tokens),
            tokens=tokens,
            tool_calls=self.tool_calls,
            finish_reason=done["finish_reason"],
            position=done["position"],
            evicted=done["evicted"],
            kv_bytes=done["kv_bytes"],
            usage=Usage(usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]),
            recalled=[
                Recalled(each["text"], each["time"], each["id"])
                for each in done.get("recalled", ())
            ],
            warnings=done.get("warnings", []),
        )
