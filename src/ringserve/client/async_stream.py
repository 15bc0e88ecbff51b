"""The client for asyncio. The blocking client wraps it."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Mapping
from collections.abc import Generator as PlainGenerator
from typing import Any, Self, Unpack

from ringserve.client.calls import Call, make_frame
from ringserve.client.connection import Connection, Dial, Policy
from ringserve.client.errors import StreamEndedError
from ringserve.client.exchange import Exchange
from ringserve.client.options import AppendOptions, ConnectOptions, GenerateOptions
from ringserve.client.results import Appended, Reply, StreamInfo, Token
from ringserve.protocol.wire import Frame

DEFAULT_URL = "ws://localhost:8000"


class AsyncGeneration:
    """A running generate or ask. Iterate over its tokens; leaving its `with` block cancels it."""

    def __init__(self, exchange: Exchange, call: Call) -> None:
        self._exchange = exchange
        self._call = call

    @property
    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._call.outcome is not None

    def cancel(self) -> None:
        """Ask the server to stop. Tokens already on their way still arrive."""
        self._exchange.cancel(self._call)

    async def result(self) -> Reply:
        """Wait for the end. The reply includes the tokens already iterated over."""
        await self._exchange.wait(self._call.finished)
        return self._call.reply()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        call = self._call
        while not call.unread:
            if self.done:
                call.last_frame()  # raises the command's error
                raise StopAsyncIteration
            call.progressed.clear()
            await self._exchange.wait(call.progressed)
        return call.next_token()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


class StreamState:
    """What a client knows of its stream without asking."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._exchange = connection.exchange

    @property
    def info(self) -> StreamInfo:
        return self._exchange.info

    @property
    def position(self) -> int:
        """Tokens taken in or generated, as of the latest finished command."""
        return self._exchange.position

    @property
    def evicted(self) -> int:
        """Tokens no longer attended to, as of the latest finished command."""
        return self._exchange.evicted

    @property
    def pending(self) -> int:
        """Commands that have not finished."""
        return len(self._exchange.calls)

    @property
    def draining(self) -> float | None:
        """The Unix time at which the server will shut down, once it has said so."""
        return self._exchange.draining

    @property
    def reconnects(self) -> int:
        return self._connection.reconnects

    @property
    def rebuilds(self) -> int:
        return self._connection.rebuilds

    @property
    def closed(self) -> bool:
        return self._exchange.ended is not None


class AsyncStream(StreamState):
    """A stream. Tasks may share it; commands take effect in the order of the calls."""

    @classmethod
    async def open(cls, dial: Dial, options: Mapping[str, Any]) -> Self:
        """Open a stream over any transport. Programs call `connect_async`."""
        fields = dict(options)
        policy = Policy(**_take(fields, *(field.name for field in dataclasses.fields(Policy))))
        connection = Connection(dial, make_frame("open", fields), policy)
        await connection.open()
        return cls(connection)

    async def append(
        self, text: str | None = None, *, logprobs: bool = False, **options: Unpack[AppendOptions]
    ) -> Appended:
        """Add text or `token_ids`, and wait until the model has taken them in."""
        reply = await self._call("append", text=text, logprobs=logprobs or None, **options)
        return Appended(**_take(reply, *(field.name for field in dataclasses.fields(Appended))))

    async def feed(self, text: str | None = None, **options: Unpack[AppendOptions]) -> None:
        """Append without waiting, unless the server's queue is full.

        If an earlier feed has failed, this raises that error and sends nothing.
        """
        self._exchange.report_failure()
        await self._exchange.submit(make_frame("append", {"text": text, **options}), awaited=False)
        await asyncio.sleep(0)  # a loop of feeds must let the connection's task run

    async def flush(self) -> None:
        """Wait for everything fed so far, and raise the first error among it."""
        for call in [call for call in self._exchange.calls.values() if not call.awaited]:
            await self._exchange.wait(call.finished)
        self._exchange.report_failure()
        self._exchange.check_open()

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
        reply = await self._call("rewind", keep_tokens=keep_tokens, keep_chars=keep_chars)
        return int(reply["position"])

    async def unpin(self, target: str | int) -> None:
        """Release a pin, by its name or by the `id` of its append."""
        await self._call("unpin", target=target)

    async def close(self) -> None:
        """Cancel generations, finish the other commands, and wait until the memory is zeroed."""
        try:
            calls = list(self._exchange.calls.values())
            for call in calls:
                if call.generates:
                    self._exchange.cancel(call)
            for call in calls:  # a closed stream cannot be resumed for replies lost on the way
                await self._exchange.wait(call.finished)
            if not self.closed:
                await self._call("close")
        except StreamEndedError as error:
            if error.code not in ("closed", "erased", "expired", "unknown_stream"):
                raise
        finally:
            await self.abort()
        self._exchange.report_failure()

    async def abort(self) -> None:
        """Close without waiting: the server drops whatever is queued and erases the stream."""
        await self._connection.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await (self.abort() if failure else self.close())

    async def _start(self, frame: Frame) -> AsyncGeneration:
        return AsyncGeneration(self._exchange, await self._exchange.submit(frame))

    async def _call(self, kind: str, **fields: Any) -> Frame:
        call = await self._exchange.submit(make_frame(kind, fields))
        await self._exchange.wait(call.finished)
        return call.last_frame()


class Opening:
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


def connect_async(url: str = DEFAULT_URL, **options: Unpack[ConnectOptions]) -> Opening:
    """Open a stream on the server at `url`."""
    from ringserve.client.websocket import dialer  # a stream in process needs no websockets

    rest: dict[str, Any] = dict(options)
    dial = dialer(url, **_take(rest, "api_key", "ssl", "proxy"))
    return Opening(AsyncStream.open(dial, rest))


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}
