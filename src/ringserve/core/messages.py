"""All that passes between the front end and the core.

Each command with an `id` gets exactly one final output with that id: `Done`, `Failed`, or a
`Sampled` with a finish reason. Token ids travel as the bytes of an int32 array. No message may hold
a dictionary with users' keys, because msgspec keeps decoded keys in a cache.
"""

from typing import Any

from msgspec import Struct

from ringserve.core.capacity import Capacity
from ringserve.errors import EngineError, OverloadedError, RequestError, RingserveError
from ringserve.request import FinishReason, SamplingParams
from ringserve.scheduling.prefixes import Scope
from ringserve.scheduling.ring import RingShape
from ringserve.step import ScoredToken

PART_BYTES = 1 << 20  # of a stream's blocks that move at a time, unless one block is larger


class CoreMessage(Struct, tag=True, array_like=True, omit_defaults=True, gc=False):
    pass


class CompileGrammar(CoreMessage):
    """The grammar is kept for the AddRequest or Generate with the same id, or until an Abort."""

    id: int
    source: str
    accepted: bytes = b""  # the tokens so far, of a reply that has moved here


class AddRequest(CoreMessage):
    """The request's choices have the ids from `id` to `id + params.n - 1`."""

    id: int
    prompt: bytes
    params: SamplingParams  # with its seed and max_tokens set, and no structured_outputs
    ring: RingShape | None
    scope: Scope
    caches: bool  # whether it may reuse what its scope has kept, and is kept in turn
    priority: int


class Abort(CoreMessage):
    ids: list[int]  # of choices, or of a stream's generates
    stream: int | None = None


class Pause(CoreMessage):
    ids: list[int]  # of choices or streams
    paused: bool


class OpenStream(CoreMessage):
    """The id `stream` gets a `Failed` when the stream ends, whatever ended it."""

    id: int
    stream: int
    token_ids: bytes
    ring: RingShape
    owner: str


class StreamCommand(CoreMessage):
    """A stream runs these in order. This one does nothing, and so marks a place in that order."""

    id: int
    stream: int


class Append(StreamCommand):
    lead_in: bytes  # the chat template's tokens before the content; never pinned or scored
    token_ids: bytes
    logprobs: bool
    pin: bool  # later commands name the pin by this command's id
    replaces_pin: int | None
    is_anchor: bool = False  # a rewind may come back to its start, from any distance


class Generate(StreamCommand):
    prompt: bytes
    params: SamplingParams  # as in AddRequest
    is_ask: bool  # the prompt and the reply stay out of the stream
    is_anchor: bool = False  # as in Append


class Rewind(StreamCommand):
    num_tokens: int


class Unpin(StreamCommand):
    pin: int


class CloseStream(StreamCommand):
    at_once: bool  # ahead of the stream's queue


class MoveCommand(CoreMessage):
    """These run at once, whatever the stream has queued, and leave it paused."""

    id: int
    stream: int


class SaveStream(MoveCommand):
    """Its `Done` has an encoded SavedStreamState, and follows the stream's last other output."""


class RestoreStream(MoveCommand):
    """Into an empty stream of the same shape."""

    state: bytes
    unanswered: list[int]  # each of these gets a final output from now on, even if this fails


class ReadPart(MoveCommand):
    index: int


class WritePart(MoveCommand):
    index: int
    is_last: bool
    data: bytes


class ErasePrefixes(CoreMessage):
    id: int
    owner: str
    user: str | None
    connection: str | None


class Wipe(CoreMessage):
    """Zero what ended work has left, without waiting for the engine to be idle."""

    id: int


QueuedCommand = StreamCommand | Append | Generate | Rewind | Unpin | CloseStream
Command = (CompileGrammar | AddRequest | Abort | Pause | ErasePrefixes | Wipe) | (
    OpenStream | QueuedCommand | SaveStream | RestoreStream | ReadPart | WritePart
)


class Started(CoreMessage):
    """A Generate has reached the head of its stream's queue."""

    id: int
    context: bytes  # the last tokens before the reply, which detokenising needs


class Sampled(CoreMessage):
    """What one choice, generate or ask gained in one step."""

    id: int
    token_id: int | None = None
    score: ScoredToken | None = None  # if logprobs were asked for
    prompt_scores: list[ScoredToken] | None = None
    position: int = 0  # of a stream
    evicted_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    is_stop_token: bool = False
    scheduled_at: float | None = None  # when its first step began, by time.monotonic()


class Done(CoreMessage):
    id: int
    position: int = 0
    evicted_tokens: int = 0
    logprobs: list[float | None] | None = None  # of an Append that asked for them
    data: bytes | None = None  # of a SaveStream or a ReadPart


class Failed(CoreMessage):
    id: int
    message: str
    code: str | None = None  # None for an EngineError
    param: str | None = None
    retry_after: float | None = None
    reason: str | None = None

    @classmethod
    def of(cls, id: int, error: RingserveError) -> "Failed":
        return cls(id, str(error), error.code, error.param, error.retry_after, error.reason)

    def error(self) -> RingserveError:
        if self.retry_after is not None and self.reason is not None:
            return OverloadedError(self.message, retry_after=self.retry_after, reason=self.reason)
        if self.code is not None:
            return RequestError(self.message, param=self.param, code=self.code)
        return EngineError(self.message)


Output = Started | Sampled | Done | Failed


class EngineStats(Struct, array_like=True):
    """The core's gauges and counters."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    stream_blocks: int = 0
    ordinary_slots: int = 0  # in the blocks that requests without a ring hold
    wasted_slots: int = 0  # of those, the ones that hold no token
    prompt_tokens: int = 0
    generation_tokens: int = 0
    evicted_tokens: int = 0
    preemptions: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    blocks_zeroed: int = 0
    drafted_tokens: int = 0  # by speculative decoding
    drafted_tokens_kept: int = 0
    drafted_at: tuple[int, ...] = ()  # the same two, for each position in a draft
    kept_at: tuple[int, ...] = ()


class StepOutputs(CoreMessage):
    """Sent after each turn of the core's loop, so that it also serves as a heartbeat."""

    outputs: list[Output]
    stats: EngineStats
    time: float
    idle_after: int | None  # if the core has nothing to do, the number of commands that it has read


class Ready(CoreMessage):
    """What the front end needs to know of the loaded model."""

    model_folder: str
    tokenizer_folder: str
    description: str
    vocab_size: int
    sampling_defaults: dict[str, Any]
    capacity: Capacity
    weight_format: str
    backend: str
    fell_back: bool  # the torch backend runs the model or its draft on a GPU


class Stopped(CoreMessage):
    """The core's last message, sent in place of `Ready` if it could not start."""

    reason: str
