"""One stream as the protocol sees it. It outlives its sockets."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ringserve.errors import RequestError
from ringserve.frontend.engine import Engine
from ringserve.frontend.output_queue import call_on
from ringserve.frontend.sessions.attachment import Attachment
from ringserve.frontend.sessions.reply_log import ReplyLog
from ringserve.frontend.sessions.saved import SavedSession
from ringserve.frontend.streams.stream import StreamProcessor
from ringserve.protocol import frames, limits, wire
from ringserve.protocol.parsing import INLINE_BYTES, error_reply
from ringserve.saved import restore_fields, save_fields

ENDINGS = {
    "closed": "The stream was closed; open another.",
    "erased": "The stream was erased; open another.",
    "expired": "The stream had no socket for longer than --stream-idle-timeout; open another.",
}
MOVED = "moved"  # an ending that no client hears of, since the stream goes on elsewhere
_QUEUE_FULL = (
    "The stream's queue is full behind a generate or an unacknowledged reply. "
    "Cancel, ack or wait, then send the command again."
)


class Session:
    """Numbers a stream's replies, and keeps both directions of its traffic within bounds.

    Everything runs on the event loop, but for `_hear` and `open_stream`.
    """

    def __init__(
        self,
        engine: Engine,
        owner: str,
        frame: frames.OpenFrame,
        on_end: Callable[["Session", str | None], None],
    ) -> None:
        self.id = f"stream-{secrets.token_hex(16)}"
        self.owner = owner
        self.user = frame.user
        self.created = int(time.time())
        self.attachment: Attachment | None = None
        self.ended = False
        self.tokens_generated = 0
        self._engine = engine
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._log = ReplyLog(frame.acks)
        self._heard: deque[wire.Frame] = deque()
        self._collect_scheduled = False
        self._paused = False
        self._tokens_heard = 0
        self._expiry: asyncio.TimerHandle | None = None
        self._erasing: asyncio.Task[None] | None = None

        self._commands_accepted = 0
        self._stalled = False  # the queue is full, and only a cancel or an ack may move it
        self._submitting: asyncio.Future[None] | None = None
        self._frozen: asyncio.Event | None = None  # is set when the stream thaws

    def open_stream(self, frame: frames.OpenFrame, saved: SavedSession | None = None) -> None:
        """Blocks; called once, off the loop. A saved stream stays frozen, and lacks its blocks."""
        sinks = saved.stream.core.sequence.memory.shape.sinks if saved else None
        self.stream = StreamProcessor(self._engine, frame, self._hear, self.owner, sinks)
        if saved is None:
            return
        try:
            self._frozen = asyncio.Event()
            restore_fields(self, saved, "log", "expires_in", "stream")
            self._log.restore(saved.log)
            self.stream.restore(saved.stream)
        except BaseException:
            self.stream.erase().result()
            raise

    @property
    def is_frozen(self) -> bool:
        return self._frozen is not None

    @property
    def expires_in(self) -> float | None:
        return None if self._expiry is None else max(0, self._expiry.when() - self._loop.time())

    def shape(self) -> dict[str, Any]:
        return {"stream_id": self.id, **self.stream.shape, "position": self.stream.position}

    def describe(self) -> dict[str, Any]:
        """The stream for the REST routes, without any of its text."""
        return self.shape() | {
            "evicted": self.stream.evicted,
            "user": self.user,
            "created": self.created,
            "attached": self.attachment is not None,
            "paused": self._paused,
            "expires_in": self.expires_in,
            "queued_commands": self.stream.queued_commands,
            "queued_tokens": self.stream.queued_tokens,
        }

    # Sockets.

    def attach(self) -> Attachment:
        if self._expiry is not None:
            self._expiry.cancel()
            self._expiry = None
        self.attachment = Attachment()
        return self.attachment

    def check_resume(self, after: int) -> None:
        log = self._log
        if after >= log.next_seq:
            raise RequestError(f"after is beyond the last seq, {log.next_seq - 1}.", param="after")
        if after < log.first_seq - 1:
            raise RequestError(
                f"Replies before seq {log.first_seq} are no longer kept. Resume after "
                f"{log.first_seq - 1} to go on without them; a stream with acks loses none.",
                code="resume_gap",
                param="after",
            )

    def resume(self, frame: frames.ResumeFrame, server_id: str) -> Attachment:
        self.check_resume(frame.after)
        self.disconnect(displaced=True)
        attachment = self.attach()
        self._log.seek(frame.after)
        resumed: wire.Frame = {
            "type": "resumed",
            "commands_accepted": self._commands_accepted,
            "server_id": server_id,
        }
        if frame.id is not None:
            resumed["id"] = frame.id
        attachment.extra.append(wire.encode(resumed))
        self._log_changed()
        return attachment

    def detach(self, attachment: Attachment) -> None:
        if attachment is self.attachment:
            self._release()

    def disconnect(self, displaced: bool = False) -> None:
        """Close the stream's socket. Unless another has displaced it, its client is to resume."""
        if displaced:
            self._release(RequestError("Another socket resumed this stream.", code="displaced"))
        elif self.attachment is not None:
            self.attachment.close_code = wire.SERVICE_RESTART
            self._release()

    def _release(self, error: RequestError | None = None) -> None:
        attachment, self.attachment = self.attachment, None
        if attachment is None:
            return
        if error is not None:  # it concerns the socket, not the stream, so it has no seq
            attachment.extra.append(wire.encode(error_reply(error)))
            attachment.close_code = wire.POLICY_VIOLATION
        attachment.release()
        if not self.ended:
            self.expire_in(None)

    def expire_in(self, seconds: float | None) -> None:
        """Erase the stream unless a socket comes by then, or within --stream-idle-timeout."""
        timeout = self._engine.config.stream_idle_timeout
        timeout = timeout if seconds is None else min(timeout, seconds)
        self._expiry = self._loop.call_later(timeout, self.erase, "expired")

    # Moving.

    async def freeze(self) -> SavedSession:
        """Stop the stream and give its state. It takes no frame until `thaw`."""
        self._frozen = asyncio.Event()
        await self._finish_submitting()
        core_state = await asyncio.wrap_future(self.stream.freeze())
        stream = await asyncio.to_thread(self.stream.save, core_state)
        self._collect()
        return save_fields(SavedSession, self, stream=stream, log=self._log.save())

    def thaw(self) -> None:
        frozen, self._frozen = self._frozen, None
        if frozen is not None and not self.ended:
            self._paused = self._log.full
            self.stream.thaw(self._paused)
            frozen.set()

    async def _wait_for_thaw(self) -> None:
        while self._frozen is not None:
            await self._frozen.wait()

    # Commands.

    async def handle(self, attachment: Attachment, frame: frames.ClientFrame, cost: int) -> None:
        """Act on one frame. A frame of a socket that lost the stream meanwhile is dropped."""
        jumps_queue = frame.type in ("cancel", "ack")
        await self._finish_submitting()
        if not jumps_queue and self.stream.is_full:
            await self._wait_for_room(attachment)
        await self._wait_for_thaw()
        if attachment is not self.attachment:
            return
        match frame:
            case frames.CancelFrame(target=target):
                self.stream.cancel(target)
            case frames.AckFrame(seq=seq) if seq < self._log.next_seq:
                self._log.acknowledge(seq)
                self._log_changed()
            case frames.AckFrame():
                error = RequestError("No reply has had this seq yet.", param="seq")
                await self._refuse(attachment, error_reply(error, frame.id), counted=False)
            case frames.BadFrame() if jumps_queue:
                await self._refuse(attachment, error_reply(frame.error, frame.id), counted=False)
            case _ if self.stream.is_full:
                error = RequestError(_QUEUE_FULL, code="queue_full")
                reply = error_reply(error, frame.id) | {"retry_after": limits.STALL_SECONDS}
                await self._refuse(attachment, reply, counted=True)
            case _:
                self._accept(frame, cost)

    async def _wait_for_room(self, attachment: Attachment) -> None:
        """Leave the socket unread while the queue drains, which slows the writer.

        A queue behind a generate or an unacknowledged reply may never drain until a cancel or an
        ack is read. Then this returns without room, and the commands before it are refused.
        """
        while self.stream.is_full and attachment is self.attachment and not self._stalled:
            if attachment.broken:
                self._release()
                return
            tokens = self._tokens_heard
            attachment.answered.clear()
            try:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    await attachment.answered.wait()
            except TimeoutError:
                self._stalled = self._tokens_heard > tokens or self._log.needs_ack

    async def _refuse(self, attachment: Attachment, reply: wire.Frame, *, counted: bool) -> None:
        """Answer ahead of the queue, within the log's bounds."""
        while self._log.needs_reader and attachment is self.attachment and not attachment.broken:
            attachment.sent.clear()
            await attachment.sent.wait()
        await self._wait_for_thaw()
        if attachment is not self.attachment:
            return
        if attachment.broken or self._log.overrun:
            message = "Too many commands were sent ahead of their acks; resume the stream."
            self._release(RequestError(message, code="ack_overdue"))
        else:
            self._commands_accepted += counted
            self.send(reply)

    def _accept(self, frame: frames.ClientFrame, cost: int) -> None:
        self._commands_accepted += 1
        if cost <= INLINE_BYTES and frame.type not in ("generate", "ask"):
            self.stream.submit(frame, cost)
        else:  # it may tokenise for a second, or wait for a grammar
            self._submitting = self._loop.run_in_executor(None, self.stream.submit, frame, cost)

    async def _finish_submitting(self) -> None:
        """Keeps commands in order, even if the last one came on another socket."""
        while self._submitting is not None and not self._submitting.done():
            await asyncio.wait([self._submitting])

    # Replies.

    def _hear(self, reply: wire.Frame) -> None:
        """May be called on any thread. A burst of replies wakes the loop once."""
        self._heard.append(reply)
        if not self._collect_scheduled:
            self._collect_scheduled = True
            call_on(self._loop, self._collect)

    def _collect(self) -> None:
        self._collect_scheduled = False
        while self._heard:
            reply = self._heard.popleft()
            if self.ended:
                continue
            self._log.add(reply)
            if reply["type"] in ("token", "tool_call"):
                self._tokens_heard += 1
                self.tokens_generated += reply["type"] == "token"
            elif reply["type"] == "closed":
                self._end("closed")
            else:
                self._stalled = False
                if self.attachment is not None:
                    self.attachment.answered.set()
        self._log_changed()

    def send(self, reply: wire.Frame) -> None:
        self._log.add(reply)
        self._log_changed()

    def next_reply(self, attachment: Attachment) -> str | None:
        if attachment.extra:
            return attachment.extra.popleft()
        if attachment is not self.attachment:
            return None
        text = self._log.take()
        if self._paused:
            self._log_changed()
            attachment.sent.set()
        return text

    def _log_changed(self) -> None:
        if not self.ended and self._frozen is None and self._log.full != self._paused:
            self._paused = not self._paused
            self.stream.pause(self._paused)
        if self.attachment is not None:
            self.attachment.sendable.set()

    # The end.

    def erase(self, ending: str | None) -> asyncio.Task[None]:
        """End the stream now. The task is done once its memory is zeroed.

        `ending` is a key of ENDINGS, MOVED, or None at shutdown, after which clients may rebuild.
        """
        if self._erasing is None:
            if not self.ended:
                self._log.forget()
                if ending in ENDINGS:
                    self._log.add(error_reply(RequestError(ENDINGS[ending], code=ending)))
                elif self.attachment is not None:
                    self.attachment.close_code = wire.SERVICE_RESTART
                self._end(ending)
            self._erasing = self._loop.create_task(self._erase_stream())
        return self._erasing

    async def zeroed(self) -> None:
        """For a stream that has ended. One that was closed is zeroed already."""
        if self._erasing is not None:
            await asyncio.shield(self._erasing)

    async def _erase_stream(self) -> None:
        await self._finish_submitting()
        await asyncio.wrap_future(self.stream.erase())

    def _end(self, ending: str | None) -> None:
        self.ended = True
        if self._expiry is not None:
            self._expiry.cancel()
        if self.attachment is not None:
            self.attachment.extra.extend(iter(self._log.take, None))
        self._release()
        self._log.forget()
        self._on_end(self, ending)
