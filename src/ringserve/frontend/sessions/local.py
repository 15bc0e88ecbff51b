"""Streams in process: the same client and the same sessions, joined by a pipe."""

import asyncio
from typing import Unpack

from ringserve.client import AsyncStream, OpenOptions, Stream
from ringserve.client.async_stream import PendingStream
from ringserve.frontend.engine import Engine
from ringserve.frontend.sessions.conversation import converse
from ringserve.frontend.sessions.registry import Sessions
from ringserve.protocol.wire import Disconnected, Link

_Pipe = asyncio.Queue[str | int]  # frames, then a close code

_conversations: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


class _PipeEnd:
    """The queues need no bound: the client acknowledges replies and limits its commands."""

    def __init__(self, incoming: _Pipe, outgoing: _Pipe) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    async def send(self, text: str) -> None:
        self._outgoing.put_nowait(text)

    async def receive(self) -> str:
        item = await self._incoming.get()
        if isinstance(item, int):
            raise Disconnected(code=item)
        return item

    async def close(self, code: int) -> None:
        self._outgoing.put_nowait(code)


def open_stream_async(engine: Engine, **options: Unpack[OpenOptions]) -> PendingStream:
    """As `connect_async`, on an engine in this process."""
    sessions = Sessions(engine)

    async def dial() -> Link:
        commands, replies = _Pipe(), _Pipe()
        task = asyncio.create_task(converse(sessions, _PipeEnd(commands, replies), lambda _: ""))
        _conversations.add(task)
        task.add_done_callback(_conversations.discard)
        return _PipeEnd(replies, commands)

    return PendingStream(AsyncStream.open(dial, options))


def open_stream(engine: Engine, **options: Unpack[OpenOptions]) -> Stream:
    """As `connect`, on an engine in this process."""
    return Stream(open_stream_async(engine, **options))
