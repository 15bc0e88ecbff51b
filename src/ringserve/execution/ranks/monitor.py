"""The server's end of the ranks' connections: it gathers answers, and notices deaths and hangs."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from ringserve.errors import EngineError, RingserveError, StartupError
from ringserve.execution.ranks.channel import Arrays, MessageKind, RankChannel, from_json
from ringserve.execution.ranks.process import Spawner

HEARTBEAT_SECONDS = 0.5
# Limits are counted in the watchdog's own ticks of a heartbeat, so that a pause of the whole
# machine is not taken for the silence of one rank.
_SILENT_TICKS = 10
_STALLED_TICKS = 12
_SILENT_TICKS_AT_START = 240  # loading a library keeps a rank's heartbeat waiting

Answers = dict[int, Arrays]  # by rank


class Monitor:
    def __init__(self, spawner: Spawner, on_failure: Callable[[str], None]) -> None:
        self.serving = False  # until then a failure is a StartupError
        self._spawner, self._on_failure = spawner, on_failure
        self._channels = [RankChannel(placement.connection) for placement in spawner.placements]
        self._changed = threading.Condition()
        self._ended: str | None = None
        self._one_has_gone = False
        self._unanswered: list[deque[Answers]] = [deque() for _ in self._channels]
        self._silent = [0] * len(self._channels)  # ticks since each rank was heard
        self._progress = [0] * len(self._channels)
        self._stalled = 0  # ticks since any rank made progress
        for rank in range(len(self._channels)):
            name = f"ringserve-rank-{rank}"
            threading.Thread(target=self._listen, args=[rank], name=name, daemon=True).start()
        threading.Thread(target=self._watch, name="ringserve-watchdog", daemon=True).start()

    def ask(self, kind: MessageKind, messages: Sequence[Arrays]) -> Callable[[], list[Arrays]]:
        """Send each rank its message, and return the call that waits for their answers."""
        answers: Answers = {}
        with self._changed:
            if self._ended is not None:
                raise self._error()
            for queue in self._unanswered:
                queue.append(answers)
        self._send(kind, messages)
        return lambda: self._wait(answers)

    def tell(self, kind: MessageKind, messages: Sequence[Arrays]) -> None:
        """Send each rank a message that has no answer."""
        if self._ended is not None:
            raise self._error()
        self._send(kind, messages)

    def close(self) -> None:
        idle = not any(self._unanswered)
        if self._end("The engine has shut down.") and idle:
            for channel in self._channels:
                with suppress(OSError):
                    channel.send(MessageKind.STOP)
        self._hang_up()

    def _send(self, kind: MessageKind, messages: Sequence[Arrays]) -> None:
        for channel, message in zip(self._channels, messages, strict=True):
            with suppress(OSError):  # the thread that listens to this rank reports it
                channel.send(kind, message)

    def _wait(self, answers: Answers) -> list[Arrays]:
        count = len(self._channels)
        with self._changed:
            self._changed.wait_for(lambda: len(answers) == count or self._ended)
        if len(answers) < count:
            raise self._error()
        return [answers[rank] for rank in range(count)]

    def _listen(self, rank: int) -> None:
        try:
            while True:
                self._take(rank, *self._channels[rank].receive())
        except OSError:
            with self._changed:  # the others will follow the first, while its end is looked into
                first, self._one_has_gone = not self._one_has_gone, True
            if first and self._ended is None:
                self._lose(f"{self._name(rank)} {self._spawner.exit_reason(rank)}")

    def _take(self, rank: int, kind: MessageKind, arrays: Arrays) -> None:
        if kind == MessageKind.FAILED:
            if self._one_has_gone:  # that is the cause, and its report is on its way
                return
            reason = from_json(arrays)
            if self.serving:
                self._lose(f"{self._name(rank)} failed ({reason})")
            else:
                self._fail(f"{self._name(rank)}: {reason}")
            return
        with self._changed:
            self._silent[rank] = 0
            if kind == MessageKind.DONE:
                self._unanswered[rank].popleft()[rank] = arrays
                self._stalled = 0
                self._changed.notify_all()
            elif self._progress[rank] != arrays[0][0]:
                self._progress[rank] = arrays[0][0]
                self._stalled = 0

    def _watch(self) -> None:
        while self._ended is None:
            time.sleep(HEARTBEAT_SECONDS)
            with self._changed:
                self._silent = [ticks + 1 for ticks in self._silent]
                self._stalled = self._stalled + 1 if self.serving and any(self._unanswered) else 0
                silent, stalled = max(self._silent), self._stalled
                quietest = self._silent.index(silent)
            if silent > (limit := _SILENT_TICKS if self.serving else _SILENT_TICKS_AT_START):
                self._lose(
                    f"{self._name(quietest)} has been silent for {limit * HEARTBEAT_SECONDS:g} "
                    "seconds: it is stopped, or the link to it is down"
                )
            elif stalled > _STALLED_TICKS:
                self._lose(
                    f"No rank has made progress for {_STALLED_TICKS * HEARTBEAT_SECONDS:g} "
                    "seconds: one hangs, or a link between them is down"
                )

    def _lose(self, cause: str) -> None:
        self._fail(f"{cause}. Check the ranks' hosts and start the server again.")

    def _fail(self, failure: str) -> None:
        with self._changed:  # whoever was waiting wakes to find the failure already recorded
            if not self._end(failure):
                return
            self._on_failure(failure)
        self._hang_up()

    def _end(self, reason: str) -> bool:
        """Whether this is the first reason."""
        with self._changed:
            first, self._ended = self._ended is None, self._ended or reason
            self._changed.notify_all()
        return first

    def _hang_up(self) -> None:
        for channel in self._channels:
            channel.close()
        self._spawner.stop()

    def _error(self) -> RingserveError:
        return EngineError(self._ended) if self.serving else StartupError(self._ended)

    def _name(self, rank: int) -> str:
        host = self._spawner.placements[rank].host
        return f"Rank {rank}" if host is None else f"Rank {rank} on {host}"
