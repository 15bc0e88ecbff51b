"""The client's protocol state, without I/O: what to send next, and what has come back."""

import asyncio
import dataclasses
import itertools
from collections import deque

from ringserve.client.errors import StreamEndedError, StreamError
from ringserve.client.history import History
from ringserve.client.pending import PendingCommand
from ringserve.client.results import Rebuilt, StreamInfo
from ringserve.protocol import wire
from ringserve.protocol.wire import Frame

MAX_UNREAD_TOKENS = 1024  # past it, replies go unacknowledged, which pauses the stream


def _read_info(opened: Frame) -> StreamInfo:
    names = (field.name for field in dataclasses.fields(StreamInfo))
    return StreamInfo(**{name: opened[name] for name in names if name in opened})


class CommandTracker:
    """Matches replies to commands, and keeps each command until it has been answered.

    It never has more commands in flight than the server will queue. So the server never stops
    reading the socket, and sees a cancel or an ack at once.
    """

    def __init__(self, opened: Frame, *, keep_history: bool) -> None:
        self.commands: dict[int, PendingCommand] = {}  # unanswered, oldest first
        self.ended: StreamError | None = None
        self.sendable = asyncio.Event()  # set when `next_frame` may return a frame
        self.answered = asyncio.Event()  # set when a command finishes
        self._ids = itertools.count(1)
        self._unsent: deque[PendingCommand] = deque()
        self._cancels: deque[PendingCommand] = deque()
        self._generating: set[PendingCommand] = set()
        self._cost = 0  # what `commands` count toward the server's max_queued_bytes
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
        self._sent_cost = 0  # the part of `_cost` that has been sent

    # The caller's side.

    async def submit(self, frame: Frame, *, awaited: bool = True) -> PendingCommand:
        """Queue a command, once there is room for it."""
        command = PendingCommand(frame | {"id": next(self._ids)}, awaited=awaited)
        if command.size > (limit := self.info.limits["max_frame_bytes"]):
            raise StreamError(
                f"The command has {command.size} bytes and the limit is {limit}; send it in parts.",
                "frame_too_large",
            )
        while self.ended is None and self._is_full(len(self.commands), self._cost):
            self.answered.clear()
            await self.wait(self.answered)
        self.check_open()
        self._enqueue(command)
        return command

    def cancel(self, command: PendingCommand) -> None:
        if command.outcome is None and not command.cancelled:
            command.cancelled = True
            if command.number is not None:
                self._cancels.append(command)
            self.sendable.set()

    async def wait(self, event: asyncio.Event) -> None:
        """Wait for replies. All are acknowledged meanwhile, since a paused stream sends none."""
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
        out = len(self.commands) - len(self._unsent)
        if not self._unsent or self._is_full(out, self._sent_cost):
            return None
        command = self._unsent.popleft()
        command.number = self._commands_sent
        self._commands_sent += 1
        self._sent_cost += command.cost
        if command.cancelled:
            self._cancels.append(command)
        return command.text

    def receive(self, frame: Frame, size: int) -> None:
        self.last_seq = frame.get("seq", self.last_seq)
        self._unacknowledged += size
        kind, command = frame["type"], self.commands.get(frame.get("id", 0))
        if command is None:
            if kind == "error":
                self.end(StreamEndedError.from_frame(frame))
            elif kind == "draining":
                self.draining = frame["deadline"]
        elif kind == "token":
            command.add_token(frame)
        elif kind == "tool_call":
            command.add_tool_call(frame)
        elif kind == "error":
            self._finish(command, StreamError.from_frame(frame))
        else:
            self._succeed(command, frame)
        if self._ack_due():
            self.sendable.set()

    def resumed(self, commands_accepted: int) -> None:
        """Resend the commands that the server never got, and all cancels, as it counts none."""
        self._commands_sent = commands_accepted
        self._unacknowledged = 0
        self._cancels.clear()
        for command in self.commands.values():
            if command.number is not None and command.number >= commands_accepted:
                command.number = None
                self._sent_cost -= command.cost
            elif command.number is not None and command.cancelled:
                self._cancels.append(command)
        self._unsent = deque(
            command for command in self.commands.values() if command.number is None
        )

    def rebuild(self, opened: Frame) -> Rebuilt:
        """Go on in a new stream: first the history, then the commands still unanswered."""
        assert self._history is not None
        for command in list(self.commands.values()):
            if command.has_output:
                message = "The server restarted during this reply; the rebuilt stream lacks it."
                self._finish(command, StreamError(message, "interrupted"))
        replay = [
            PendingCommand(frame, awaited=False, replayed=True) for frame in self._history.appends()
        ]
        unanswered = [command for command in self.commands.values() if not command.replayed]
        old_stream_id = self.info.stream_id
        self._forget_commands()
        self._begin(opened)
        for command in replay + unanswered:
            self._enqueue(command)
        return Rebuilt(old_stream_id, self.info.stream_id, self._history.pins, self._history.tokens)

    def end(self, error: StreamError) -> None:
        """Fail every unanswered and later command, and forget the stream's text."""
        if self.ended is not None:
            return
        self.ended = error
        for command in list(self.commands.values()):
            self._finish(command, error)
        self._forget_commands()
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
            command.cancelled or len(command.unread) < MAX_UNREAD_TOKENS
            for command in self._generating
        )

    def _enqueue(self, command: PendingCommand) -> None:
        command.number = None
        self.commands[command.id] = command
        self._cost += command.cost
        self._unsent.append(command)
        if command.generates:
            self._generating.add(command)
        self.sendable.set()

    def _forget_commands(self) -> None:
        for collection in (self.commands, self._unsent, self._cancels, self._generating):
            collection.clear()
        self._cost = 0

    def _succeed(self, command: PendingCommand, frame: Frame) -> None:
        before = self.position
        if command.frame["type"] != "ask":  # an ask reports the position at which it began
            self.position = frame.get("position", self.position)
            self.evicted = frame.get("evicted", self.evicted)
        if self._history is not None and not command.replayed:
            self._history.record(command, self.position - before)
        self._finish(command, frame)
        if frame["type"] == "closed":
            self.end(StreamEndedError("The stream is closed; open another.", "closed"))

    def _finish(self, command: PendingCommand, outcome: Frame | StreamError) -> None:
        del self.commands[command.id]
        self._generating.discard(command)
        self._cost -= command.cost
        if command.number is not None:
            self._sent_cost -= command.cost
        if isinstance(outcome, StreamError) and not command.awaited:
            self._unreported = self._unreported or outcome
        command.finish(outcome)
        self.answered.set()
        if self._unsent:
            self.sendable.set()
