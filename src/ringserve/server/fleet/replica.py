"""This server as one replica of a fleet: it answers its peers, and asks them in turn."""

import asyncio
import contextlib
import contextvars
from collections.abc import Coroutine
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from ringserve.errors import RingserveError
from ringserve.frontend.sessions.registry import DrainingError, Sessions
from ringserve.server.fleet import limits, messages
from ringserve.server.fleet.balance import Balancer
from ringserve.server.fleet.credentials import Credentials
from ringserve.server.fleet.directory import Directory
from ringserve.server.fleet.link import LinkError, PeerLink
from ringserve.server.fleet.moves import Moves
from ringserve.server.fleet.peers import Peers
from ringserve.server.http.access import Access
from ringserve.server.service import Service


class Replica:
    def __init__(
        self, service: Service, sessions: Sessions, access: Access, credentials: Credentials
    ) -> None:
        self._service = service
        self._sessions = sessions
        self._credentials = credentials
        self._peers = peers = Peers(credentials, sessions.server_id, service.wiper)
        self._moves = moves = Moves(service, sessions, peers)
        self.directory = Directory(service, sessions, access, peers, moves)
        self._balancer = Balancer(sessions, peers, moves, self.directory)
        self._task: asyncio.Task[Any] | None = None  # evens out, or hands over
        sessions.fetch = self.directory.fetch

    @property
    def is_handing_over(self) -> bool:
        """Whether a drain has streams left that peers may still take."""
        is_awaited = self.turns_sockets_away or self._moves.has_stranded
        return is_awaited and self._task is not None and not self._task.done()

    @property
    def turns_sockets_away(self) -> bool:
        """A load balancer then tries another replica, which can resume any stream."""
        return self._service.draining and not self._balancer.is_stuck

    def announce(self) -> None:
        asking = self._peers.ask(messages.AskStatus(has_just_started=True), messages.Status)
        self._announcing = asyncio.create_task(asking)

    def hand_over(self, deadline: float) -> None:
        self._begin(self._balancer.hand_over(deadline))

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
        await self._moves.cancel(list(self._moves.under_way.values()))

    def routes(self) -> APIRouter:
        router = APIRouter()

        @router.websocket(limits.PATH)
        async def peer_socket(socket: WebSocket) -> None:
            await socket.accept()
            link = _link_over(socket)
            with contextlib.suppress(RingserveError):
                socket.state.outcome = "refused"
                await link.greet(self._credentials, self._sessions.server_id, is_caller=False)
                socket.state.outcome = None
                try:
                    await self._serve(await link.receive(messages.Request), link)
                except RingserveError as error:
                    await link.send(messages.Refused.of(error))
            self._service.wiper.wipe_soon(link)

        return router

    async def _serve(self, request: messages.Request, link: PeerLink) -> None:
        match request:
            case messages.AskStatus():
                await link.send(self._status())
                if request.has_just_started and not self._service.leaving:
                    self._begin(self._balancer.even_out())
            case messages.Query():
                await self.directory.serve_query(request, link)
            case messages.Pull():
                await self.directory.serve_pull(request, link)
            case messages.Offer():
                if self._service.leaving:
                    raise DrainingError
                self.directory.check_key(request.stream)
                await self._moves.receive(request, link)
            case messages.Settle():
                was_abandoned = await self._moves.settle(request.move_id)
                await link.send(messages.Settled(self._sessions.server_id, was_abandoned))

    def _status(self) -> messages.Status:
        engine = self._service.engine
        free_blocks = engine.capacity.reservable_blocks - engine.stats().stream_blocks
        return messages.Status(
            self._sessions.server_id,
            takes_streams=engine.healthy and not self._service.leaving,
            streams=engine.streams.taken,
            free_streams=engine.streams.limit - engine.streams.taken,
            free_kv_bytes=free_blocks * engine.layout.block_bytes,
        )

    def _begin(self, work: Coroutine[Any, Any, Any]) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = asyncio.create_task(work, context=contextvars.Context())


def _link_over(socket: WebSocket) -> PeerLink:
    async def send(data: bytes) -> None:
        try:
            await socket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError):  # the latter once uvicorn has closed it
            raise LinkError("the link closed") from None

    async def receive() -> bytes:
        data: bytes | None = (await socket.receive()).get("bytes")
        if data is None:
            raise LinkError("the link closed")
        return data

    return PeerLink(send, receive)
