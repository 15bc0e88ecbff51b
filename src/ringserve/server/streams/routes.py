"""The stream socket, and the REST routes that list and erase streams."""

import contextlib
from typing import Any

from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect

from ringserve.errors import OverloadedError, RequestError
from ringserve.frontend.sessions.conversation import converse
from ringserve.frontend.sessions.registry import Sessions
from ringserve.frontend.sessions.session import Session
from ringserve.protocol.wire import PATH, Disconnected
from ringserve.server.fleet.replica import Replica
from ringserve.server.http.access import Access, bearer_key
from ringserve.server.http.errors import HttpError, error_response
from ringserve.server.http.wiper import Wiper
from ringserve.server.service import shutting_down


class SocketLink:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def send(self, text: str) -> None:
        try:
            await self._socket.send({"type": "websocket.send", "text": text})
        except (WebSocketDisconnect, RuntimeError):  # the latter once uvicorn has closed it
            raise Disconnected from None

    async def receive(self) -> str | bytes:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise Disconnected(code=message.get("code"))
        text: str | None = message.get("text")
        return b"" if text is None else text

    async def close(self, code: int) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(code)


def stream_routes(
    sessions: Sessions, access: Access, wiper: Wiper, replica: Replica | None
) -> APIRouter:
    router = APIRouter(tags=["streams"])

    def find(request: Request, stream_id: str) -> Session:
        try:
            return sessions.find(request.state.owner, stream_id)
        except OverloadedError:
            raise
        except RequestError as error:
            raise HttpError(404, str(error), code=error.code) from None

    def user_filter(request: Request, user: str | None) -> str | None:
        """A mistyped filter must not widen an erasure to everything."""
        if user == "" or len(request.query_params.multi_items()) > (user is not None):
            raise RequestError("The only query parameter is one user, not empty.", param="user")
        return user

    @router.websocket(PATH)
    async def stream_socket(socket: WebSocket) -> None:
        header_key = bearer_key(socket.headers.get("authorization"))

        def authorize(frame_key: str | None) -> str | None:
            owner = socket.state.owner = access.owner(header_key or frame_key)
            if owner is None:
                socket.state.outcome = "refused"
            return owner

        if replica is not None and replica.turns_sockets_away:
            await socket.send_denial_response(error_response(shutting_down()))
            return
        await socket.accept()
        await converse(sessions, SocketLink(socket), authorize)

    @router.get(PATH)
    async def list_streams(request: Request, user: str | None = None) -> dict[str, Any]:
        """List the key's streams."""
        owner, user = request.state.owner, user_filter(request, user)
        if replica is not None:
            return {"object": "list", "data": await replica.directory.find(owner, user, None)}
        owned = sessions.owned_by(owner, user)
        return {"object": "list", "data": [session.describe() for session in owned]}

    @router.delete(PATH)
    async def erase_streams(request: Request, user: str | None = None) -> dict[str, Any]:
        """Erase the key's streams and cached prefixes. Answers once their memory is zeroed."""
        owner, user = request.state.owner, user_filter(request, user)
        if replica is not None:
            return {"erased": await replica.directory.erase(owner, user, None)}
        erased = await sessions.erase_all(owner, user)
        await wiper.wipe()
        return {"erased": erased}

    @router.get(PATH + "/{stream_id}")
    async def inspect_stream(request: Request, stream_id: str) -> dict[str, Any]:
        """Describe one stream, without its text."""
        if replica is not None:
            return (await replica.directory.find(request.state.owner, None, stream_id))[0]
        return find(request, stream_id).describe()

    @router.delete(PATH + "/{stream_id}")
    async def erase_stream(request: Request, stream_id: str) -> dict[str, Any]:
        """Erase one stream. Answers once its memory is zeroed."""
        if replica is not None:
            return {"erased": await replica.directory.erase(request.state.owner, None, stream_id)}
        await sessions.erase([find(request, stream_id)])
        await wiper.wipe()
        return {"erased": [stream_id]}

    return router
