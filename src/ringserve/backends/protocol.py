"""The fused operators that a model is written over, and what a backend supplies."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import numpy.typing as npt

from ringserve.config import CacheLayout, Dtype
from ringserve.step import LogitsRequest, StepResult

# Both belong to the backend that made them; a model only passes them on.
Tensor = Any  # activations, one row per token of the step
Weight = Any
Routing = Any  # each token's experts and their weights
# Talks to other ranks: link(source, target) reads `source` and fills `target`. Both are
# [rows, width], as torch tensors or as writable numpy views; they are valid only during the call.
Link = Callable[[Any, Any], None]

HostArray = npt.NDArray[Any]  # bfloat16 (ml_dtypes), float16 or float32; may be read-only
Activation = Literal["silu", "gelu_tanh", "sigmoid"]

# FP8 is E4M3 without infinities. Encoding x under a scale is clamp(x / scale, -FP8_MAX, FP8_MAX)
# in float32, rounded to the nearest code and to the even one at a tie.
FP8_MAX = 448.0
# FP4 is E2M1. These are its values by code: bit 3 is the sign.
FP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
INT4_MIDPOINT = 8  # the zero point of a symmetric matrix
INT4_GROUP = 32  # inputs under one scale, in a matrix that ringserve quantises itself

CHUNK_COLUMNS = ("first_row", "num_tokens", "position", "first_segment", "num_segments", "probe")
SEGMENT_COLUMNS = (
    *("start", "end", "offset", "near", "far", "query_position", "query_moves"),
    *("first_block", "num_blocks", "rope_row"),
)
RUN_COLUMNS = ("first_row", "num_tokens", "position", "lag", "advance", "first_block")
L2_NORM_EPS = 1e-6  # under the root, where DeltaNet scales queries and keys to unit length


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix:
    """A matrix whose weight [o, c] is the value of `codes[o, c]` times `scales[o, c // group]`.

    An "fp8" or "fp4" code's value is the float that it spells. An "int4" code's value is the code
    minus its group's zero point. Here each code has a byte; backends pack two of 4 bits into one.

    Each matrix names its own format, so a model may mix them. Scales that a checkpoint keeps per
    tensor or per block are repeated for each output. The matrices of one `load_linear` or
    `load_gated` are all quantised or all not, and differ in nothing but the numbers in their
    codes, scales and zero points. Each expert may have its own `input_order`.
    """

    format: Literal["fp8", "int4", "fp4"] = "fp8"
    codes: npt.NDArray[np.uint8]  # [outputs, columns], all finite; may be read-only or strided
    scales: npt.NDArray[np.float32]  # [outputs, ceil(columns / group)], of either sign
    group: int  # all columns, or a multiple of 16; the last group may be short
    # For int4: in 0..16, and shaped like the scales. None stands for INT4_MIDPOINT.
    zero_points: npt.NDArray[np.uint8] | None = None
    # Activation order, for 4 bits: column c multiplies input `input_order[c]`, or zero where that
    # is -1. Every input is named once. With None, column c multiplies input c.
    input_order: npt.NDArray[np.int32] | None = None
    # For fp8: how a device with FP8 arithmetic encodes the activations: under their largest
    # magnitude over FP8_MAX, for each token and group; or under `input_scale`; or not at all.
    # Elsewhere they are rounded to the backend's dtype, as for None.
    activations: Literal["dynamic", "static"] | None = None
    input_scale: float = 1.0
    # A dynamic scale counts no magnitude above this. An outlier then saturates, and does not
    # round the rest of its token to zero.
    input_bound: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Outputs and inputs. Columns that pad an `input_order` are no inputs."""
        order = self.input_order
        return self.codes.shape if order is None else (len(self), int((order >= 0).sum()))

    def __len__(self) -> int:
        return len(self.codes)


HostMatrix = HostArray | QuantizedMatrix


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    dtype: Dtype
    # "int8": weights and activations in groups of 32. A QuantizedMatrix keeps its format.
    quantization: str | None
    threads: int | None
    max_tokens: int  # in one step
    max_logits_requests: int
    max_sequences: int = 256
    # These have no meaning on a CPU.
    device_index: int = 0  # which of the host's GPUs
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    attention_backend: str = "auto"  # for decoding: "auto", "triton" or "cuda"
    # Known before the weights are, so that start-up can check and compile the kernels that run.
    layout: CacheLayout | None = None
    rotary_sizes: tuple[int, ...] = ()  # for each layer group; empty means the head sizes
    num_heads: int | None = None  # of the first group's queries
    has_experts: bool = False
    has_four_bits: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionLayer:
    """One layer's attention, and its place in the cache."""

    group: int
    index: int  # among the layers of its group
    num_heads: int
    scale: float
    soft_cap: float | None = None
    window: int | None = None
    query_norm: Weight | None = None  # RMS norm over each head, before RoPE
    key_norm: Weight | None = None
    value_norm: Weight | None = None
    norm_eps: float = 0.0
    key_scale: float = 1.0  # an FP8 cache encodes rotated keys under this scale; others ignore it
    value_scale: float = 1.0
    uses_rope: bool = True  # if not, neither keys nor queries are rotated
    # The layer attends to what an earlier one cached at `index`. Its `qkv` is only the queries.
    shares_kv: bool = False
    # [heads]: one more logit in each head's softmax, with a value of zero. It is not scaled.
    sink_logits: Weight | None = None


@dataclass(frozen=True, kw_only=True)
class RecurrentLayer:
    """One recurrent layer's vectors. Its sizes are those of the cache's `StateSpec`."""

    index: int  # among the layers of the state
    conv: Weight  # [taps * channels], with the oldest token's weights first
    conv_bias: Weight | None = None
    # The rest is DeltaNet's.
    decay_rates: Weight | None = None  # [value heads]
    decay_bias: Weight | None = None  # [value heads]
    norm: Weight | None = None  # [value size]
    norm_eps: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Router:
    """How a token chooses its experts. All of it is computed in float32.

    The scores are the softmax or the sigmoid of the logits. The `top_k` experts with the highest
    score plus `selection_bias` are chosen, the lowest index among equals. With several groups
    (equal runs of experts), only the `top_groups` whose best `group_experts` sum highest take part.
    An expert's weight is its score, over the sum of the chosen scores if `renormalize`, times its
    entry in `expert_scales`.
    """

    weight: Weight  # from `load_router`
    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    renormalize: bool
    expert_scales: Weight  # [experts]
    selection_bias: Weight | None = None  # [experts]
    num_groups: int = 1
    top_groups: int = 1
    group_experts: Literal[1, 2] = 2


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gating: g * sigmoid(alpha * g) * (u + 1), with g <= limit and |u| <= limit."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class HostExpert:
    """One expert's gated MLP. The experts of a layer have one shape, and all or none a bias."""

    gate: HostMatrix
    up: HostMatrix
    down: HostMatrix
    gate_up_bias: HostArray | None = None  # the gate's, then the up projection's
    down_bias: HostArray | None = None


@dataclass(slots=True)
class GroupBatch:
    """A step's chunks and segments (see `ringserve.step`) for one layer group, as flat arrays."""

    slots: "array[int]"  # int64 [tokens]: where each token's key and value go
    chunks: "array[int]"  # int64 [chunks, CHUNK_COLUMNS]; only group 0 probes
    segments: "array[int]"  # int64 [segments, SEGMENT_COLUMNS]
    blocks: "array[int]"  # int32: the segments' block tables
    # float32 [rows, rotary size]: cosines, then sines. Dimension d turns with d + rotary size / 2,
    # and dimensions past the rotary size stay. Row r < tokens is token r's own position. A
    # segment's j-th query uses row rope_row + j if it moves, and rope_row if not.
    rope: npt.NDArray[np.float32]


@dataclass(slots=True)
class StateBatch:
    """A step's `ringserve.step.StateRun`s, as flat arrays."""

    runs: "array[int]"  # int64 [sequences, RUN_COLUMNS]
    blocks: "array[int]"  # int32: their states' block tables


@dataclass(slots=True)
class Batch:
    token_ids: "array[int]"  # int32; not numpy, which keeps small freed buffers unwiped
    groups: list[GroupBatch]
    logits_requests: list[LogitsRequest]
    state: StateBatch | None = None


class Operators(Protocol):
    """What a forward pass calls. The step's tokens, positions and block tables are implicit."""

    def embed(self, table: Weight, scale: float) -> Tensor: ...

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the RMS norm of s = x + residual times `weight`, and s. Consumes the residual."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """Return (x + y) * scale, in the type of a residual."""

    def gate(self, x: Tensor, y: Tensor, activation: Activation) -> Tensor:
        """Return activation(x) * y."""

    def linear(self, x: Tensor, weight: Weight) -> Tensor: ...

    def gated_linear(self, x: Tensor, weight: Weight, activation: Activation) -> Tensor:
        """Return activation(x @ gate.T) * (x @ up.T)."""

    def head_linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Multiply each head of x by its own matrix.

        Where a head is wider than its matrix's inputs, its first numbers pass through unchanged.
        """

    def route(self, x: Tensor, router: Router) -> Routing: ...

    def experts(
        self, x: Tensor, routing: Routing, experts: Weight, activation: Activation | ClampedSwiglu
    ) -> Tensor:
        """The weighted sum of each token's experts, in an order that the token alone decides."""

    def rope_store(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        """Cache the rotated keys and the values; return the queries, normed but not rotated."""

    def store_latent(self, x: Tensor, layer: AttentionLayer) -> None:
        """Cache each row's key, rotated, and the latent that follows it, under `value_norm`."""

    def attention(self, queries: Tensor, layer: AttentionLayer) -> Tensor:
        """One softmax over all segments, with the queries rotated for each segment.

        In latent attention, a query meets the key followed by the latent.
        """

    def short_conv(self, bcx: Tensor, layer: RecurrentLayer) -> Tensor:
        """Return C times the causal convolution of B * x. A row is B, C and x. Consumes bcx."""

    def delta_net(self, qkvz: Tensor, gates: Tensor, layer: RecurrentLayer) -> Tensor:
        """Gated DeltaNet. A row of `gates` has each value head's b, and then each one's a.

        q, k and v pass the causal convolution and SiLU. q and k get unit length, and q is divided
        by the root of its size. For each token, a head's matrix S is multiplied by
        exp(-decay_rate * softplus(a + decay_bias)), and then gains k' * sigmoid(b) * (v - k S).
        The head's result is the RMS norm of q S, times silu(z).
        """

    def exchange(self, link: Link, x: Tensor | None, width: int | None = None) -> Tensor:
        """Pass x to `link`, and return the target that it filled.

        Without a `width` the target is x itself. With one it is a new tensor with x's rows and
        type or, where x is None, with a row for each token and the type of a residual.
        """

    def select_rows(self, x: Tensor) -> Tensor:
        """Keep the rows that have a logits request; later operators see only those."""

    def sample(self, logits: Tensor, soft_cap: float | None) -> None:
        """Answer the logits requests. This ends the pass."""


class Backend(Protocol):
    """Used in this order: load weights, `allocate_cache`, `compile`, then edits and `run`."""

    description: str  # for the start-up line, such as "cpu (avx512, 2 threads)"
    device: str  # "cpu" or "cuda:N"
    weight_bytes: int  # loaded so far

    def load_vector(self, values: HostArray) -> Weight:
        """A norm's weight or another vector, kept in float32."""

    def load_linear(self, parts: Sequence[HostMatrix], bias: HostArray | None = None) -> Weight:
        """Matrices [outputs, inputs], stacked by outputs. Floats also serve `embed`."""

    def load_gated(self, gate: HostMatrix, up: HostMatrix) -> Weight: ...

    def load_heads(self, matrices: HostArray) -> Weight:
        """[heads, outputs, inputs], for `head_linear`."""

    def load_router(self, weight: HostArray, bias: HostArray | None = None) -> Weight:
        """A matrix [experts, inputs] that stays in float32, whatever the model's format."""

    def load_experts(self, count: int, read: Callable[[int], HostExpert]) -> Weight:
        """Call `read` once for each expert, so that only one at a time is held on the host."""

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        """Allocate the pool, zeroed."""

    def compile(self, forward: Callable[[Operators], None]) -> None:
        """Take the forward pass, to record it once or to call it at every step."""

    def run(self, batch: Batch) -> StepResult: ...

    def zero_blocks(self, blocks: Sequence[int]) -> None: ...

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int = 0) -> None:
        """The slots lie in blocks of this layer group."""

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None: ...

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        """The blocks' raw bytes, block by block, each in an order that is the backend's own."""

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        """Fill the blocks with what `read_blocks` gave, on a backend of this kind and layout."""

    def wipe_scratch(self) -> None:
        """Zero the activations, logits and every other buffer that a step wrote but the cache."""
