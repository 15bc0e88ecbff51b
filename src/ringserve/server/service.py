"""What the routes share: the engine, the settings, and the requests that are under way."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ringserve.frontend.engine import Engine
from ringserve.frontend.scoped_cache import ScopedCache
from ringserve.privacy.audit_log import AuditLog
from ringserve.privacy.residue import WipingExecutor
from ringserve.server.http import limits
from ringserve.server.http.budget import ByteBudget, Share
from ringserve.server.http.errors import HttpError, audit_unavailable
from ringserve.server.http.wiper import Wiper
from ringserve.server.metrics import Metrics
from ringserve.server.openai.responses.history import StoredResponse
from ringserve.server.settings import ServerSettings

Result = TypeVar("Result")


class Service:
    def __init__(
        self,
        engine: Engine,
        settings: ServerSettings,
        metrics: Metrics,
        audit_log: AuditLog | None = None,
    ) -> None:
        self.engine = engine
        self.settings = settings
        self.metrics = metrics
        self.audit_log = audit_log
        self.wiper = Wiper(engine)
        self.leaving = False  # /ready fails, and peers move no streams here
        self.draining = False  # no new work is taken
        self.stopping = asyncio.Event()  # work under way is given up
        self.requests = 0  # under way
        self._small_lane = WipingExecutor(8, "request")
        self._large_lane = WipingExecutor(1, "large-request")
        self.bodies = ByteBudget()
        self.responses: ScopedCache[StoredResponse] = engine.new_cache()
        metrics.watch(engine)
        metrics.watch_audit_log(lambda: audit_log is not None and not audit_log.flush())

    def check_ready(self) -> None:
        self.check_healthy()
        if self.draining:
            raise shutting_down()
        if self.audit_log is not None and not self.audit_log.flush():
            raise audit_unavailable()

    def check_healthy(self) -> None:
        if not self.engine.healthy:
            raise HttpError(503, "The engine has failed. Restart the server.", code="engine_failed")

    def check_model(self, name: str | None) -> None:
        if name and name not in self.settings.model_names:
            served = ", ".join(self.settings.model_names)
            message = f"That model does not exist. This server has {served}."
            raise HttpError(404, message, param="model", code="model_not_found")

    @contextmanager
    def under_way(self) -> Iterator[Share]:
        """Admit a request, for which a shutdown will wait. Its body counts until it ends."""
        self.check_ready()
        self.requests += 1
        try:
            with self.bodies.share() as share:
                yield share
        finally:
            self.requests -= 1

    async def off_loop(self, size: int, work: Callable[[], Result]) -> Result:
        """Run `work` on another thread. `size` is the number of bytes that it works on."""
        lane = self._small_lane if size <= limits.LARGE_BODY_BYTES else self._large_lane
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    def record_once_wiped(
        self, event: str, fields: dict[str, Any], kept_as: str | None = None
    ) -> None:
        """Wipe what ended work left behind, and then tell the audit log what became of it."""

        def record(wiped: asyncio.Future[bool]) -> None:
            erasure = kept_as or "wiped"
            if self.audit_log is not None:
                self.audit_log.record(
                    event, **fields, erasure=erasure if wiped.result() else "incomplete"
                )

        self.wiper.wipe_soon().add_done_callback(record)

    def close(self) -> None:
        for lane in (self._small_lane, self._large_lane):
            lane.shutdown(wait=False, cancel_futures=True)


def shutting_down() -> HttpError:
    return HttpError(503, "The server is shutting down. Retry elsewhere.", code="draining")
