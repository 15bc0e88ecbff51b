"""A WebSocket between two replicas, each of which has proved that it has the shared key."""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from ringserve.server.fleet import limits
from ringserve.server.fleet.credentials import Credentials
from ringserve.server.fleet.messages import HandoverError, Hello, PeerMessage, Proof, Refused

_CHUNK_BYTES = 2 << 20  # within a socket's largest message; a chunk of this size is not the last

_Message = TypeVar("_Message", bound=PeerMessage)


class LinkError(HandoverError):
    """The peer did not answer. One that `is_gone` has no process there, and so no stream."""

    def __init__(self, cause: str, is_gone: bool = False) -> None:
        super().__init__(f"Another replica could not be reached: {cause}.", "peer_unreachable")
        self.cause = cause
        self.is_gone = is_gone


class PeerLink:
    """`send` and `receive` are the socket's, and raise LinkError once it has closed."""

    def __init__(
        self, send: Callable[[bytes], Awaitable[None]], receive: Callable[[], Awaitable[bytes]]
    ) -> None:
        self.peer_id = ""
        self._send = send
        self._receive = receive

    async def greet(self, credentials: Credentials, server_id: str, is_caller: bool) -> None:
        """The key never travels. The caller proves itself first, so a stranger learns nothing."""
        ours = Hello(server_id, secrets.token_hex(16))
        await self.send(ours)
        theirs: Hello = await self.receive(Hello, limits.MAX_GREETING_BYTES)
        caller, called = (ours, theirs) if is_caller else (theirs, ours)

        def sign(as_caller: bool) -> list[bytes]:
            sides = f"{caller.server_id} {caller.nonce} {called.server_id} {called.nonce}"
            return credentials.sign(f"{'caller' if as_caller else 'called'} {sides}")

        if is_caller:
            await self.send(Proof(sign(as_caller=True)))
        proof: Proof = await self.receive(Proof, limits.MAX_GREETING_BYTES)
        given = proof.digests
        is_proved = any(hmac.compare_digest(a, b) for a in sign(not is_caller) for b in given)
        if not is_caller:
            await self.send(Proof(sign(as_caller=False) if is_proved else []))
        if not is_proved:
            raise LinkError("it has another --peer-key-file")
        self.peer_id = theirs.server_id

    async def send(self, message: PeerMessage) -> None:
        await self.send_bytes(msgspec.msgpack.encode(message))

    async def receive(
        self,
        kind: type[_Message] | Any,
        limit: int = limits.MAX_MESSAGE_BYTES,
        seconds: float | None = None,
    ) -> _Message:
        """The peer's refusal is raised as its error."""
        data = await self.receive_bytes(limit, seconds)
        try:
            message: _Message | Refused = msgspec.msgpack.decode(data, type=kind | Refused)
        except (msgspec.DecodeError, UnicodeError):
            raise LinkError("its message is not one that this release knows") from None
        if isinstance(message, Refused):
            raise message.error()
        return message

    async def send_bytes(self, data: bytes) -> None:
        for start in range(0, len(data) + 1, _CHUNK_BYTES):
            await _within(None, self._send(data[start : start + _CHUNK_BYTES]))

    async def receive_bytes(self, limit: int, seconds: float | None = None) -> bytes:
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == _CHUNK_BYTES:
            chunks.append(await _within(seconds, self._receive()))
            if sum(map(len, chunks)) > limit:
                raise LinkError(f"its message has more than {limit} bytes")
        return b"".join(chunks)


async def _within(seconds: float | None, action: Awaitable[Any]) -> Any:
    seconds = seconds or limits.SILENCE_SECONDS
    try:
        async with asyncio.timeout(seconds):
            return await action
    except TimeoutError:
        raise LinkError(f"it was silent for {seconds:g} s") from None
