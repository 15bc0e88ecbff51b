"""The client's side of the protocol, apart from any socket: what to send, and what came back."""

import asyncio
import dataclasses
import itertools
from collections import deque

from ringserve.client.calls import Call
from ringserve.client.errors import StreamEndedError, StreamError
from ringserve.client.history import History
from ringserve.client.results import Rebuilt, StreamInfo
from ringserve.protocol import wire
from ringserve.protocol.wire import Frame

MAX_UNREAD_TOKENS = 1024  # past it, replies go unacknowledged, which pauses the stream


def _read_info(opened: Frame) -> StreamInfo:
    return StreamInfo(*(opened[field.name] for field in dataclasses.fields(StreamInfo)))


class Exchange:
    """Matches replies to commands, and keeps each command until it has been answered.

    It never has more commands out than the server queues, so the server always reads on, and a
    cancel or an ack is heard at once.
    """

    def __init__(self, opened: Frame, *, keep_history: bool) -> None:
        self.calls: dict[int, Call] = {}  # unanswered, oldest first
        self.ended: StreamError | None = None
        self.sendable = asyncio.Event()  # `next_frame` may have something
        self.answered = asyncio.Event()  # a command finished
        self._ids = itertools.count(1)
        self._unsent: deque[Call] = deque()
        self._cancels: deque[Call] = deque()
        self._generating: set[Call] = set()
        self._cost = 0  # of `calls`
        self._waiters = 0
        self._unreported: StreamError | None = None
        self._begin(opened)
        self._history = History(self.info) if keep_history else None

    def _begin(self, opened: Frame) -> None:
        self.info = _read_info(opened)
        self.position: int = opened["position"]
        self.evicted = 0
        self.draining: float | None = None
        self.last_seq: int = opened["seq"]
        self._unacknowledged = 0  # characters
        self._commands_sent = 0
        self._sent_cost = 0  # of the calls that have a number

    # The caller's side.

    async def submit(self, frame: Frame, *, awaited: bool = True) -> Call:
        """Queue a command, once there is room for it."""
        call = Call(frame | {"id": next(self._ids)}, awaited=awaited)
        if call.size > (limit := self.info.limits["max_frame_bytes"]):
            raise StreamError(
                f"The command has {call.size} bytes and the limit is {limit}; send it in parts.",
                "frame_too_large",
            )
        while self.ended is None and self._is_full(len(self.calls), self._cost):
            self.answered.clear()
            await self.wait(self.answered)
        self.check_open()
        self._enqueue(call)
        return call

    def cancel(self, call: Call) -> None:
        if call.outcome is None and not call.cancelled:
            call.cancelled = True
            if call.number is not None:
                self._cancels.append(call)
            self.sendable.set()

    async def wait(self, event: asyncio.Event) -> None:
        """Wait for replies. Meanwhile all are acknowledged, or the wait might never end."""
        self._waiters += 1
        try:
            if self._ack_due():
                self.sendable.set()
            await event.wait()
        finally:
            self._waiters -= 1

    def check_open(self) -> None:
        if self.ended is not None:
            raise self.ended.with_traceback(None)

    def report_failure(self) -> None:
        """Raise, once, the first error of the commands that nobody waited for."""
        error, self._unreported = self._unreported, None
        if error is not None:
            raise error

    # The connection's side.

    def next_frame(self) -> str | None:
        if self._cancels:
            return wire.encode({"type": "cancel", "target": self._cancels.popleft().id})
        if self._ack_due():
            self._unacknowledged = 0
            return wire.encode({"type": "ack", "seq": self.last_seq})
        out = len(self.calls) - len(self._unsent)
        if not self._unsent or self._is_full(out, self._sent_cost):
            return None
        call = self._unsent.popleft()
        call.number = self._commands_sent
        self._commands_sent += 1
        self._sent_cost += call.cost
        if call.cancelled:
            self._cancels.append(call)
        return call.text

    def receive(self, frame: Frame, size: int) -> None:
        self.last_seq = frame.get("seq", self.last_seq)
        self._unacknowledged += size
        kind, call = frame["type"], self.calls.get(frame.get("id", 0))
        if call is None:
            if kind == "error":
                self.end(StreamEndedError.from_frame(frame))
            elif kind == "draining":
                self.draining = frame["deadline"]
        elif kind == "token":
            call.add_token(frame)
        elif kind == "tool_call":
            call.add_tool_call(frame)
        elif kind == "error":
            self._finish(call, StreamError.from_frame(frame))
        else:
            self._succeed(call, frame)
        if self._ack_due():
            self.sendable.set()

    def resumed(self, commands_accepted: int) -> None:
        """Send again what the server never had, and every cancel, since those are not counted."""
        self._commands_sent = commands_accepted
        self._unacknowledged = 0
        self._cancels.clear()
        for call in self.calls.values():
            if call.number is not None and call.number >= commands_accepted:
                call.number = None
                self._sent_cost -= call.cost
            elif call.number is not None and call.cancelled:
                self._cancels.append(call)
        self._unsent = deque(call for call in self.calls.values() if call.number is None)

    def rebuild(self, opened: Frame) -> Rebuilt:
        """Go on in a new stream: first the history, then the commands still unanswered."""
        assert self._history is not None
        for call in list(self.calls.values()):
            if call.has_output:
                message = "The server restarted during this reply; the rebuilt stream lacks it."
                self._finish(call, StreamError(message, "interrupted"))
        replay = [Call(frame, awaited=False, replayed=True) for frame in self._history.appends()]
        unanswered = [call for call in self.calls.values() if not call.replayed]
        old_stream_id = self.info.stream_id
        self._forget_calls()
        self._begin(opened)
        for call in replay + unanswered:
            self._enqueue(call)
        return Rebuilt(old_stream_id, self.info.stream_id, self._history.pins, self._history.tokens)

    def end(self, error: StreamError) -> None:
        """Fail every unanswered and later command, and forget the stream's text."""
        if self.ended is not None:
            return
        self.ended = error
        for call in list(self.calls.values()):
            self._finish(call, error)
        self._forget_calls()
        if self._history is not None:
            self._history.clear()
        self.answered.set()

    def _is_full(self, commands: int, cost: int) -> bool:
        limits = self.info.limits
        return commands >= limits["max_queued_commands"] or cost >= limits["max_queued_bytes"]

    def _ack_due(self) -> bool:
        # A character is up to 4 bytes, so this is well before the server would pause.
        if self._unacknowledged < self.info.limits["max_replay_bytes"] / 16:
            return False
        return self._waiters > 0 or all(
            call.cancelled or len(call.unread) < MAX_UNREAD_TOKENS for call in self._generating
        )

    def _enqueue(self, call: Call) -> None:
        call.number = None
        self.calls[call.id] = call
        self._cost += call.cost
        self._unsent.append(call)
        if call.generates:
            self._generating.add(call)
        self.sendable.set()

    def _forget_calls(self) -> None:
        for collection in (self.calls, self._unsent, self._cancels, self._generating):
            collection.clear()
        self._cost = 0

    def _succeed(self, call: Call, frame: Frame) -> None:
        before = self.position
        if call.frame["type"] != "ask":  # which reports the stream as it was when it began
            self.position = frame.get("position", self.position)
            self.evicted = frame.get("evicted", self.evicted)
        if self._history is not None and not call.replayed:
            self._history.record(call, self.position - before)
        self._finish(call, frame)
        if frame["type"] == "closed":
            self.end(StreamEndedError("The stream is closed; open another.", "closed"))

    def _finish(self, call: Call, outcome: Frame | StreamError) -> None:
        del self.calls[call.id]
        self._generating.discard(call)
        self._cost -= call.cost
        if call.number is not None:
            self._sent_cost -= call.cost
        if isinstance(outcome, StreamError) and not call.awaited:
            self._unreported = self._unreported or outcome
        call.finish(outcome)
        self.answered.set()
        if self._unsent:
            self.sendable.set()
