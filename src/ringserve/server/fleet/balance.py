"""Empties a replica that drains, and evens the fleet out when one has started."""

import asyncio
import logging
import random

from ringserve.errors import RingserveError
from ringserve.frontend.sessions.registry import Sessions
from ringserve.frontend.sessions.session import Session
from ringserve.server.fleet.directory import Directory
from ringserve.server.fleet.link import LinkError
from ringserve.server.fleet.messages import AskStatus, Status
from ringserve.server.fleet.moves import Moves
from ringserve.server.fleet.peers import Peer, Peers

_DEPARTURES = 4  # at once, in a drain
_RETRY_SECONDS = 0.25
# Before each round. They span the time that a balancer may take to notice a new replica.
_ROUND_DELAYS = (1, 1, 2, 2, 4, 8, 16, 32)
_SPARE_SHARE, _SPARE_STREAMS = 0.1, 4  # above the mean, which a replica may keep

logger = logging.getLogger(__name__)


class Balancer:
    def __init__(
        self, sessions: Sessions, peers: Peers, moves: Moves, directory: Directory
    ) -> None:
        self.is_stuck = False  # the drain has streams left that no peer takes
        self._sessions = sessions
        self._peers = peers
        self._moves = moves
        self._directory = directory
        self._refusals: set[str] = set()

    async def hand_over(self, deadline: float) -> None:
        """Move every stream away. Those that no peer takes hear of the deadline, and wait here."""
        loop, sessions = asyncio.get_running_loop(), self._sessions
        sessions.refuse_new()
        while sessions.all or self._moves.under_way:
            before = len(sessions.all)
            await self._offer_all()
            if len(sessions.all) < before:
                continue
            if sessions.all and not (self.is_stuck or self._moves.under_way):
                self.is_stuck = True
                logger.warning("No peer takes the %d streams that are left.", len(sessions.all))
                sessions.drain(max(0, deadline - loop.time()))
            await asyncio.sleep(_RETRY_SECONDS)

    async def even_out(self) -> None:
        """A rolling restart leaves its last replica empty, and its first with two shares.

        A replica with too many closes the sockets of some that had moved to it. Their clients
        resume through the load balancer, which spreads them.
        """
        for delay in _ROUND_DELAYS:
            await asyncio.sleep(delay)
            if not self._movable():
                return
            counts = [each.streams for each in (await self._statuses()).values()]
            own, movable = len(self._sessions.all), self._movable()
            mean = (own + sum(counts)) // (1 + len(counts))
            if own > mean * (1 + _SPARE_SHARE) + _SPARE_STREAMS:
                for session in random.sample(movable, min(own - mean, len(movable))):
                    session.disconnect()

    def _movable(self) -> list[Session]:
        return [each for each in self._moves.arrived if each.attachment and not each.is_frozen]

    async def _statuses(self) -> dict[Peer, Status]:
        """Of the peers that take streams, each under one of its addresses."""
        try:
            answers = (await self._peers.ask(AskStatus(), Status)).by_peer
        except RingserveError:
            return {}
        by_id = {status.server_id: (peer, status) for peer, status in answers.items()}
        return {peer: status for peer, status in by_id.values() if status.takes_streams}

    async def _offer_all(self) -> None:
        statuses = await self._statuses()
        waiting = iter(list(self._sessions.all))

        async def offer_each() -> None:
            for session in waiting:
                await self._offer(session, statuses)

        await asyncio.gather(*(offer_each() for _ in range(_DEPARTURES)))

    async def _offer(self, session: Session, statuses: dict[Peer, Status]) -> None:
        """To the peer with most room, and then to the next if that one refuses."""
        size, tried = session.shape()["kv_bytes"], set[Peer]()
        while not session.ended and session.id not in self._moves.under_way:
            rooms = {p: (s.room(size), -s.streams) for p, s in statuses.items() if p not in tried}
            if not rooms or not max(rooms.values())[0]:
                return
            tried.add(peer := max(rooms, key=rooms.__getitem__))
            _count(status := statuses[peer], size, 1)
            try:
                async with self._peers.call(peer) as link:
                    await self._moves.send(session, self._directory.describe(session), link)
            except RingserveError as error:
                _count(status, size, -1)
                status.takes_streams &= not isinstance(error, LinkError)
                if (code := error.code or "") not in self._refusals:
                    self._refusals.add(code)
                    logger.warning("The peer %s did not take a stream. %s", peer, error)


def _count(status: Status, kv_bytes: int, streams: int) -> None:
    status.streams += streams
    status.free_streams -= streams
    status.free_kv_bytes -= streams * kv_bytes
