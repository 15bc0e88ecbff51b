"""Run the app on uvicorn, until a signal drains it or the engine dies."""

import asyncio
import contextlib
import logging
import math
import resource
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from ringserve.frontend.sessions.registry import Sessions
from ringserve.privacy.residue import WipingExecutor
from ringserve.protocol.limits import MAX_FRAME_BYTES
from ringserve.server.app import create_app
from ringserve.server.fleet.credentials import Credentials
from ringserve.server.fleet.replica import Replica
from ringserve.server.http.access import Access
from ringserve.server.http.connections import (
    SHARED,
    LimitedHttp,
    LimitedWebSocket,
    Shared,
    max_connections,
)
from ringserve.server.http.limits import MAX_HEAD_BYTES
from ringserve.server.http.listener import Listener
from ringserve.server.http.reloading import Reloader
from ringserve.server.http.wiper import leave_full_collections_to_the_wiper
from ringserve.server.service import Service
from ringserve.server.streams.hooks import ServerHooks

_PING_SECONDS = 20.0
_POLL_SECONDS = 0.1
_FLUSH_SECONDS = 2  # for the last bytes of replies to leave, once the work has ended
_FAILING_SECONDS = 2  # for probes and clients to learn that the engine has died
_LAST_SECONDS = 10  # after the drain, for an engine that is stuck
# After the drain, the kernel's alarm ends a process that cannot end itself, as when it has no
# memory left. The core then zeroes its cache and exits too.
_EXIT_SECONDS = 30
# asyncio warns of each write between a client's leaving and the loop's next turn.
_CLIENT_LEFT = ("socket.send() raised exception.", "SSL connection is closed")

logger = logging.getLogger(__name__)


def serve(
    service: Service,
    access: Access,
    listener: Listener,
    reloader: Reloader,
    on_ready: Callable[[], None],
    peers: Credentials | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. A second signal ends the wait for work under way."""
    _raise_file_limit()
    logging.getLogger("asyncio").addFilter(lambda record: record.msg not in _CLIENT_LEFT)
    sessions = Sessions(service.engine, ServerHooks(service, access))
    replica = Replica(service, sessions, access, peers) if peers else None
    config = uvicorn.Config(
        create_app(service, sessions, access, replica),
        # uvloop, httptools and compression each keep what users sent in buffers of their own.
        loop="asyncio",
        http=LimitedHttp,
        ws=LimitedWebSocket,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ws_per_message_deflate=False,
        # Twice the limit, so that a frame a little too large gets an error and not a hang-up.
        ws_max_size=2 * MAX_FRAME_BYTES,
        ws_ping_interval=_PING_SECONDS,
        ws_ping_timeout=_PING_SECONDS,
        timeout_keep_alive=service.settings.keep_alive,  # type: ignore[arg-type]
        lifespan="off",
        log_config=None,
        log_level=service.settings.log_level,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    config.load()
    config.ssl = listener.tls
    _Server(config, service, sessions, replica, reloader, on_ready).run([listener.listen()])


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        service: Service,
        sessions: Sessions,
        replica: Replica | None,
        reloader: Reloader,
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._service = service
        self._sessions = sessions
        self._replica = replica
        self._reloader = reloader
        self._on_ready = on_ready
        self._hurry = False
        self._drain_at = math.inf
        self._revocations: set[asyncio.Task[list[str]]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(WipingExecutor())
        connections, wiper = max_connections(self._service.engine.config), self._service.wiper
        self.lifespan.state[SHARED] = Shared(
            connections, wiper, self._service.metrics.count_refusal
        )
        wiper.connections = self.server_state.connections
        leave_full_collections_to_the_wiper()
        await super().startup(sockets)
        self._on_ready()
        if self._replica is not None:
            self._replica.announce()

    async def on_tick(self, counter: int) -> bool:
        self._service.engine.expire_caches()
        if self._reloader.poll():
            self._reload()
        if time.monotonic() >= self._drain_at:
            self.should_exit = self._service.draining = True
        return await super().on_tick(counter) or self._service.engine.failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's handler raises the signal again at the end, before the engine could be closed.
        service, delay = self._service, self._service.settings.shutdown_delay
        self._hurry, service.leaving = service.leaving, True
        if not self._hurry:
            self._drain_at = time.monotonic() + delay
            signal.alarm(
                int(min(delay + service.settings.shutdown_timeout, 1 << 30)) + _EXIT_SECONDS
            )
        if self._hurry or not delay:
            self.should_exit = service.draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The port stays open meanwhile, for /ready to fail on and for streams to resume on.
        service, engine = self._service, self._service.engine
        service.leaving = True
        if engine.failure is None:
            await self._drain()
        if (failure := engine.failure) is not None:
            logger.error("%s Shutting down.", failure)
            self._sessions.tell_all({"type": "error", "code": "engine_error", "message": failure})
            await asyncio.sleep(_FAILING_SECONDS)
        signal.alarm(_EXIT_SECONDS)
        service.stopping.set()
        ending = asyncio.create_task(self._end_work(sockets))
        while not (await asyncio.wait([ending], timeout=_LAST_SECONDS))[0] and engine.healthy:
            pass
        if not engine.healthy and engine.failure is None:
            logger.error("The engine does not answer. Exiting without zeroing its cache.")
            engine.close()
        await ending

    async def _end_work(self, sockets: list[socket.socket] | None) -> None:
        if self._replica is not None:
            await self._replica.close()
        await self._sessions.close()
        await super().shutdown(sockets)
        await self._service.wiper.wipe()  # the audit log's last records wait for it
        self._service.close()

    async def _drain(self) -> None:
        service = self._service
        seconds = service.settings.shutdown_timeout
        logger.warning("Shutting down within %g s. Signal again to stop at once.", seconds)
        deadline = time.monotonic() + seconds
        if self._replica is None:
            self._sessions.drain(seconds)
        else:
            self._replica.hand_over(deadline)
        await asyncio.sleep(_POLL_SECONDS)  # for that news to reach the streams' clients
        while self._has_work() and time.monotonic() < deadline:
            if self._hurry or service.engine.failure is not None:
                break
            await asyncio.sleep(_POLL_SECONDS)

    def _has_work(self) -> bool:
        is_handing_over = self._replica is not None and self._replica.is_handing_over
        return bool(self._service.requests or self._sessions.attached or is_handing_over)

    def _reload(self) -> None:
        removed = self._reloader.reload()
        if self._service.audit_log is not None:
            outcome = "failed" if removed is None else "finished"
            self._service.audit_log.record(
                "reload", outcome=outcome, removed_keys=len(removed or ())
            )
        for name in removed or ():  # nobody could erase these now, and their sockets must not live
            revocation = asyncio.create_task(self._sessions.erase_all(name))
            self._revocations.add(revocation)
            revocation.add_done_callback(self._revocations.discard)


def _raise_file_limit() -> None:
    """The usual soft limit of 1,024 files is less than the default number of streams."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
