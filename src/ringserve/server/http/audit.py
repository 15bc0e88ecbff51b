"""What goes into the audit log. No field holds anything that a client chose."""

import time
from collections.abc import Callable, Iterable
from http import HTTPMethod

from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ringserve.server.http.access import Access
from ringserve.server.http.errors import audit_unavailable
from ringserve.server.http.middleware import header_owner, is_open, refuse, route_path
from ringserve.server.service import Service


class Audited:
    """Records each request before it begins, and again once it has ended and is wiped."""

    def __init__(
        self, app: ASGIApp, service: Service, access: Access, routes: Callable[[], Iterable[str]]
    ) -> None:
        self._app = app
        self._service = service
        self._access = access
        named = () if service.audit_log is None else routes()
        self._routes = {route: compile_path(route)[0] for route in named}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log = self._service.audit_log
        if log is None or (scope["type"] == "http" and is_open(scope)):
            await self._app(scope, receive, send)
            return
        state = scope["state"]
        about = {
            "request_id": state["audit_id"],
            "key": header_owner(self._access, scope) or None,
            "route": self._route(scope),
        }
        if not log.admit("request_begin", **about):
            await refuse(audit_unavailable(), scope, receive, send)
            return
        began, reply = time.monotonic(), _ReplyWatcher(send)
        try:
            await self._app(scope, receive, reply.send)
        except Exception:
            state["outcome"] = "failed"
            raise
        finally:
            usage = state.get("usage", {})
            self._service.record_once_wiped(
                "request_end",
                about
                | {
                    "key": state.get("owner") or about["key"],  # a socket's may come in a frame
                    "status": reply.status,
                    "outcome": state.get("outcome") or reply.outcome,
                    "seconds": round(time.monotonic() - began, 3),
                    "prompt_tokens": usage.get("prompt_tokens"),
                    "completion_tokens": usage.get("completion_tokens"),
                },
                state.get("kept_as"),
            )

    def _route(self, scope: Scope) -> str:
        """The route as the server spells it, since a URL is the client's text."""
        path, method = route_path(scope), scope.get("method", "WEBSOCKET")
        if "method" in scope and method not in HTTPMethod.__members__:
            method = "OTHER"
        known = (route for route, pattern in self._routes.items() if pattern.match(path))
        return f"{method} {next(known, 'unknown')}"


class _ReplyWatcher:
    """Watches a reply go by."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status: int | None = None
        self._is_whole = False

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self.status = message["status"]
        elif kind == "http.response.body":
            self._is_whole = not message.get("more_body")
        elif self.status is None:
            self.status, self._is_whole = (101 if kind == "websocket.accept" else 403), True
        await self._send(message)

    @property
    def outcome(self) -> str:
        if self.status is None or not self._is_whole:
            return "disconnected"
        if self.status == 500:
            return "failed"
        return "refused" if self.status >= 400 else "finished"
