"""One stream's way from one replica to another, on which it never has two owners.

The receiver builds a frozen copy, and serves it only once it has the sender's Commit. If the link
fails before that, the receiver drops its copy and the sender goes on. If the Commit has no answer,
the sender stays frozen until the receiver says that it dropped its copy; else it drops its own.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import msgspec

from ringserve.core.messages import PART_BYTES
from ringserve.errors import OverloadedError, RequestError, safe_error
from ringserve.frontend.sessions.registry import Sessions
from ringserve.frontend.sessions.saved import SavedSession
from ringserve.frontend.sessions.session import MOVED, Session
from ringserve.protocol import wire
from ringserve.protocol.limits import MAX_REMEMBERED_ENDINGS
from ringserve.saved import FORMAT, require
from ringserve.server.fleet import limits
from ringserve.server.fleet.fingerprint import check_match, fingerprint
from ringserve.server.fleet.link import LinkError, PeerLink
from ringserve.server.fleet.messages import (
    Commit,
    HandoverError,
    Offer,
    Ok,
    Selector,
    Settle,
    Settled,
)
from ringserve.server.fleet.peers import Peers
from ringserve.server.service import Service

_SETTLE_SECONDS = 0.5  # between two tries


@dataclass(eq=False)
class Move:
    offer: Offer
    peer_id: str
    task: "asyncio.Task[None]" = field(init=False)


class Moves:
    def __init__(self, service: Service, sessions: Sessions, peers: Peers) -> None:
        self.under_way: dict[str, Move] = {}  # by stream, in or out
        self.arrived: WeakSet[Session] = WeakSet()
        self._stranded: WeakSet[Session] = WeakSet()
        self._service = service
        self._sessions = sessions
        self._peers = peers
        self._fingerprint = fingerprint(service.engine)
        self._arrivals = asyncio.Semaphore(limits.MAX_ARRIVALS)
        self._holds: dict[asyncio.Event, Selector] = {}
        # A move that is forgotten, as all are by a restart, counts as made. That errs safely.
        self._abandoned: deque[str] = deque(maxlen=MAX_REMEMBERED_ENDINGS)

    @property
    def has_stranded(self) -> bool:
        """Whether a stream is here whose socket was closed for a move that then failed.

        Its client is trying to resume, so a drain must not take the stream for unwanted.
        """
        for session in [each for each in self._stranded if each.ended or each.attachment]:
            self._stranded.discard(session)
        return bool(self._stranded)

    async def send(
        self, session: Session, stream: Selector, link: PeerLink, displace: bool = False
    ) -> None:
        """Returns once the stream is the peer's, and zeroed here. It raises if it is not."""
        description = wire.encode(session.describe())
        offer = Offer(secrets.token_hex(16), FORMAT, self._fingerprint, stream, description)
        await self._run(offer, link, lambda move: self._send(move, session, link, displace))

    async def receive(self, offer: Offer, link: PeerLink) -> None:
        if offer.format != FORMAT:
            raise HandoverError(
                f"The stream is in format {offer.format}, and this replica reads {FORMAT}. "
                "Run a release that is at least as new.",
                "handover_refused",
            )
        check_match(self._fingerprint, offer.fingerprint)
        if any(session.id == offer.stream.stream_id for session in self._sessions.all):
            raise HandoverError("This replica has the stream already.")
        holds = [event for event, streams in self._holds.items() if streams.covers(offer.stream)]
        await self._run(offer, link, lambda move: self._receive(move, link, holds))
        with contextlib.suppress(LinkError):  # the sender will ask
            await link.send(Ok())

    async def settle(self, move_id: str) -> bool:
        """Whether this replica has given up the move, and will never serve its stream."""
        await self.cancel([m for m in self.under_way.values() if m.offer.move_id == move_id])
        return move_id in self._abandoned

    async def cancel(self, moves: list[Move]) -> None:
        if tasks := [move.task for move in moves]:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)

    @contextlib.contextmanager
    def holding_back(self, streams: Selector) -> Iterator[None]:
        """No such stream arrives meanwhile, unless it is `under_way` already.

        A query does this on each replica until all have answered. So a stream cannot slip from one
        that has yet to be asked to one that has been.
        """
        self._holds[released := asyncio.Event()] = streams
        try:
            yield
        finally:
            del self._holds[released]
            released.set()

    async def _run(
        self, offer: Offer, link: PeerLink, steps: Callable[[Move], Coroutine[Any, Any, None]]
    ) -> None:
        """In a task of its own, which only an erasure, a Settle or the shutdown cancels."""
        stream_id, move = str(offer.stream.stream_id), Move(offer, link.peer_id)
        if stream_id in self.under_way:
            raise HandoverError("The stream is on its way between two replicas. Retry.")

        def finish(task: asyncio.Task[None]) -> None:
            del self.under_way[stream_id]
            if not task.cancelled():
                task.exception()  # asyncio would log one that nobody waits for

        self.under_way[stream_id] = move
        move.task = asyncio.create_task(steps(move))
        move.task.add_done_callback(finish)
        await asyncio.wait([move.task])
        if move.task.cancelled():
            raise HandoverError("The stream's move was called off. Retry.")
        if isinstance(error := move.task.exception(), OverloadedError):
            raise error
        if isinstance(error, Exception):  # the stream may still be resumed where it is
            raise HandoverError(str(safe_error(error)))

    async def _send(self, move: Move, session: Session, link: PeerLink, displace: bool) -> None:
        try:
            await link.send(move.offer)
            await link.receive(Ok)
            await _send_stream(session, link)
            if session.ended:
                raise HandoverError("The stream ended on its way.")
        except BaseException:
            session.thaw()
            raise
        if session.attachment:
            self._stranded.add(session)
        session.disconnect(displaced=displace)
        outcome: str | None = "unconfirmed"
        try:
            try:
                await link.send(Commit())
                await link.receive(Ok)
                outcome = "finished"
            except RequestError as error:
                if not isinstance(error, LinkError) or await self._was_abandoned(move, session):
                    outcome = None
                    session.thaw()
                    raise
        finally:
            if outcome is not None:
                self._record(move, session, "out", outcome)
                await asyncio.shield(session.erase(MOVED))

    async def _was_abandoned(self, move: Move, session: Session) -> bool:
        """Ask until the receiver answers or is gone, or until the stream expires here."""
        while not session.ended:
            with contextlib.suppress(HandoverError):
                answers = await self._peers.ask(Settle(move.offer.move_id), Settled)
                for answer in answers.by_peer.values():
                    if answer.server_id == move.peer_id:
                        return answer.was_abandoned
                if answers.doubt is None:
                    return False
            await asyncio.sleep(_SETTLE_SECONDS)
        return False

    async def _receive(self, move: Move, link: PeerLink, holds: list[asyncio.Event]) -> None:
        session = None
        try:
            for released in holds:
                await released.wait()
            async with self._arrivals:
                await link.send(Ok())
                saved = await self._receive_state(link)
                session = await self._restore(move.offer.stream, saved)
                seen = Selector(session.owner, [], session.user, session.id)
                require(seen.covers(move.offer.stream) and move.offer.stream.covers(seen), "names")
                await link.send(Ok())
                await self._receive_blocks(session, saved.stream.core.num_parts, link)
                await link.send(Ok())
                await link.receive(Commit)
                self._sessions.adopt(session, saved.expires_in)
        except BaseException:
            self._abandoned.append(move.offer.move_id)
            if session is not None:
                await asyncio.shield(session.erase(None))
            raise
        self.arrived.add(session)
        self._record(move, session, "in", "finished")

    async def _receive_state(self, link: PeerLink) -> SavedSession:
        limit = limits.MAX_MESSAGE_BYTES + self._service.engine.recall.free_bytes
        await link.receive(Ok)  # or why the stream could not be saved
        data = await link.receive_bytes(limit)
        try:
            return await asyncio.to_thread(msgspec.msgpack.decode, data, type=SavedSession)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise HandoverError(
                f"The stream's state is not valid in format {FORMAT}. Run one release on every "
                "replica.",
                "handover_refused",
            ) from None

    async def _restore(self, stream: Selector, saved: SavedSession) -> Session:
        """An erasure that cancels this waits until the thread has let go of the stream."""
        restoring = asyncio.create_task(self._sessions.restore(stream.owner, saved))
        try:
            return await asyncio.shield(restoring)
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):
                await (await restoring).erase(None)
            raise

    async def _receive_blocks(self, session: Session, num_parts: int, link: PeerLink) -> None:
        config, layout = self._service.engine.config, self._service.engine.layout
        ranks = config.tensor_parallel_size * config.pipeline_parallel_size
        writing: deque[Future[bytes]] = deque()
        for index in range(num_parts):
            data = await link.receive_bytes(max(PART_BYTES, ranks * layout.block_bytes))
            writing.append(session.stream.write_part(index, index == num_parts - 1, data))
            while len(writing) > (limits.PARTS_AHEAD if index < num_parts - 1 else 0):
                await asyncio.wrap_future(writing.popleft())

    def _record(self, move: Move, session: Session, direction: str, outcome: str) -> None:
        self._service.metrics.streams_moved[direction].inc()
        if log := self._service.audit_log:
            log.record(
                "stream_move",
                stream_id=session.id,
                key=session.owner or None,
                move_id=move.offer.move_id,
                direction=direction,
                server_id=self._sessions.server_id,
                peer_id=move.peer_id,
                outcome=outcome,
                position=session.stream.position,
            )


async def _send_stream(session: Session, link: PeerLink) -> None:
    """Freeze the stream, and return once the peer has all of it."""
    saved = await session.freeze()
    num_parts = saved.stream.core.num_parts
    reading = deque(map(session.stream.read_part, range(min(limits.PARTS_AHEAD, num_parts))))
    await link.send(Ok())
    await link.send_bytes(msgspec.msgpack.encode(saved))
    await link.receive(Ok)
    for index in range(limits.PARTS_AHEAD, limits.PARTS_AHEAD + num_parts):
        if index < num_parts:
            reading.append(session.stream.read_part(index))
        await link.send_bytes(await asyncio.wrap_future(reading.popleft()))
    await link.receive(Ok)
