"""One step of work, as the scheduler describes it and the runner answers it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

UNBOUNDED = 1 << 62  # larger than any position, and safe to add to one in 64 bits


@dataclass(slots=True)
class Segment:
    """A run of cached keys that a chunk's queries all meet under one rule.

    The key at position p has index i = p + offset and lies in
    `blocks[i // block_size % len(blocks)]` at `i % block_size`. The modulo makes a ring.

    The chunk's j-th token, at position t, is rotated at q = query_position + j if `query_moves`,
    and at q = query_position if not. It sees the key when `start <= p < end` and
    `near <= t - p < far` and, in a layer with its own window w, `q - p < w`.

    Entries of `blocks` that hold no position in `start..end-1` must not be read.
    """

    blocks: "array[int]"  # int32
    start: int
    end: int
    query_position: int
    query_moves: bool = True
    offset: int = 0
    near: int = 0
    far: int = UNBOUNDED


@dataclass(slots=True)
class StateRun:
    """All of a sequence's tokens in a step, as its recurrent layers take them."""

    blocks: "array[int]"  # int32: its state
    num_tokens: int
    lag: int  # the matrices lack this many tokens before the run, which are replayed from the log
    advance: int  # they are stored after this many tokens, counting the replayed ones


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A step may hold several chunks of a sequence.

    The last segment of each group holds the chunk's own positions: its keys are stored there
    before any query of the step reads them.

    For a runner that `overlaps`, the token id `~i` is a placeholder for the token that logits
    request i of the previous step samples.
    """

    token_ids: Sequence[int]
    position: int  # of the first token
    segments: list[list[Segment]]  # for each layer group, oldest first
    long_rope: bool = False  # use the long factors of a longrope model
    probe: bool = False  # report where the last token's attention went
    state: StateRun | None = None  # in a hybrid model, on the sequence's first chunk of the step


@dataclass(slots=True)
class SamplingMetadata:
    """How to choose a token. The fields act on the logits in the order in which they stand."""

    allowed: "array[int] | None" = None  # uint32; bit i % 32 of word i // 32 allows token i
    bias_ids: "array[int] | None" = None  # int32; an id may repeat
    bias_values: "array[float] | None" = None  # float32, added; may be -inf
    seen_ids: "array[int] | None" = None  # int32, distinct: the tokens of prompt and output
    seen_counts: "array[int] | None" = None  # int32: how often each is in the output
    repetition_penalty: float = 1.0  # divides the positive logits of seen_ids, multiplies others
    frequency_penalty: float = 0.0  # subtracted once per count
    presence_penalty: float = 0.0  # subtracted where the count is above 0
    temperature: float = 0.0  # 0 takes the largest logit, and the lowest id among equals
    min_p: float = 0.0
    top_k: int = 0  # 0 keeps all; ties with the k-th are kept
    top_p: float = 1.0
    uniform: float = 0.0  # in [0, 1): picks by cumulative probability, in the order of token ids


@dataclass(slots=True)
class LogitsRequest:
    """What is wanted from the logits that follow one token of the step."""

    row: int  # the token's index among all tokens of the step; a step's requests are in this order
    sampling: SamplingMetadata | None = None  # choose the next token...
    target: int = -1  # ...or score this one
    logprobs: int | None = None  # None: no scores. n: the token's own, and the n likeliest


@dataclass(slots=True)
class ZeroBlocks:
    blocks: list[int]


@dataclass(slots=True)
class CopySlots:
    """Copy tokens' keys and values byte for byte. A slot is block * block_size + index.

    Pairs are copied in order, so a run may move down over itself.
    """

    sources: list[int]
    targets: list[int]
    group: int = 0  # the layer group whose blocks hold the slots


@dataclass(slots=True)
class CopyBlocks:
    """Copy whole blocks, byte for byte. No block is both a source and a target."""

    sources: list[int]
    targets: list[int]


CacheEdit = ZeroBlocks | CopySlots | CopyBlocks


@dataclass(slots=True)
class Step:
    edits: list[CacheEdit] = field(default_factory=list)  # applied first, in order
    chunks: list[Chunk] = field(default_factory=list)
    logits_requests: list[LogitsRequest] = field(default_factory=list)


@dataclass(slots=True)
class ScoredToken:
    """The answer to a logits request. Scores come from the model's raw logits."""

    token_id: int  # -1 if the logits were not finite or the SamplingMetadata left nothing to choose
    logprob: float = 0.0
    rank: int = 0  # 1 + the number of larger logits
    top: Sequence[tuple[int, float]] = ()  # (token id, log-probability), likeliest first


@dataclass(slots=True)
class StepResult:
    tokens: list[ScoredToken] = field(default_factory=list)  # one per logits request
    # One per probing chunk: the attention that each key drew, summed over the heads and layers of
    # group 0, for positions start..end-1 of one segment after another.
    attention: list[Sequence[float]] = field(default_factory=list)
