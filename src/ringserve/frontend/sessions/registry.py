"""All open streams, and how the latest ones ended."""

import asyncio
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection

from ringserve.errors import OverloadedError, RequestError
from ringserve.frontend.engine import Engine
from ringserve.frontend.sessions.attachment import Attachment
from ringserve.frontend.sessions.saved import SavedSession
from ringserve.frontend.sessions.session import ENDINGS, Session
from ringserve.frontend.streams.saved import read_frame
from ringserve.protocol import frames, limits, wire


class DrainingError(OverloadedError):
    def __init__(self) -> None:
        super().__init__("The server is shutting down; try another, or wait for its restart.")
        self.code = self.reason = "draining"


class StreamHooks:
    """Hears of each stream's life. The server's hooks apply limits, audit and wipe."""

    def admit(self, owner: str, streams: int) -> None:
        """Raise to refuse another stream to an owner who has this many."""

    def refused(self, reason: str) -> None: ...

    def attached(self, session: Session, resumed: bool) -> None: ...

    def ended(self, session: Session, ending: str | None) -> None:
        """Called once the stream's cache is zeroed."""


class Sessions:
    """Finds streams by id, for their owners alone. All methods run on one event loop."""

    def __init__(self, engine: Engine, hooks: StreamHooks | None = None) -> None:
        self.server_id = secrets.token_hex(16)
        # In a fleet, this brings a stream here before it is resumed.
        self.fetch: Callable[[str, frames.ResumeFrame], Awaitable[None]] | None = None
        self._engine = engine
        self._hooks = hooks or StreamHooks()
        self._counts: Counter[str] = Counter()  # by owner, with those that are still opening
        self._farewells: set[asyncio.Task[None]] = set()
        self._open: dict[str, Session] = {}
        self._endings: OrderedDict[str, tuple[str, str]] = OrderedDict()  # id: owner, ending
        self._draining = False
        self._closed = False

    @property
    def all(self) -> Collection[Session]:
        return self._open.values()

    @property
    def attached(self) -> int:
        """How many streams have a socket."""
        return sum(session.attachment is not None for session in self._open.values())

    @property
    def queued_tokens(self) -> int:
        return sum(session.stream.queued_tokens for session in self._open.values())

    async def open(self, owner: str, frame: frames.OpenFrame) -> tuple[Session, Attachment]:
        try:
            self._add(session := await self._create(owner, frame))
        except OverloadedError as error:
            self._hooks.refused(error.reason)
            raise
        self._hooks.attached(session, resumed=False)
        attachment = session.attach()
        opened: wire.Frame = {
            "type": "opened",
            **session.shape(),
            "protocol": wire.PROTOCOL,
            "server_id": self.server_id,
            "limits": limits.published(self._engine.config.stream_idle_timeout),
        }
        session.send(opened if frame.id is None else opened | {"id": frame.id})
        return session, attachment

    async def _create(
        self, owner: str, frame: frames.OpenFrame, saved: SavedSession | None = None
    ) -> Session:
        self._check_admission(owner, self._counts[owner])
        session = Session(self._engine, owner, frame, self._ended)
        self._counts[owner] += 1
        opening = asyncio.create_task(asyncio.to_thread(session.open_stream, frame, saved))
        try:
            await asyncio.shield(opening)
            self._check_admission(owner, 0)  # its key may have been removed meanwhile
        except BaseException:  # the thread cannot be stopped, and its blocks must not leak
            opening.add_done_callback(lambda _: _abandon(opening, session))
            raise
        finally:
            self._counts[owner] -= 1
        return session

    def _check_admission(self, owner: str, streams: int) -> None:
        if self._draining:
            raise DrainingError
        self._hooks.admit(owner, streams)

    def _add(self, session: Session) -> None:
        self._open[session.id] = session
        self._counts[session.owner] += 1

    async def restore(self, owner: str, saved: SavedSession) -> Session:
        """A frozen stream that lacks its blocks, and that nobody finds until `adopt`."""
        return await self._create(owner, read_frame(saved.stream.opening, frames.OpenFrame), saved)

    def adopt(self, session: Session, expires_in: float | None) -> None:
        self._check_admission(session.owner, self._counts[session.owner])
        self._add(session)
        self._endings.pop(session.id, None)
        session.expire_in(expires_in)
        session.thaw()

    async def resume(self, owner: str, frame: frames.ResumeFrame) -> tuple[Session, Attachment]:
        if self.fetch is not None:
            await self.fetch(owner, frame)
        session = self.find(owner, frame.stream_id)
        attachment = session.resume(frame, self.server_id)
        self._hooks.attached(session, resumed=True)
        return session, attachment

    def find(self, owner: str, stream_id: str) -> Session:
        """Another owner's stream is as unknown as one that never was."""
        session = self._open.get(stream_id)
        if session is not None and session.owner == owner:
            return session
        if ending := self.ending_of(owner, stream_id):
            raise RequestError(ENDINGS[ending], code=ending)
        if self._closed:
            raise DrainingError
        raise RequestError(
            "This key has no such stream on this server; open another.", code="unknown_stream"
        )

    def ending_of(self, owner: str, stream_id: str) -> str | None:
        past_owner, ending = self._endings.get(stream_id, (None, None))
        return ending if past_owner == owner else None

    def owned_by(self, owner: str, user: str | None = None) -> list[Session]:
        return [
            session
            for session in self._open.values()
            if session.owner == owner and user in (None, session.user)
        ]

    async def erase(self, sessions: list[Session], ending: str | None = "erased") -> None:
        """Returns once their memory is zeroed."""
        await asyncio.shield(asyncio.gather(*(session.erase(ending) for session in sessions)))

    async def erase_all(self, owner: str, user: str | None = None) -> list[str]:
        """Erase an owner's streams and cached prefixes. Returns the streams' ids."""
        sessions = self.owned_by(owner, user)
        await self.erase(sessions)
        await asyncio.wrap_future(self._engine.erase_prefixes(owner, user))
        return [session.id for session in sessions]

    def refuse_new(self) -> None:
        self._draining = True

    def drain(self, seconds: float) -> None:
        """Refuse new streams, and tell the open ones that they have `seconds` left."""
        self.refuse_new()
        self.tell_all({"type": "draining", "deadline": time.time() + seconds})

    def tell_all(self, reply: wire.Frame) -> None:
        for session in self._open.values():
            if not session.is_frozen:  # its saved replies would lack this one
                session.send(reply)

    async def close(self) -> None:
        """Erase every stream. Clients see a restart, not an erasure, so they may rebuild."""
        self._draining = self._closed = True
        await self.erase(list(self._open.values()), None)
        await asyncio.gather(*self._farewells)

    def _ended(self, session: Session, ending: str | None) -> None:
        if self._open.get(session.id) is session:
            del self._open[session.id]
            self._counts[session.owner] -= 1
            farewell = asyncio.create_task(self._report_end(session, ending))
            self._farewells.add(farewell)
            farewell.add_done_callback(self._farewells.discard)
        if ending in ENDINGS:
            self._endings[session.id] = (session.owner, ending)
            if len(self._endings) > limits.MAX_REMEMBERED_ENDINGS:
                self._endings.popitem(last=False)

    async def _report_end(self, session: Session, ending: str | None) -> None:
        await session.zeroed()
        self._hooks.ended(session, ending)


def _abandon(opening: asyncio.Task[None], session: Session) -> None:
    if not opening.cancelled() and opening.exception() is None:
        session.erase(None)
