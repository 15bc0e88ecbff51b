"""Wipes what work leaves behind, shortly after it ends."""

import asyncio
import contextvars
import time

from ringserve.frontend.engine import Engine
from ringserve.privacy.allocator import why_not_wiping, wiping_is_off
from ringserve.privacy.residue import WIPES_STACKS, wipe_residue, wipe_stack

_DELAY = 0.02  # seconds for the ended work's tasks to unwind
_SHORTEST_REST = 0.25  # seconds; all that ends meanwhile shares one wipe
_REST_PER_SECOND = 50  # of collecting garbage, which so takes 2% of the time at most


class Wiper:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_thorough = WIPES_STACKS and why_not_wiping() is None
        self._next: asyncio.Future[bool] | None = None
        self._task: asyncio.Task[None] | None = None
        self._rested_at = 0.0

    def wipe_soon(self) -> asyncio.Future[bool]:
        """The future, which others share, tells whether all that has ended by now is gone."""
        if self._next is None:
            self._next = asyncio.get_running_loop().create_future()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        return self._next

    async def wipe(self) -> None:
        await asyncio.shield(self.wipe_soon())

    async def _run(self) -> None:
        while self._next is not None:
            await asyncio.sleep(max(_DELAY, self._rested_at - time.monotonic()))
            done, self._next = self._next, None
            done.set_result(not wiping_is_off() and await self._wipe() and self._is_thorough)

    async def _wipe(self) -> bool:
        # The engine first: it lets go of a cancelled request only when it reads its inbox.
        zeroed = asyncio.wrap_future(self._engine.wipe())
        while not zeroed.done() and self._engine.healthy:
            await asyncio.wait([zeroed], timeout=1)
        began = time.thread_time()
        wipe_residue()
        rest = max(_SHORTEST_REST, _REST_PER_SECOND * (time.thread_time() - began))
        self._rested_at = time.monotonic() + rest
        # Once more from the loop itself, since this coroutine's frames cover part of the stack.
        asyncio.get_running_loop().call_soon(wipe_stack)
        return not zeroed.cancel() and zeroed.exception() is None
