"""One socket, from its first frame to its last."""

import asyncio
from collections.abc import Callable

from ringserve.errors import RequestError
from ringserve.frontend.sessions.attachment import Attachment
from ringserve.frontend.sessions.registry import Sessions
from ringserve.frontend.sessions.session import Session
from ringserve.protocol import frames, limits, wire
from ringserve.protocol.frames import ClientFrame
from ringserve.protocol.parsing import detached, error_reply, read_frame
from ringserve.protocol.wire import CommandId, Disconnected, Link

Authorize = Callable[[str | None], str | None]  # a first frame's api_key to an owner, or to None

_UNAUTHORIZED = (
    "Send a valid API key, as 'Authorization: Bearer KEY' or as api_key in the first frame."
)


async def converse(sessions: Sessions, link: Link, authorize: Authorize) -> None:
    """Serve a link until it closes or its stream ends."""
    try:
        greeted = await _greet(sessions, link, authorize)
    except Disconnected:
        return
    if greeted is None:
        await link.close(wire.POLICY_VIOLATION)
        return
    session, attachment = greeted
    reader = asyncio.create_task(_read(session, attachment, link))
    writer = asyncio.create_task(_write(session, attachment, link))
    try:
        await attachment.released.wait()
        if not attachment.broken:
            await asyncio.wait([writer], timeout=limits.FAREWELL_SECONDS)
    finally:
        session.detach(attachment)
        for task in (reader, writer):
            if not task.cancel():
                task.result()  # a fault of ours must reach the log


async def _greet(
    sessions: Sessions, link: Link, authorize: Authorize
) -> tuple[Session, Attachment] | None:
    """Read frames until one opens or resumes a stream. None if the socket must close."""

    async def refuse(error: RequestError, command_id: CommandId = None, **more: str) -> None:
        await link.send(wire.encode(error_reply(error, command_id) | more))

    owner = None
    while True:
        try:
            async with asyncio.timeout(limits.FIRST_FRAME_SECONDS):
                frame, _ = await read_frame(link)
        except TimeoutError:
            message = f"Send open or resume within {limits.FIRST_FRAME_SECONDS:g} seconds."
            await refuse(RequestError(message, code="open_timeout"))
            return None
        if owner is None and (owner := authorize(getattr(frame, "api_key", None))) is None:
            await refuse(RequestError(_UNAUTHORIZED, code="unauthorized"), frame.id)
            return None
        try:
            return await _attach(sessions, owner, frame)
        except RequestError as error:
            await refuse(detached(error), frame.id, server_id=sessions.server_id)
        await asyncio.sleep(0)


async def _attach(sessions: Sessions, owner: str, frame: ClientFrame) -> tuple[Session, Attachment]:
    match frame:
        case frames.OpenFrame():
            return await sessions.open(owner, frame)
        case frames.ResumeFrame():
            return await sessions.resume(owner, frame)
        case frames.BadFrame(error=RequestError() as error):
            # A copy, since raising the original would tie it into a cycle.
            raise RequestError(str(error), param=error.param, code=error.code)
    raise RequestError("This socket has no stream yet; send open or resume.", code="not_open")


async def _read(session: Session, attachment: Attachment, link: Link) -> None:
    try:
        while attachment is session.attachment:
            await session.handle(attachment, *await read_frame(link))
            await asyncio.sleep(0)  # buffered frames arrive without a pause for other sockets
    except Disconnected as disconnected:
        attachment.mark_broken()
        if disconnected.code == wire.ABORT_CLOSURE and attachment is session.attachment:
            session.erase("closed")
    finally:
        session.detach(attachment)


async def _write(session: Session, attachment: Attachment, link: Link) -> None:
    try:
        while True:
            while (text := session.next_reply(attachment)) is not None:
                await link.send(text)
            if attachment.released.is_set():
                break
            attachment.sendable.clear()
            await attachment.sendable.wait()
        await link.close(attachment.close_code)
    except Disconnected:
        attachment.mark_broken()  # the reader goes on: a close may be among the frames left
