"""uvicorn's protocols, with limits on connections, and made to forget a request once it ends."""

import asyncio
import contextlib
import resource
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from ringserve.config import EngineConfig
from ringserve.errors import OverloadedError, RequestError
from ringserve.server.http import limits
from ringserve.server.http.budget import ByteBudget, Share
from ringserve.server.http.errors import error_response
from ringserve.server.http.wiper import LIFETIME, Lifetime, Wiper

SHARED = "shared"  # its key in the state that uvicorn gives each connection

_SPARE_FILES = 256  # for the server's own, and for connections that are being turned away
_LINGER_SECONDS = 1  # closing with the request unread would reset the connection, reply and all
_ABNORMAL_CLOSURE, _TRY_AGAIN_LATER = 1006, 1013
_OBJECT_BYTES = 64  # that a fragment costs, however empty it is


@dataclass(frozen=True)
class Shared:
    """What all connections share."""

    connections: int
    wiper: Wiper
    count_refusal: Callable[[str], None]
    frames: ByteBudget = field(default_factory=ByteBudget)


def max_connections(config: EngineConfig) -> int:
    wanted = config.max_streams + config.max_num_queued_reqs + limits.SPARE_CONNECTIONS
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, max(files - _SPARE_FILES, files // 2))


class LimitedHttp(H11Protocol):
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= (most := self.app_state[SHARED].connections):
            message = f"The server has its limit of {most} connections. Retry shortly."
            self.app_state[SHARED].count_refusal("connections")
            _turn_away(transport, OverloadedError(message))
            return
        super().connection_made(transport)
        self.app_state = self.app_state | {LIFETIME: Lifetime(self.app_state[SHARED].wiper, self)}
        _limit_unread_time(transport)
        self._await_head()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._stop_head_timer()
        super().handle_websocket_upgrade(event)
        self.app_state[LIFETIME].release()

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            self.transport.close()  # a second reply would be read as part of the first
            return
        message = (
            f"The request is not valid HTTP, or its headers pass {limits.MAX_HEAD_BYTES} bytes."
        )
        _turn_away(self.transport, RequestError(message, code="invalid_http"))
        self.connection_lost(ConnectionAbortedError())

    def on_response_complete(self) -> None:
        # These would hold the URL, the headers and any unread body until the next request.
        self.scope = self.headers = self.cycle.scope = None  # type: ignore[assignment]
        self.cycle.body = bytearray()
        # First, since a pipelined request starts in the next call.
        self._await_head(idle=self.timeout_keep_alive)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # after a reset, the timer would hold on to the buffers
        _break_cycle(self.transport)
        self.app_state[LIFETIME].release()

    def _await_head(self, idle: float = 0) -> None:
        """uvicorn's own timer starts only after a reply, and any byte stops it."""
        self._stop_head_timer()
        if not self.transport.is_closing():
            seconds = idle + limits.HEAD_TIMEOUT
            self._head_timer = self.loop.call_later(seconds, self._close_if_idle)

    def _stop_head_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _close_if_idle(self) -> None:
        self._head_timer = None
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class LimitedWebSocket(WebSocketsSansIOProtocol):
    """Counts a frame against the budget while it arrives, which may be before any key has."""

    _continued = 0  # bytes in the fragments after a message's first
    _has_failed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        shared = self.app_state[SHARED]
        self.app_state = self.app_state | {LIFETIME: Lifetime(shared.wiper, self, self.conn)}
        self._share = Share(shared.frames)

    def data_received(self, data: bytes) -> None:
        if self._has_failed:
            return
        super().data_received(data)
        fragments = len(self.frames[0]) + self._continued if self.frames else 0
        try:
            self._share.resize(len(self.conn.reader.buffer) + fragments)
        except OverloadedError:
            self.conn.fail(_TRY_AGAIN_LATER, "the server holds as much input as it may")
            self.handle_parser_exception()

    def handle_parser_exception(self) -> None:
        """Linger, so that a client which is still sending gets to read the close code."""
        self._has_failed = self.close_sent = True
        self.queue.put_nowait({"type": "websocket.disconnect", "code": _ABNORMAL_CLOSURE})
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.transport.resume_reading()
        self.close_timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def handle_cont(self, event: Frame) -> None:
        self._continued = 0 if event.fin else self._continued + len(event.data) + _OBJECT_BYTES
        super().handle_cont(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._share.resize(0)
        super().connection_lost(exc)
        # These would hold the last frame in a cycle.
        self.conn.parser.close()
        self.conn.parser_exc = self.conn.handshake_exc = None
        _break_cycle(self.transport)
        self.app_state[LIFETIME].release()

    def keepalive_timeout(self) -> None:
        if self.read_paused and self.ping_timeout is not None:
            # We are slowing a fast writer, so its pong is stuck behind its data.
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
        else:
            super().keepalive_timeout()


def _break_cycle(transport: asyncio.Transport) -> None:
    """In Python 3.11 a closed transport refers to itself, and so awaits a full collection."""
    transport._read_ready_cb = None  # type: ignore[attr-defined]


def _turn_away(transport: asyncio.Transport, error: RequestError) -> None:
    response = error_response(error)
    status = HTTPStatus(response.status_code)
    head = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
    head += [b"%s: %s" % header for header in response.raw_headers]
    transport.set_protocol(asyncio.Protocol())  # which drops what arrives
    transport.write(b"\r\n".join([*head, b"", bytes(response.body)]))
    asyncio.get_running_loop().call_later(_LINGER_SECONDS, transport.abort)


def _limit_unread_time(transport: asyncio.Transport) -> None:
    """Only the kernel can tell a slow reader from one that has stopped: it holds megabytes."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # the client has left already
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * limits.UNREAD_TIMEOUT)
            )
