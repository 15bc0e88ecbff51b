"""All open streams, and how the latest ones ended."""

import asyncio
import secrets
import time
from collections import Counter, OrderedDict

from ringserve.errors import OverloadedError, RequestError
from ringserve.frontend.engine import Engine
from ringserve.frontend.sessions.attachment import Attachment
from ringserve.frontend.sessions.session import ENDINGS, Session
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
        self._engine = engine
        self._hooks = hooks or StreamHooks()
        self._counts: Counter[str] = Counter()  # by owner, with those that are still opening
        self._farewells: set[asyncio.Task[None]] = set()
        self._open: dict[str, Session] = {}
        self._endings: OrderedDict[str, tuple[str, str]] = OrderedDict()  # id: owner, ending
        self._draining = False
        self._closed = False

    @property
    def attached(self) -> int:
        """How many streams have a socket."""
        return sum(session.attachment is not None for session in self._open.values())

    @property
    def queued_tokens(self) -> int:
        return sum(session.queued_tokens for session in self._open.values())

    async def open(self, owner: str, frame: frames.OpenFrame) -> tuple[Session, Attachment]:
        try:
            return await self._admit(owner, frame)
        except OverloadedError as error:
            self._hooks.refused(error.reason)
            raise

    async def _admit(self, owner: str, frame: frames.OpenFrame) -> tuple[Session, Attachment]:
        if self._draining:
            raise DrainingError
        self._hooks.admit(owner, self._counts[owner])
        session = Session(self._engine, owner, frame, self._ended)
        self._counts[owner] += 1
        opening = asyncio.create_task(asyncio.to_thread(session.open_stream, frame))
        try:
            await asyncio.shield(opening)
            if self._draining:
                raise DrainingError
            self._hooks.admit(owner, 0)  # its key may have been removed meanwhile
        except BaseException:  # the thread cannot be stopped, and its blocks must not leak
            self._counts[owner] -= 1
            opening.add_done_callback(lambda _: _abandon(opening, session))
            raise
        self._open[session.id] = session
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

    def resume(self, owner: str, frame: frames.ResumeFrame) -> tuple[Session, Attachment]:
        session = self.find(owner, frame.stream_id)
        attachment = session.resume(frame)
        self._hooks.attached(session, resumed=True)
        return session, attachment

    def find(self, owner: str, stream_id: str) -> Session:
        """Another owner's stream is as unknown as one that never was."""
        session = self._open.get(stream_id)
        if session is not None and session.owner == owner:
            return session
        past_owner, ending = self._endings.get(stream_id, (None, ""))
        if past_owner == owner:
            raise RequestError(ENDINGS[ending], code=ending)
        if self._closed:
            raise DrainingError
        raise RequestError(
            "This key has no such stream on this server; open another.", code="unknown_stream"
        )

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

    def drain(self, seconds: float) -> None:
        """Refuse new streams, and tell the open ones that they have `seconds` left."""
        self._draining = True
        self.tell_all({"type": "draining", "deadline": time.time() + seconds})

    def tell_all(self, reply: wire.Frame) -> None:
        for session in self._open.values():
            session.send(reply)

    async def close(self) -> None:
        """Erase every stream. Clients see a restart, not an erasure, so they may rebuild."""
        self._draining = self._closed = True
        await self.erase(list(self._open.values()), None)
        await asyncio.gather(*self._farewells)

    def _ended(self, session: Session, ending: str | None) -> None:
        if self._open.pop(session.id, None) is not None:
            self._counts[session.owner] -= 1
            farewell = asyncio.create_task(self._report_end(session, ending))
            self._farewells.add(farewell)
            farewell.add_done_callback(self._farewells.discard)
        if ending is not None:
            self._endings[session.id] = (session.owner, ending)
            if len(self._endings) > limits.MAX_REMEMBERED_ENDINGS:
                self._endings.popitem(last=False)

    async def _report_end(self, session: Session, ending: str | None) -> None:
        await session.zeroed()
        self._hooks.ended(session, ending)


def _abandon(opening: asyncio.Task[None], session: Session) -> None:
    if not opening.cancelled() and opening.exception() is None:
        session.erase(None)
