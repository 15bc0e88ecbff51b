"""The blocking client: the asyncio client, run on a background thread."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import Awaitable
from typing import Self, TypeVar, Unpack

from ringserve.client.async_stream import (
    DEFAULT_URL,
    AsyncGeneration,
    AsyncStream,
    StreamProperties,
    connect_async,
)
from ringserve.client.options import AppendOptions, ConnectOptions, GenerateOptions
from ringserve.client.results import Appended, Reply, Token

T = TypeVar("T")


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    """One loop for all blocking streams. It answers pings and resumes while callers are busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ringserve-client", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):  # a child has the loop but not its thread
    os.register_at_fork(after_in_child=background_loop.cache_clear)


def _run(loop: asyncio.AbstractEventLoop, work: Awaitable[T]) -> T:
    async def awaited() -> T:
        return await work

    future = asyncio.run_coroutine_threadsafe(awaited(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _abort_soon(loop: asyncio.AbstractEventLoop, stream: AsyncStream) -> None:
    if not stream.closed:
        asyncio.run_coroutine_threadsafe(stream.abort(), loop)


class Generation:
    """A running generate or ask. Iterate over its tokens; leaving its `with` block cancels it."""

    def __init__(self, stream: "Stream", generation: AsyncGeneration) -> None:
        self._stream = stream  # which would be aborted if nothing held it
        self._generation = generation

    @property
    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._generation.done

    def cancel(self) -> None:
        """Ask the server to stop, from any thread. Tokens already on their way still arrive."""
        self._stream._loop.call_soon_threadsafe(self._generation.cancel)

    def result(self) -> Reply:
        """Wait for the end. The reply includes the tokens already iterated over."""
        return _run(self._stream._loop, self._generation.result())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        token = _run(self._stream._loop, anext(self._generation, None))
        if token is None:
            raise StopIteration
        return token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Stream(StreamProperties):
    """A stream. Threads may share it; commands take effect in the order of the calls."""

    def __init__(self, opening: Awaitable[AsyncStream]) -> None:
        self._loop = background_loop()
        self._stream = _run(self._loop, opening)
        super().__init__(self._stream._connection)
        # The loop would otherwise keep a forgotten stream attached, so that it never expired.
        weakref.finalize(self, _abort_soon, self._loop, self._stream)

    def append(
        self, text: str | None = None, *, logprobs: bool = False, **options: Unpack[AppendOptions]
    ) -> Appended:
        """Add text or `token_ids`, and wait until the model has taken them in."""
        return _run(self._loop, self._stream.append(text, logprobs=logprobs, **options))

    def feed(self, text: str | None = None, **options: Unpack[AppendOptions]) -> None:
        """Append without waiting, unless the server's queue is full.

        If an earlier feed has failed, this raises that error and sends nothing.
        """
        _run(self._loop, self._stream.feed(text, **options))

    def flush(self) -> None:
        """Wait for everything fed so far, and raise the first error among it."""
        _run(self._loop, self._stream.flush())

    def generate(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Let the model go on. Its reply becomes part of the stream."""
        return _run(self._loop, self._stream.generate(**options))

    def ask(self, text: str, **options: Unpack[GenerateOptions]) -> Reply:
        """Ask about the stream. Neither question nor answer leaves a trace in it."""
        return _run(self._loop, self._stream.ask(text, **options))

    def start_generate(self, **options: Unpack[GenerateOptions]) -> Generation:
        """`generate`, token by token."""
        return Generation(self, _run(self._loop, self._stream.start_generate(**options)))

    def start_ask(self, text: str, **options: Unpack[GenerateOptions]) -> Generation:
        """`ask`, token by token."""
        return Generation(self, _run(self._loop, self._stream.start_ask(text, **options)))

    def rewind(self, *, keep_tokens: int | None = None, keep_chars: int | None = None) -> int:
        """Keep only the start of the latest generate. Returns the new position."""
        return _run(self._loop, self._stream.rewind(keep_tokens=keep_tokens, keep_chars=keep_chars))

    def unpin(self, target: str | int) -> None:
        """Release a pin, by its name or by the `id` of its append."""
        _run(self._loop, self._stream.unpin(target))

    def close(self) -> None:
        """Cancel generations, finish the other commands, and wait until the memory is zeroed."""
        _run(self._loop, self._stream.close())

    def abort(self) -> None:
        """Close without waiting: the server drops whatever is queued and erases the stream."""
        _run(self._loop, self._stream.abort())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _run(self._loop, self._stream.__aexit__(failure))


def connect(url: str = DEFAULT_URL, **options: Unpack[ConnectOptions]) -> Stream:
    """Open a stream on the server at `url`."""
    return Stream(connect_async(url, **options))
