"""The client for asyncio. The blocking client wraps it."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Mapping
from collections.abc import Generator as PlainGenerator
from typing import Any, Self, Unpack

from ringserve.client.connection import Connection, Dial, ReconnectPolicy
from ringserve.client.errors import StreamEndedError
from ringserve.client.options import AppendOptions, ConnectOptions, GenerateOptions
from ringserve.client.pending import PendingCommand, make_frame
from ringserve.client.results import Appended, Reply, StreamInfo, Token
from ringserve.client.tracker import CommandTracker
from ringserve.protocol.wire import Frame

DEFAULT_URL = "ws://localhost:8000"


class AsyncGeneration:
    """A running generate or ask. Iterate over its tokens; leaving its `with` block cancels it."""

    def __init__(self, tracker: CommandTracker, command: PendingCommand) -> None:
        self._tracker = tracker
        self._command = command

    @property
    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._command.outcome is not None

    def cancel(self) -> None:
        """Ask the server to stop. Tokens already on their way still arrive."""
        self._tracker.cancel(self._command)

    async def result(self) -> Reply:
        """Wait for the end. The reply includes the tokens already iterated over."""
        await self._tracker.wait(self._command.finished)
        return self._command.reply()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        command = self._command
        while not command.unread:
            if self.done:
                command.last_frame()  # raises the command's error
                raise StopAsyncIteration
            command.progressed.clear()
            await self._tracker.wait(command.progressed)
        return command.next_token()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


class StreamProperties:
    """What a client knows of its stream without asking."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._tracker = connection.tracker

    @property
    def info(self) -> StreamInfo:
        return self._tracker.info

    @property
    def position(self) -> int:
        """Tokens taken in or generated, as of the latest finished command."""
        return self._tracker.position

    @property
    def evicted(self) -> int:
        """Tokens no longer attended to, as of the latest finished command."""
        return self._tracker.evicted

    @property
    def pending(self) -> int:
        """Commands that have not finished."""
        return len(self._tracker.commands)

    @property
    def draining(self) -> float | None:
        """The Unix time at which the server will shut down, once it has said so."""
        return self._tracker.draining

    @property
    def reconnects(self) -> int:
        return self._connection.reconnects

    @property
    def rebuilds(self) -> int:
        return self._connection.rebuilds

    @property
    def closed(self) -> bool:
        return self._tracker.ended is not None


class AsyncStream(StreamProperties):
    """A stream. Tasks may share it; commands take effect in the order of the calls."""

    @classmethod
    async def open(cls, dial: Dial, options: Mapping[str, Any]) -> Self:
        """Open a stream over any transport. Programs use `connect_async`."""
        fields = dict(options)
        policy = ReconnectPolicy(
            **_take(fields, *(field.name for field in dataclasses.fields(ReconnectPolicy)))
        )
        connection = Connection(dial, make_frame("open", fields), policy)
        await connection.open()
        return cls(connection)

    async def append(
        self, text: str | None = None, *, logprobs: bool = False, **options: Unpack[AppendOptions]
    ) -> Appended:
        """Add text or `token_ids`, and wait until the model has taken them in."""
        reply = await self._request("append", text=text, logprobs=logprobs or None, **options)
        return Appended(**_take(reply, *(field.name for field in dataclasses.fields(Appended))))

    async def feed(self, text: str | None = None, **options: Unpack[AppendOptions]) -> None:
        """Append without waiting, unless the server's queue is full.

        If an earlier feed has failed, this raises that error and sends nothing.
        """
        self._tracker.report_failure()
        await self._tracker.submit(make_frame("append", {"text": text, **options}), awaited=False)
        await asyncio.sleep(0)  # a loop of feeds must let the connection's task run

    async def flush(self) -> None:
        """Wait for everything fed so far, and raise the first error among it."""
        feeds = [each for each in self._tracker.commands.values() if not each.awaited]
        for command in feeds:
            await self._tracker.wait(command.finished)
        self._tracker.report_failure()
        self._tracker.check_open()

    async def generate(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Let the model go on. Its reply becomes part of the stream."""
        async with await self.start_generate(**options) as generation:
            return await generation.result()

    async def ask(self, text: str, **options: Unpack[GenerateOptions]) -> Reply:
        """Ask about the stream. Neither question nor answer leaves a trace in it."""
        async with await self.start_ask(text, **options) as generation:
            return await generation.result()

    async def start_generate(self, **options: Unpack[GenerateOptions]) -> AsyncGeneration:
        """`generate`, token by token."""
        return await self._start(make_frame("generate", options))

    async def start_ask(self, text: str, **options: Unpack[GenerateOptions]) -> AsyncGeneration:
        """`ask`, token by token."""
        return await self._start(make_frame("ask", {"text": text, **options}))

    async def rewind(self, *, keep_tokens: int | None = None, keep_chars: int | None = None) -> int:
        """Keep only the start of the latest generate. Returns the new position."""
        reply = await self._request("rewind", keep_tokens=keep_tokens, keep_chars=keep_chars)
        return int(reply["position"])

    async def unpin(self, target: str | int) -> None:
        """Release a pin, by its name or by the `id` of its append."""
        await self._request("unpin", target=target)

    async def close(self) -> None:
        """Cancel generations, finish the other commands, and wait until the memory is zeroed."""
        try:
            commands = list(self._tracker.commands.values())
            for command in commands:
                if command.generates:
                    self._tracker.cancel(command)
            for command in commands:  # a closed stream keeps no replies to resume from
                await self._tracker.wait(command.finished)
            if not self.closed:
                await self._request("close")
        except StreamEndedError as error:
            if error.code not in ("closed", "erased", "expired", "unknown_stream"):
                raise
        finally:
            await self.abort()
        self._tracker.report_failure()

    async def abort(self) -> None:
        """Close without waiting: the server drops whatever is queued and erases the stream."""
        await self._connection.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await (self.abort() if failure else self.close())

    async def _start(self, frame: Frame) -> AsyncGeneration:
        return AsyncGeneration(self._tracker, await self._tracker.submit(frame))

    async def _request(self, kind: str, **fields: Any) -> Frame:
        command = await self._tracker.submit(make_frame(kind, fields))
        await self._tracker.wait(command.finished)
        return command.last_frame()


class PendingStream:
    """A stream about to open. Await it, or use it in `async with`."""

    def __init__(self, opening: Awaitable[AsyncStream]) -> None:
        self._opening = opening

    def __await__(self) -> PlainGenerator[Any, None, AsyncStream]:
        return self._opening.__await__()

    async def __aenter__(self) -> AsyncStream:
        self._stream = await self
        return self._stream

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await self._stream.__aexit__(failure)


def connect_async(url: str = DEFAULT_URL, **options: Unpack[ConnectOptions]) -> PendingStream:
    """Open a stream on the server at `url`."""
    from ringserve.client.websocket import dialer  # a stream in process needs no websockets

    rest: dict[str, Any] = dict(options)
    dial = dialer(url, **_take(rest, "api_key", "ssl", "proxy"))
    return PendingStream(AsyncStream.open(dial, rest))


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}
