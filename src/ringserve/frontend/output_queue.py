"""The caller's end of one or more requests: their deltas, read from a thread or an event loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from ringserve.core.messages import Abort, Command, Pause
from ringserve.errors import RingserveError
from ringserve.frontend.outputs import Delta

MAX_UNREAD = 4096  # tokens and scores; at this many the requests pause until half are read
_DELTAS_PER_READ = 32


def call_on(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    """Run `action` soon on the loop. From its own thread this costs no system call."""
    if asyncio._get_running_loop() is loop:
        loop.call_soon(action)
    else:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(action)


class OutputQueue:
    """Ends after each choice's last delta. Call `cancel` if you stop reading before that."""

    def __init__(self, send: Callable[[Command], None]) -> None:
        self.num_requests = 0
        self._send = send
        self._lock = threading.RLock()
        self._deltas: deque[Delta] = deque()
        self._unfinished: set[int] = set()
        self._unread = 0
        self._paused = False
        self._error: RingserveError | None = None
        self._wake: Callable[[], object] | None = None

    def expect(self, ids: range) -> None:
        with self._lock:
            self._unfinished.update(ids)
            self.num_requests += 1

    def put(self, id: int, delta: Delta) -> None:
        with self._lock:
            self._deltas.append(delta)
            self._unread += len(delta.tokens) + len(delta.prompt_scores)
            if delta.finish_reason is not None:
                self._unfinished.discard(id)
            if self._unread >= MAX_UNREAD and not self._paused:
                self._pause(True)
            self._notify()

    def fail(self, error: RingserveError) -> None:
        """One choice's failure ends all the others."""
        with self._lock:
            if self._error is None:
                self.cancel()
                self._error = error
            self._notify()

    def cancel(self) -> None:
        with self._lock:
            if self._unfinished and self._error is None:
                self._send(Abort(list(self._unfinished)))

    def read(self) -> list[Delta]:
        """Wait for some deltas. There are none once every choice has ended."""
        arrived = threading.Event()
        while (deltas := self._take(arrived.set)) is None:
            arrived.wait()
            arrived.clear()
        return deltas

    def __iter__(self) -> Iterator[Delta]:
        while deltas := self.read():
            yield from deltas

    async def batches(self) -> AsyncIterator[list[Delta]]:
        arrived, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            arrived.set() if asyncio._get_running_loop() is loop else call_on(loop, arrived.set)

        while (deltas := self._take(wake)) != []:
            if deltas is None:
                await arrived.wait()
                arrived.clear()
            else:
                yield deltas

    def _notify(self) -> None:
        if (wake := self._wake) is not None:
            self._wake = None
            wake()

    def _pause(self, paused: bool) -> None:
        self._paused = paused
        self._send(Pause(list(self._unfinished), paused))

    def _take(self, wake: Callable[[], object]) -> list[Delta] | None:
        """The next deltas, or None if more will come, in which case `wake` is called then."""
        with self._lock:
            if not self._deltas:
                if self._error is not None:
                    raise self._error
                self._wake = wake
                return None if self._unfinished else []
            deltas = []
            for _ in range(min(len(self._deltas), _DELTAS_PER_READ)):
                deltas.append(delta := self._deltas.popleft())
                self._unread -= len(delta.tokens) + len(delta.prompt_scores)
            if self._paused and self._unread <= MAX_UNREAD // 2:
                self._pause(False)
            return deltas
