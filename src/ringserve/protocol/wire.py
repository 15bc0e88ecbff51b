"""What both ends of the stream protocol must agree on."""

import json
from typing import Any, Protocol

PROTOCOL = 1
PATH = "/v1/streams"

NORMAL_CLOSURE = 1000
POLICY_VIOLATION = 1008
SERVICE_RESTART = 1012
ABORT_CLOSURE = 4000  # from a client: erase the stream now, with whatever is queued

GRAMMAR_COST = 64 * 1024
_GRAMMAR_FIELDS = ("response_format", "structured_outputs", "tool_choice")

Frame = dict[str, Any]
CommandId = str | int | None

encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def queue_cost(frame: Frame, size: int) -> int:
    """What a command of `size` bytes counts toward `max_queued_bytes` until it is answered."""
    if any(frame.get(name) is not None for name in _GRAMMAR_FIELDS):
        return max(size, GRAMMAR_COST)  # a compiled grammar is far larger than its source
    return size


class Disconnected(Exception):
    """The link is down, or did not come up. Another try may work."""

    def __init__(self, reason: str = "the connection closed", code: int | None = None) -> None:
        super().__init__(reason)
        self.code = code  # the peer's WebSocket close code


class Link(Protocol):
    """One end of a socket, or of a pipe in process. `send` and `receive` raise Disconnected."""

    async def send(self, text: str) -> None: ...

    async def receive(self) -> str | bytes: ...

    async def close(self, code: int) -> None: ...
