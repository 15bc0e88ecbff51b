"""The caller's end of one or more requests: their deltas, read from a thread or an event loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from ringserve.core.messages import Abort, Command, Pause
from ringserve.errors import RingserveError
from ringserve.frontend.outputs import Delta

# A queue's requests pause when it holds this much, and go on when half of it is read.
MAX_UNREAD_BYTES = 1 << 20
# Once all queues together hold this much, the limit of each is the smaller one.
MAX_TOTAL_UNREAD_BYTES = 128 << 20
MIN_UNREAD_BYTES = 16 << 10
_DELTAS_PER_READ = 32


def call_on(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    """Run `action` soon on the loop. From its own thread this costs no system call."""
    if asyncio._get_running_loop() is loop:
        loop.call_soon(action)
    else:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(action)


def size_of(delta: Delta) -> int:
    """An estimate from above of the bytes that a delta's objects take."""
    size = 600 + 2 * len(delta.text)
    for token in [*delta.prompt_scores, *delta.tokens] if delta.prompt_scores else delta.tokens:
        size += 200 + 160 * len(token.top)
    return size


class UnreadBytes:
    """What an engine's output queues hold together. Its lock guards each of them too."""

    def __init__(self) -> None:
        self.total = 0
        self.lock = threading.RLock()

    @property
    def limit(self) -> int:
        return MAX_UNREAD_BYTES if self.total < MAX_TOTAL_UNREAD_BYTES else MIN_UNREAD_BYTES


class OutputQueue:
    """Ends after each choice's last delta. Call `cancel` if you stop reading before that."""

    def __init__(self, send: Callable[[Command], None], all_queues: UnreadBytes) -> None:
        self.num_requests = 0
        self._send = send
        self._all = all_queues
        self._lock = all_queues.lock
        self._deltas: deque[Delta] = deque()
        self._unfinished: set[int] = set()
        self._unread = 0
        self._is_cancelled = False
        self._paused = False
        self._error: RingserveError | None = None
        self._wake: Callable[[], object] | None = None

    def expect(self, ids: range) -> None:
        with self._lock:
            self._unfinished.update(ids)
            self.num_requests += 1

    def put(self, id: int, delta: Delta) -> None:
        with self._lock:
            if not self._is_cancelled:
                self._deltas.append(delta)
                delta.size = size = size_of(delta)
                self._unread += size
                self._all.total += size
            if delta.finish_reason is not None:
                self._unfinished.discard(id)
            if (
                self._unread >= MIN_UNREAD_BYTES
                and self._unread >= self._all.limit
                and not self._paused
            ):
                self._pause(True)
            if self._wake is not None:
                self._notify()

    def fail(self, error: RingserveError) -> None:
        """One choice's failure ends all the others."""
        with self._lock:
            if self._error is None:
                self._abort()
                self._error = error
            self._notify()

    def cancel(self) -> None:
        """End the requests, and drop what is unread."""
        with self._lock:
            self._abort()
            self._is_cancelled = True
            self._deltas.clear()
            self._all.total -= self._unread
            self._unread = 0

    def _abort(self) -> None:
        if self._unfinished and self._error is None and not self._is_cancelled:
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
            count = min(len(self._deltas), _DELTAS_PER_READ)
            deltas = [self._deltas.popleft() for _ in range(count)]
            size = sum([delta.size for delta in deltas])
            self._unread -= size
            self._all.total -= size
            if self._paused and self._unread <= self._all.limit // 2:
                self._pause(False)
            return deltas
