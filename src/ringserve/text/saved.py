"""The state of a reply's text and of a chat's turns, as plain values."""

from typing import Literal

from ringserve.saved import Count, Saved
from ringserve.text.events import ToolCall


class SavedDetokenizer(Saved):
    unfinished: bytes
    strip_space: bool


class SavedStopScanner(Saved):
    held: str


class SavedReplyText(Saved):
    num_chars: Count
    tokens_before_stops: int
    detokenizer: SavedDetokenizer
    scanner: SavedStopScanner


class SavedParser(Saved):
    """A parser is a generator, so this is where it last held no text, and what it read since."""

    block: str | None  # the opening tag of the reasoning that was open
    may_open: bool
    calls: Count
    is_between_steps: bool
    since: list[str]


class SavedTranscript(Saved):
    role: str
    tool_call_id: str | None
    empty: bool
    finished: bool
    calls: tuple[tuple[str, str], ...]
    owed: str


class SavedLatestReply(Saved):
    num_tokens: Count
    calls: list[tuple[Count, ToolCall]]
    parser: SavedParser | None
    detokenizer: SavedDetokenizer
    closing: str
    reasoning: tuple[Count, Count]


class SavedTurns(Saved):
    transcript: SavedTranscript
    reply: SavedLatestReply | None
    start: SavedTranscript | None
    tokens: bytes
    messages: str  # JSON
    events: list[tuple[Count, Literal["Content", "Reasoning", "ToolCall"], list[str]]]
