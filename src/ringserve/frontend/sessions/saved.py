"""A session as one value. With its blocks' bytes, this is all that a stream is."""

from typing import Annotated

from msgspec import Meta

from ringserve.frontend.streams.saved import SavedStream
from ringserve.saved import Count, Saved


class SavedReplyLog(Saved):
    next_seq: Count
    replies: list[str]  # the latest, of which a resume says where to go on
    num_unsent: Count


class SavedSession(Saved):
    id: Annotated[str, Meta(pattern=r"^stream-[0-9a-f]{32}\Z")]
    created: Count
    tokens_generated: Count
    commands_accepted: Count
    log: SavedReplyLog
    expires_in: Annotated[float, Meta(ge=0)] | None  # None if it had a socket
    stream: SavedStream
