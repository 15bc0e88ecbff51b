"""What every request passes before it reaches a route.

Plain ASGI, because Starlette's BaseHTTPMiddleware hides disconnects and skips WebSockets.
"""

import contextlib
import logging
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ringserve.errors import EngineError, RingserveError
from ringserve.server.http.access import Access, bearer_key
from ringserve.server.http.errors import REFUSAL, HttpError, error_response
from ringserve.server.http.wiper import LIFETIME, Wiper

# Every other route needs a key, whoever adds it.
_OPEN_ROUTES = {
    "http": {"/", "/health", "/ping", "/ready", "/metrics"},
    # These check a key themselves: browsers send theirs in the first frame, and peers prove theirs.
    "websocket": {"/v1/streams", "/fleet"},
}
_PAGE_FILES = "/static/"  # open too: the page needs them to ask for the key
_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:=/+-]{1,128}")

logger = logging.getLogger(__name__)


@dataclass
class Wiped:
    """Has every request wiped once it ends, since even a URL may hold something."""

    app: ASGIApp
    wiper: Wiper

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        state["witness"] = witness = _Witness()
        with state[LIFETIME].held() if LIFETIME in state else contextlib.nullcontext():
            try:
                await self.app(scope, receive, send)
            finally:
                if scope["type"] == "http":  # a WebSocket's scope lives as long as its connection
                    self.wiper.wipe_soon(witness)


class _Witness:
    """Lives as long as a request's scope, to which a weak reference cannot be made."""


@dataclass
class CountRefusals:
    """Counts the work that is turned away with a 429 or a 503."""

    app: ASGIApp
    count: Callable[[str], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)
        if (reason := scope["state"].get(REFUSAL)) and not is_open(scope):
            self.count(reason)


@dataclass
class RequestIds:
    """Names each reply, and turns a fault in a route into a 500 that carries the name."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        own_id = uuid.uuid4().hex
        request_id = offered if _REQUEST_ID.fullmatch(offered) else own_id
        # The audit log never has the client's name for it, which is the client's text.
        scope.setdefault("state", {}).update(request_id=request_id, audit_id=own_id)
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] in ("http.response.start", "websocket.accept"):
                started = True
                message.setdefault("headers", [])
                headers = MutableHeaders(scope=message)
                headers["X-Request-Id"] = request_id
                if request_id != own_id:
                    headers["X-Audit-Id"] = own_id
                headers["X-Content-Type-Options"] = "nosniff"
                headers["Cache-Control"] = "no-store"
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception:
            logger.exception("Fault %s", own_id)
            if not started:
                error = EngineError(f"The server failed. Its log has the details: fault {own_id}.")
                await refuse(error, scope, receive, send_with_id)


@dataclass
class SiteCheck:
    """Keeps other sites' pages away, which a browser would let reach a local server."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self.access.allows_host(host):
            message = "This server does not answer to that Host. Add it to --allowed-hosts."
            await refuse(HttpError(403, message, code="host_not_allowed"), scope, receive, send)
        elif origin is not None and not self.access.allows_origin(origin, host):
            message = "Pages of that Origin may not call this server. Add it to --allowed-origins."
            await refuse(HttpError(403, message, code="origin_not_allowed"), scope, receive, send)
        else:
            await self.app(scope, receive, send)


@dataclass
class KeyCheck:
    """Denies by default, and leaves the key's name in `request.state.owner`.

    It holds each key to its number of requests at once. Listing and erasing are always free.
    """

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as stack:
            try:
                if (owner := header_owner(self.access, scope)) is not None:
                    scope["state"]["owner"] = owner
                    if scope.get("method") == "POST" and not is_open(scope):
                        stack.enter_context(self.access.request_of(owner))
                elif not is_open(scope):
                    message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                    raise HttpError(401, message, code="invalid_api_key")
            except HttpError as refusal:
                await refuse(refusal, scope, receive, send)
            else:
                await self.app(scope, receive, send)


def header_owner(access: Access, scope: Scope) -> str | None:
    return access.owner(bearer_key(Headers(scope=scope).get("authorization")))


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def is_open(scope: Scope) -> bool:
    path = route_path(scope)
    return path in _OPEN_ROUTES[scope["type"]] or path.startswith(_PAGE_FILES)


async def refuse(error: RingserveError, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})  # before the handshake, this is a 403
    else:
        await error_response(error, scope)(scope, receive, send)
