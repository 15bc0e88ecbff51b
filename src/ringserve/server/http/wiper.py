"""Wipes what work leaves behind, shortly after it ends.

Freed memory is overwritten, so the task is to free garbage that is held in cycles. A full
collection walks every open stream's objects and stalls the event loop meanwhile. So a large server
collects the young generations only, and checks by weak references that this freed what has ended.
"""

import asyncio
import contextlib
import contextvars
import gc
import time
import weakref
from collections.abc import Iterator, Sized

from ringserve.frontend.engine import Engine
from ringserve.privacy.allocator import why_not_wiping, wiping_is_off
from ringserve.privacy.residue import WIPES_STACKS, wipe_residue, wipe_stack

LIFETIME = "lifetime"  # its key in the state that uvicorn gives each request
SMALL_SERVER = 32  # connections and streams, up to which every collection is a full one

_DELAY = 0.02  # seconds for the ended work's tasks to unwind
_SHORTEST_REST = 0.25  # seconds; all that ends meanwhile shares one wipe
_REST_PER_SECOND = 50  # of collecting garbage, which so takes 2% of the time at most
# Cycles that hold no text, such as closed TLS transports, are collected once this many connections
# and requests have ended for each that is open.
_ENDED_PER_OPEN = 20


class Wiper:
    def __init__(self, engine: Engine) -> None:
        self.connections: Sized = ()
        self._engine = engine
        self._is_thorough = WIPES_STACKS and why_not_wiping() is None
        self._next: asyncio.Future[bool] | None = None
        self._task: asyncio.Task[None] | None = None
        self._rested_at = 0.0
        self._is_urgent = asyncio.Event()
        self._ended: list[weakref.ref[object]] = []
        self._ended_since_full = 0

    def wipe_soon(self, *ended: object) -> asyncio.Future[bool]:
        """The future, which others share, tells whether all that has ended by now is gone.

        `ended` are objects that lead to the work's text, and that nothing should refer to any more.
        """
        self._ended += map(weakref.ref, ended)
        if self._next is None:
            self._next = asyncio.get_running_loop().create_future()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        return self._next

    async def wipe(self) -> None:
        """For an erasure, which does not wait for the rest between two wipes."""
        self._is_urgent.set()
        await asyncio.shield(self.wipe_soon())

    async def _run(self) -> None:
        while self._next is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._rested_at - time.monotonic()):
                    await self._is_urgent.wait()
            self._is_urgent.clear()
            done, ended, self._next, self._ended = self._next, self._ended, None, []
            await asyncio.sleep(_DELAY)
            done.set_result(not wiping_is_off() and await self._wipe(ended) and self._is_thorough)

    async def _wipe(self, ended: list[weakref.ref[object]]) -> bool:
        # The core first: the front end holds a cancelled request until the core has answered.
        zeroed = asyncio.wrap_future(self._engine.wipe())
        while not zeroed.done() and self._engine.healthy:
            await asyncio.wait([zeroed], timeout=1)
        began = time.thread_time()
        self._collect(ended)
        rest = max(_SHORTEST_REST, _REST_PER_SECOND * (time.thread_time() - began))
        self._rested_at = time.monotonic() + rest
        # Once more from the loop itself, since this coroutine's frames cover part of the stack.
        asyncio.get_running_loop().call_soon(wipe_stack)
        return not zeroed.cancel() and zeroed.exception() is None

    def _collect(self, ended: list[weakref.ref[object]]) -> None:
        size = len(self.connections) + self._engine.streams.taken
        self._ended_since_full += len(ended)
        if size > SMALL_SERVER and self._ended_since_full < _ENDED_PER_OPEN * size:
            wipe_residue(generation=1)
            if all(each() is None for each in ended):
                return
        wipe_residue()
        self._ended_since_full = 0


def leave_full_collections_to_the_wiper() -> None:
    if not wiping_is_off():
        gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)


class Lifetime:
    """Tells the wiper when a connection has closed and its last request has returned."""

    def __init__(self, wiper: Wiper, *parts: object) -> None:
        self._wiper = wiper
        self._parts = weakref.WeakSet(parts)
        self._holders = 1

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holders += 1
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        self._holders -= 1
        self._wiper.wipe_soon(*() if self._holders else self._parts)
