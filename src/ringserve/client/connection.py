"""Keeps a CommandTracker connected: opens the stream, resumes it after a cut, rebuilds it."""

import asyncio
import contextlib
import json
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ringserve.client.errors import ConnectionFailedError, StreamEndedError, StreamError
from ringserve.client.results import Rebuilt
from ringserve.client.tracker import CommandTracker
from ringserve.protocol import wire
from ringserve.protocol.wire import Disconnected, Frame, Link

logger = logging.getLogger("ringserve.client")

Dial = Callable[[], Awaitable[Link]]

_FIRST_DELAY = 0.02
_LONGEST_DELAY = 2.0


@dataclass(frozen=True, kw_only=True)
class ReconnectPolicy:
    """How long to wait for a server, in seconds, and what to do about one that restarted."""

    open_timeout: float = 30.0
    reconnect_timeout: float = 300.0  # the server's default --stream-idle-timeout
    rebuild: bool = False
    on_rebuild: Callable[[Rebuilt], object] | None = None


class Connection:
    """A task that moves frames between a CommandTracker and one link after another."""

    def __init__(self, dial: Dial, open_frame: Frame, policy: ReconnectPolicy) -> None:
        self.reconnects = 0
        self.rebuilds = 0
        self._dial = dial
        self._open_frame = open_frame | {"acks": True}
        self._policy = policy

    async def open(self) -> None:
        try:
            self._link, answer = await self._handshake(self._open_frame)
        except Disconnected as error:
            raise ConnectionFailedError(
                f"Cannot reach the server: {error}. Check the URL, and that it is running."
            ) from None
        if answer["type"] == "error":
            raise StreamError.from_frame(answer)
        self.tracker = CommandTracker(answer, keep_history=self._policy.rebuild)
        self._task = asyncio.create_task(self._run())

    async def abort(self) -> None:
        """Stop now. A server that can still be reached erases the stream."""
        self.tracker.end(StreamEndedError("The stream is closed; open another.", "closed"))
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._link.close(wire.ABORT_CLOSURE)

    async def _run(self) -> None:
        try:
            while True:
                with contextlib.suppress(Disconnected):
                    await self._pump_frames()
                await self._link.close(wire.NORMAL_CLOSURE)
                if self.tracker.ended is not None:
                    return
                await self._reconnect()
        except StreamError as error:
            self.tracker.end(error)
        except Exception as error:  # callers must not wait for ever on a task that has died
            failure = StreamEndedError(
                f"The client failed: {type(error).__name__}.", "client_error"
            )
            failure.__cause__ = error
            self.tracker.end(failure)
            await self._link.close(wire.ABORT_CLOSURE)

    async def _pump_frames(self) -> None:
        sender = asyncio.create_task(self._send_frames(self._link))
        try:
            while self.tracker.ended is None:
                text = await self._link.receive()
                self.tracker.receive(json.loads(text), len(text))
        finally:
            sender.cancel()

    async def _send_frames(self, link: Link) -> None:
        with contextlib.suppress(Disconnected):  # the receiver meets it too
            while True:
                self.tracker.sendable.clear()
                while (text := self.tracker.next_frame()) is not None:
                    await link.send(text)
                await self.tracker.sendable.wait()

    async def _reconnect(self) -> None:
        deadline = time.monotonic() + self._policy.reconnect_timeout
        delay, cause = _FIRST_DELAY, "the connection closed"
        while time.monotonic() < deadline:
            try:
                await self._resume()
            except Disconnected as error:
                cause = str(error)
            else:
                self.reconnects += 1
                return
            await asyncio.sleep(delay * random.uniform(0.5, 1))  # jitter spreads out the clients
            delay = min(2 * delay, _LONGEST_DELAY)
        raise ConnectionFailedError(
            f"Lost the server and could not resume within {self._policy.reconnect_timeout:g} s: "
            f"{cause}."
        )

    async def _resume(self) -> None:
        tracker, info = self.tracker, self.tracker.info
        resume = {"type": "resume", "stream_id": info.stream_id, "after": tracker.last_seq}
        self._link, answer = await self._handshake(resume)
        if answer["type"] == "resumed":
            tracker.resumed(answer["commands_accepted"])
            return
        # Rebuild only on another server: the same one may have erased the stream and forgotten it.
        restarted = answer["code"] == "unknown_stream" and answer["server_id"] != info.server_id
        if restarted and self._policy.rebuild:
            self._link, answer = await self._handshake(self._open_frame)
            if answer["type"] == "opened":
                self._announce(tracker.rebuild(answer))
                return
        if "retry_after" in answer:
            raise Disconnected(f"the server answered {answer['code']}")
        raise StreamEndedError.from_frame(answer)

    def _announce(self, rebuilt: Rebuilt) -> None:
        self.rebuilds += 1
        logger.warning(
            "The server restarted. Rebuilding the stream from %d pins and about %d tokens.",
            rebuilt.pins,
            rebuilt.tokens,
        )
        if self._policy.on_rebuild is not None:
            asyncio.get_running_loop().call_soon(self._policy.on_rebuild, rebuilt)

    async def _handshake(self, frame: Frame) -> tuple[Link, Frame]:
        """Dial, and send a first frame. If the answer is an error, the link is closed."""
        link, accepted = None, False
        try:
            async with asyncio.timeout(self._policy.open_timeout):
                link = await self._dial()
                await link.send(json.dumps(frame))
                answer = json.loads(await link.receive())
            accepted = answer["type"] != "error"
            return link, answer
        except TimeoutError:
            raise Disconnected(f"no answer in {self._policy.open_timeout:g} s") from None
        finally:
            if link is not None and not accepted:
                await link.close(wire.NORMAL_CLOSURE)
