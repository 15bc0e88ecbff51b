"""Keeps a stream for each conversation whose whole history comes with every call."""

import asyncio
import hashlib
import json
import weakref
from collections.abc import Callable, Coroutine, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ringserve.client.async_stream import AsyncStream, connect_async
from ringserve.client.errors import StreamEndedError, StreamError
from ringserve.client.options import ConnectOptions, GenerateOptions, OpenOptions
from ringserve.client.results import Reply, Token, ToolCall
from ringserve.client.stream import background_loop

T = TypeVar("T")

MAX_APPEND = 256 * 1024  # characters; this many fit in a frame however they are escaped
_BYTES_PER_TOKEN = 8  # more than any usual text averages
_MARKERS_PER_TURN = 2  # tokens that a chat template adds, at least


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One message."""

    role: str
    text: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    pin: bool | str | None = None


@dataclass(frozen=True, kw_only=True)
class ThreadRequest:
    thread_id: str | None  # None: a stream for this call alone
    open_options: OpenOptions  # the system prompt and the tools
    turns: Sequence[Turn]
    options: GenerateOptions
    keep_reply: bool  # whether the next call's history is expected to hold the reply


@dataclass(frozen=True)
class ThreadReply:
    reply: Reply
    stream_id: str
    sent_messages: int
    input_tokens: int  # the tokens that this call added to the stream


@dataclass
class _Thread:
    """A stream, and a digest of its conversation, so that the client need not keep the text."""

    stream: AsyncStream
    turns: int = 0
    digest: bytes = b""


class StreamPool:
    """Holds up to `limit` streams. Any thread may call it; the work runs on the client's loop."""

    def __init__(
        self, url: str, options: ConnectOptions, limit: int, write_calls: Callable[[Turn], str]
    ) -> None:
        self._url = url
        self._options = options
        self._limit = limit
        self._write_calls = write_calls
        self._idle: dict[Hashable, _Thread] = {}  # least recently used first
        self._busy: set[Hashable] = set()
        self._freed = asyncio.Event()
        # The loop would otherwise keep the streams of a forgotten model attached for ever.
        weakref.finalize(self, _abort_soon, self._idle).atexit = False

    def answer(
        self, request: ThreadRequest, on_token: Callable[[Token], object]
    ) -> Future[ThreadReply]:
        """Reply to a conversation. Cancelling the future ends the reply and closes its stream."""
        return _start(self._answer(request, on_token))

    def close(self, thread_id: str | None = None) -> Future[None]:
        """Close one thread's stream or all of them, once their replies have ended."""
        return _start(self._close(thread_id))

    async def _answer(
        self, request: ThreadRequest, on_token: Callable[[Token], object]
    ) -> ThreadReply:
        key = object() if request.thread_id is None else request.thread_id
        await self._until(lambda: key not in self._busy and len(self._busy) < self._limit)
        self._busy.add(key)
        thread = self._idle.pop(key, None)
        try:
            if thread is not None and not await _continues(thread, request):
                await thread.stream.close()
                thread = None
            thread = thread or _Thread(await self._open(request.open_options))
            answer = await self._reply(thread, request, on_token)
            if request.thread_id is None:
                await thread.stream.close()
            else:
                self._idle[key] = thread
            return answer
        except BaseException:
            if thread is not None:  # the stream's contents are no longer known
                await thread.stream.abort()
            raise
        finally:
            self._busy.remove(key)
            self._freed.set()

    async def _open(self, open_options: OpenOptions) -> AsyncStream:
        while len(self._idle) + len(self._busy) > self._limit:
            await self._close_oldest()
        while True:
            try:
                options: dict[str, Any] = {**self._options, **open_options, "format": "chat"}
                return await connect_async(self._url, **options)
            except StreamError as error:
                if error.code != "overloaded" or not self._idle:
                    raise
            await self._close_oldest()

    async def _reply(
        self, thread: _Thread, request: ThreadRequest, on_token: Callable[[Token], object]
    ) -> ThreadReply:
        stream, turns = thread.stream, list(request.turns)
        if thread.digest:
            start, unsent = stream.position, turns[thread.turns :]
        else:
            start, unsent = 0, _still_visible(turns, stream.info.window)
            await _restore_recall(stream, turns[: _start_of_last(turns, stream.info.window)])
        last_sent = turns[thread.turns - 1] if thread.turns else None
        for previous, turn in zip([last_sent, *unsent], unsent, strict=False):
            await self._send(stream, turn, previous)
        await stream.flush()
        added = stream.position - start
        if request.keep_reply:
            generation = await stream.start_generate(**request.options)
        else:
            generation = await stream.start_ask("", **request.options)
        async for token in generation:
            on_token(token)
        reply = await generation.result()
        if request.keep_reply:
            turns.append(Turn(role="assistant", text=reply.text, tool_calls=reply.tool_calls))
        thread.turns, thread.digest = len(turns), _digest(request.open_options, turns)
        input_tokens = added + reply.usage.prompt_tokens
        return ThreadReply(reply, stream.info.stream_id, len(unsent), input_tokens)

    async def _send(self, stream: AsyncStream, turn: Turn, previous: Turn | None) -> None:
        if previous is not None and previous.role == turn.role != "tool":
            await stream.feed("\n\n", role=turn.role)  # messages of one role share a turn
        text = "\n".join(filter(None, [turn.text, self._write_calls(turn)]))
        for start in range(0, len(text) or 1, MAX_APPEND):
            chunk = text[start : start + MAX_APPEND]
            await stream.feed(chunk, role=turn.role, tool_call_id=turn.tool_call_id, pin=turn.pin)

    async def _close(self, thread_id: str | None) -> None:
        await self._until(
            lambda: not self._busy if thread_id is None else thread_id not in self._busy
        )
        keys = [key for key in self._idle if thread_id in (None, key)]
        await asyncio.gather(*[self._idle.pop(key).stream.close() for key in keys])

    async def _close_oldest(self) -> None:
        await self._idle.pop(next(iter(self._idle))).stream.close()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._freed.clear()
            await self._freed.wait()


async def _restore_recall(stream: AsyncStream, evicted: list[Turn]) -> None:
    """What has left the window becomes searchable again, without the model reading it."""
    if not stream.info.recall:
        return
    for turn in evicted[_start_of_last(evicted, stream.info.recall) :]:
        for start in range(0, len(turn.text), MAX_APPEND):
            text = turn.text[start : start + MAX_APPEND]
            await stream.feed(text, role=turn.role, recall_only=True)


def _start_of_last(turns: list[Turn], tokens: int) -> int:
    """Where the last turns begin that have at least so many tokens."""
    start = len(turns)
    while start and (tokens > 0 or turns[start].role == "tool"):  # a result needs its call
        start -= 1
        tokens -= _least_tokens(turns[start])
    return start


def _still_visible(turns: list[Turn], window: int) -> list[Turn]:
    """What a new stream needs of a history: its pins, and the last turns that fill the window."""
    start = _start_of_last(turns, window)
    recent = turns[start:]
    if len(recent) > 1 and not recent[0].pin:  # the oldest may reach far beyond the window
        recent[0] = replace(recent[0], text=recent[0].text[-_BYTES_PER_TOKEN * window :])
    latest = {turn.pin: turn for turn in turns}  # a named pin replaces the one before it
    older = turns[:start]
    return [t for t in older if t.pin is True or (t.pin and latest[t.pin] is t)] + recent


def _least_tokens(turn: Turn) -> int:
    """The client has no tokenizer, so it counts low and sends somewhat too much."""
    text = turn.text + "".join(call.arguments for call in turn.tool_calls)
    size = len(text.encode(errors="replace"))
    return _MARKERS_PER_TURN + max(len(text.split()), size // _BYTES_PER_TOKEN)


async def _continues(thread: _Thread, request: ThreadRequest) -> bool:
    """Whether the stream is alive and holds the start of this conversation."""
    held = request.turns[: thread.turns]
    if thread.digest != _digest(request.open_options, held):
        return False
    try:
        await thread.stream.ask("", max_tokens=0, recall_tokens=0)
    except StreamEndedError as error:
        if error.code == "erased":  # resending the text would silently undo the erasure
            raise
        return False
    return True


def _digest(open_options: OpenOptions, turns: Iterable[Turn]) -> bytes:
    digest = hashlib.sha256(json.dumps(open_options).encode())
    for turn in turns:
        calls = [(call.id, call.name, json.loads(call.arguments)) for call in turn.tool_calls]
        fields = [turn.role, turn.text, calls, turn.tool_call_id, turn.pin]
        digest.update(json.dumps(fields, sort_keys=True).encode())
    return digest.digest()


def _start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, background_loop())


def _abort_soon(threads: dict[Hashable, _Thread]) -> None:
    for thread in threads.values():
        _start(thread.stream.abort())
