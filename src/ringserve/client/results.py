"""What the client returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ringserve.tool_call import ToolCall as ToolCall


@dataclass(frozen=True, slots=True)
class StreamInfo:
    """The stream as the server opened it."""

    stream_id: str
    server_id: str
    format: Literal["chat", "raw"]
    window: int
    attention_sinks: int
    pin_budget: int
    archive: int
    max_rewind: int
    kv_bytes: int
    limits: Mapping[str, float]
    recall: int = 0
    recall_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Appended:
    id: int  # `unpin` takes it
    position: int
    evicted: int
    kv_bytes: int
    queued_tokens: int
    logprobs: Sequence[float | None] | None = None


@dataclass(frozen=True, slots=True)
class Token:
    text: str  # empty while a split character or a possible stop string is held back
    token_id: int
    reasoning: str = ""  # with the server's --reasoning-parser
    logprob: float | None = None
    top_logprobs: Sequence[Mapping[str, Any]] | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True, slots=True)
class Recalled:
    """A passage of earlier text that the model was given."""

    text: str
    time: float  # the Unix time at which its command reached the server
    id: int  # as in `Appended`


@dataclass(frozen=True, slots=True)
class Reply:
    """A finished generate or ask."""

    text: str
    tokens: Sequence[Token]
    tool_calls: Sequence[ToolCall]
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled"]
    position: int
    evicted: int
    kv_bytes: int
    usage: Usage
    recalled: Sequence[Recalled] = ()  # in the order given
    warnings: Sequence[str] = ()  # what a schema asks for that its grammar cannot enforce

    @property
    def token_ids(self) -> list[int]:
        return [token.token_id for token in self.tokens]

    @property
    def reasoning(self) -> str:
        return "".join(token.reasoning for token in self.tokens)


@dataclass(frozen=True, slots=True)
class Rebuilt:
    """The server restarted, and the client opened a new stream from the text that it held."""

    old_stream_id: str
    stream_id: str
    pins: int
    tokens: int  # sent again, roughly
