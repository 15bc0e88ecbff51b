"""Finds, fetches and erases a key's streams, on whichever replica they are."""

import asyncio
import hashlib
import json
import time
from typing import Any

from ringserve.errors import RequestError, RingserveError
from ringserve.frontend.sessions.registry import DrainingError, Sessions
from ringserve.frontend.sessions.session import ENDINGS, Session
from ringserve.protocol import frames, wire
from ringserve.server.fleet import limits
from ringserve.server.fleet.link import LinkError, PeerLink
from ringserve.server.fleet.messages import (
    Found,
    HandoverError,
    Held,
    Offer,
    Ok,
    Pull,
    Query,
    Refused,
    Selector,
)
from ringserve.server.fleet.moves import Moves
from ringserve.server.fleet.peers import Answers, Peer, Peers
from ringserve.server.http.access import Access
from ringserve.server.http.errors import HttpError
from ringserve.server.service import Service

_RETRY_SECONDS = 0.05


class Directory:
    def __init__(
        self, service: Service, sessions: Sessions, access: Access, peers: Peers, moves: Moves
    ) -> None:
        self._service = service
        self._sessions = sessions
        self._access = access
        self._peers = peers
        self._moves = moves

    def select(self, owner: str, user: str | None = None, stream_id: str | None = None) -> Selector:
        digests = [hashlib.sha256(each).digest() for each in self._access.key_named(owner).digests]
        return Selector(owner, digests, user, stream_id)

    def describe(self, session: Session) -> Selector:
        return self.select(session.owner, session.user, session.id)

    def check_key(self, streams: Selector, must_know: bool = True) -> None:
        """A key that is unknown here has no streams here, which is an answer to a query."""
        ours = self.select(streams.owner).key_digests
        is_keyless = self._access.owner(None) == streams.owner
        if not (is_keyless or set(ours) & set(streams.key_digests)) and (ours or must_know):
            raise HandoverError(
                "Two replicas do not have the same API key under this key's name. Give all the "
                "same keys.",
                "handover_refused",
            )

    # For this replica's clients.

    async def find(
        self, owner: str, user: str | None, stream_id: str | None
    ) -> list[dict[str, Any]]:
        """Describe the streams that match, on all replicas."""
        held = await self._query(Query(self.select(owner, user, stream_id), erase=False))
        return [json.loads(each.description) for each in held.values()]

    async def erase(self, owner: str, user: str | None, stream_id: str | None) -> list[str]:
        """Returns the streams' ids once every replica has zeroed what it had."""
        return list(await self._query(Query(self.select(owner, user, stream_id), erase=True)))

    async def _query(self, query: Query) -> dict[str, Held]:
        stream_id, erase = query.streams.stream_id, query.erase
        own, answers = await self._ask(query)
        found = [own, *answers.by_peer.values()]
        held = sorted((s for each in found for s in each.streams), key=lambda s: not s.is_moving)
        if answers.failures and (erase or not (stream_id and held)):
            done = "The others have erased what they held" if erase else "The list would be partial"
            message = f"{answers.failures[0]} {done}. Retry."
            raise HttpError(503, message, code="peer_unreachable")
        if stream_id is not None and not held:
            error = _missing(found)
            raise HttpError(404, str(error), code=error.code)
        return {each.stream_id: each for each in held}

    async def fetch(self, owner: str, frame: frames.ResumeFrame) -> None:
        """Return once the stream is here, and may be resumed."""
        stream = self.select(owner, stream_id=frame.stream_id)
        deadline = time.monotonic() + limits.RESUME_SECONDS
        while True:
            own = self._held(stream)
            if own and not own[0].is_moving:
                return
            if not own and await self._try_pull(stream, frame.after):
                continue
            if time.monotonic() > deadline:
                raise HandoverError("The stream is on its way between two replicas. Retry.")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _try_pull(self, stream: Selector, after: int) -> bool:
        """False if the stream is on the move."""
        if self._service.draining:
            raise DrainingError
        own, answers = await self._ask(Query(stream, erase=False))
        found = [own, *answers.by_peer.values()]
        for peer, answer in answers.by_peer.items():
            if _is_at_rest(answer):
                return await self._pull(peer, Pull(stream, after))
        if any(each.streams for each in found):
            return False
        if answers.doubt is not None and not any(each.ending for each in found):
            raise LinkError(answers.doubt.cause)
        raise _missing(found)

    async def _pull(self, peer: Peer, pull: Pull) -> bool:
        async with self._peers.call(peer) as link:
            await link.send(pull)
            offer: Offer | Ok = await link.receive(Offer | Ok)
            if isinstance(offer, Ok):
                return False
            try:
                if not pull.stream.covers(offer.stream):
                    raise LinkError("it offered another stream")
                await self._moves.receive(offer, link)
            except RingserveError as error:
                await link.send(Refused.of(error))
                raise
        return True

    async def _ask(self, query: Query) -> tuple[Found, Answers[Found]]:
        def is_enough(answer: Found) -> bool:
            return query.streams.stream_id is not None and not query.erase and _is_at_rest(answer)

        with self._moves.holding_back(query.streams):
            return await asyncio.gather(
                self._answer(query), self._peers.ask(query, Found, is_enough)
            )

    # For peers.

    async def serve_query(self, query: Query, link: PeerLink) -> None:
        self.check_key(query.streams, must_know=False)
        with self._moves.holding_back(query.streams):
            await link.send(await self._answer(query))
            await link.receive(Ok, seconds=limits.HOLD_SECONDS)
        await link.send(Ok())

    async def serve_pull(self, pull: Pull, link: PeerLink) -> None:
        """An Ok in place of the Offer says that the stream has moved on since the query."""
        self.check_key(pull.stream)
        held = self._held(pull.stream)
        if not held or held[0].is_moving:
            await link.send(Ok())
            return
        session = self._sessions.find(pull.stream.owner, held[0].stream_id)
        session.check_resume(pull.after)
        await self._moves.send(session, self.describe(session), link, displace=True)

    async def _answer(self, query: Query) -> Found:
        streams, sessions = query.streams, self._sessions
        found = Found(
            self._held(streams), sessions.ending_of(streams.owner, streams.stream_id or "")
        )
        if query.erase:
            # All at once, so that no move ends between the two.
            zeroed = [session.erase("erased") for session in self._matching(streams)]
            moves = [m for m in self._moves.under_way.values() if streams.covers(m.offer.stream)]
            await self._moves.cancel(moves)
            await sessions.erase(self._matching(streams))
            await asyncio.shield(asyncio.gather(*zeroed))
            if streams.stream_id is None:
                await sessions.erase_all(streams.owner, streams.user)
            await self._service.wiper.wipe()
        return found

    def _matching(self, streams: Selector) -> list[Session]:
        owned = self._sessions.owned_by(streams.owner, streams.user)
        return [session for session in owned if streams.stream_id in (None, session.id)]

    def _held(self, streams: Selector) -> list[Held]:
        here = {"server_id": self._sessions.server_id}
        held = {
            session.id: Held(session.id, wire.encode(session.describe() | here), False)
            for session in self._matching(streams)
        }
        for stream_id, move in self._moves.under_way.items():
            if streams.covers(move.offer.stream):
                description = wire.encode(json.loads(move.offer.description) | here)
                held[stream_id] = Held(stream_id, description, True)
        return list(held.values())


def _is_at_rest(found: Found) -> bool:
    return any(not each.is_moving for each in found.streams)


def _missing(found: list[Found]) -> RequestError:
    for each in found:
        if each.ending in ENDINGS:
            return RequestError(ENDINGS[each.ending], code=each.ending)
    message = "This key has no such stream on any replica; open another."
    return RequestError(message, code="unknown_stream")
