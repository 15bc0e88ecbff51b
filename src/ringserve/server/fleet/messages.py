"""What peers say to one another, as MessagePack. A link carries one request and its answers."""

from typing import Annotated

from msgspec import Meta, Struct

from ringserve.errors import OverloadedError, RequestError, RingserveError
from ringserve.saved import Count

Token = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]


class HandoverError(OverloadedError):
    """A peer could not be reached or could not take a stream. Another try may work."""

    def __init__(self, message: str, code: str = "handover_failed") -> None:
        super().__init__(message)
        self.code = code


class PeerMessage(Struct, tag=True):
    """Unknown fields are ignored, so that a later release may add some."""


class Hello(PeerMessage):
    server_id: Token
    nonce: Token


class Proof(PeerMessage):
    digests: list[bytes]  # one for each key that the sender knows


class Ok(PeerMessage):
    pass


class Refused(PeerMessage):
    message: str
    code: str
    param: str | None = None
    may_pass: bool = True  # a later try could succeed

    @classmethod
    def of(cls, error: RingserveError) -> "Refused":
        may_pass = isinstance(error, OverloadedError)
        return cls(str(error), error.code or "engine_error", error.param, may_pass)

    def error(self) -> RequestError:
        if self.may_pass:
            return HandoverError(self.message, self.code)
        return RequestError(self.message, param=self.param, code=self.code)


class Selector(Struct):
    """Some streams of one API key. With all its fields set, it describes one."""

    owner: str
    key_digests: list[bytes]  # so that one name cannot stand for two keys on two replicas
    user: str | None = None
    stream_id: str | None = None

    def covers(self, stream: "Selector") -> bool:
        return (
            self.owner == stream.owner
            and self.user in (None, stream.user)
            and self.stream_id in (None, stream.stream_id)
        )


class AskStatus(PeerMessage):
    has_just_started: bool = False


class Status(PeerMessage):
    server_id: Token
    takes_streams: bool
    streams: Count
    free_streams: Count
    free_kv_bytes: Count

    def room(self, kv_bytes: int) -> int:
        """How many more streams of this size fit."""
        return self.takes_streams * min(self.free_streams, self.free_kv_bytes // kv_bytes)


class Query(PeerMessage):
    """The peer answers, and lets no stream that matches arrive until it gets an Ok."""

    streams: Selector
    erase: bool


class Held(Struct):
    stream_id: str
    description: str  # JSON, as GET gives it
    is_moving: bool


class Found(PeerMessage):
    streams: list[Held]
    ending: str | None = None  # of the one stream that was asked for, if it ended here


class Pull(PeerMessage):
    """Asks for an Offer."""

    stream: Selector
    after: int  # of the resume, which must be possible before anything moves


class Offer(PeerMessage):
    """Each of this, the state, the blocks and then the Commit is answered with Ok or Refused."""

    move_id: Token
    format: int
    fingerprint: dict[str, str]
    stream: Selector
    description: str


class Commit(PeerMessage):
    """The sender will not serve the stream again, unless the receiver says that it gave it up."""


class Settle(PeerMessage):
    """From a sender whose Commit had no answer."""

    move_id: Token


class Settled(PeerMessage):
    server_id: Token
    was_abandoned: bool


Request = AskStatus | Query | Pull | Offer | Settle
