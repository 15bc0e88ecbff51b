"""How queries meet one segment's keys: what attention and its probe share."""

import triton
import triton.language as tl

from ringserve.backends.cuda.kernels.numbers import INFINITY, LOG2_E, soft_cap, widen
from ringserve.backends.cuda.kernels.pool import vector_offsets
from ringserve.backends.cuda.kernels.records import (
    SEGMENT_INDEX,
    SEGMENT_KEYS,
    SEGMENT_MOVES,
    SEGMENT_NEWEST,
    SEGMENT_OLDEST,
    SEGMENT_REACH,
    SEGMENT_ROPE_ROW,
    SEGMENT_SLOTS,
    SEGMENT_TABLE,
)


@triton.jit
def visible(segment: tl.tensor, j: tl.tensor, WINDOW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The chunk's token j sees keys low..high-1. Neither bound falls as j grows."""
    low = tl.maximum(tl.load(segment + SEGMENT_OLDEST) + j, 0)
    high = tl.minimum(tl.load(segment + SEGMENT_NEWEST) + j + 1, tl.load(segment + SEGMENT_KEYS))
    if WINDOW is not None:
        reach = tl.load(segment + SEGMENT_REACH) + j * tl.load(segment + SEGMENT_MOVES)
        low = tl.maximum(low, reach - (WINDOW - 1))
    return low, high


@triton.jit
def query_angles(
    angles: tl.tensor, segment: tl.tensor, j: tl.tensor, ROTARY: tl.constexpr
) -> tl.tensor:
    row = tl.load(segment + SEGMENT_ROPE_ROW) + j * tl.load(segment + SEGMENT_MOVES)
    return angles + row * ROTARY


@triton.jit
def block_table(inputs: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, ...]:
    blocks = inputs + tl.load(segment + SEGMENT_TABLE)
    return blocks, tl.load(segment + SEGMENT_INDEX), tl.load(segment + SEGMENT_SLOTS)


@triton.jit
def locate(
    table: tl.tuple,
    key: tl.tensor,
    held: tl.tensor,
    kv_head: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """The offsets of the keys and of their scales. A segment goes round its ring at most once."""
    blocks, first_index, slots = table
    index = first_index + key
    index = tl.where(index < slots, index, index - slots)
    block = tl.load(blocks + index // BLOCK, held, 0)
    return vector_offsets(block, index % BLOCK, kv_head, BLOCK_STRIDE, BLOCK, HEAD)


@triton.jit
def load_vectors(
    pool: tl.tensor,
    vectors: tl.tensor,
    held: tl.tensor,
    DTYPE: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    CACHE: tl.constexpr,  # Triton 3.6 cannot compile a default that is a string
) -> tl.tensor:
    d = tl.arange(0, SPAN)[None, :]
    live = held[:, None] & (d < HEAD)
    return widen(tl.load(pool + vectors[:, None] + d, live, 0.0, cache_modifier=CACHE), DTYPE)


@triton.jit
def load_latent_queries(
    heads: tl.tensor, live: tl.tensor, LATENT: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, SPAN)[None, :]
    return tl.load(heads + d, live & (d < LATENT), 0.0)


@triton.jit
def score_latents(
    queries: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tuple,
    held: tl.tensor,
    factor: tl.tensor,
    HEAD: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The latents, which are the values too, and `factor` times their part of the scores."""
    vectors = offsets[0] + HEAD
    latents = load_vectors(pool, vectors, held, queries.dtype, LATENT, queries.shape[1], "")
    scores = tl.dot(queries, tl.trans(latents), input_precision="ieee") * factor
    if scales is not None:
        scores *= tl.load(scales + offsets[1] + BLOCK, held, 0.0)[None, :]
    if pool.dtype.element_ty.primitive_bitwidth == 8:
        # Triton does not prefetch a tile of bytes that two matmuls widen into different layouts.
        # So each gets its own copy; the modifier keeps the two loads from being merged.
        latents = load_vectors(pool, vectors, held, queries.dtype, LATENT, queries.shape[1], ".cg")
    return latents, scores


@triton.jit
def score(
    queries: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tuple,
    held: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    latent_scores: tl.tensor,  # or None
    HEAD: tl.constexpr,
) -> tl.tensor:
    """[queries, keys] as exponents of 2, and -inf where a key is not seen."""
    keys = load_vectors(pool, offsets[0], held, queries.dtype, HEAD, queries.shape[1], "")
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if scales is not None:
        scores *= tl.load(scales + offsets[1], held, 0.0)[None, :]
    if latent_scores is not None:
        scores += latent_scores
    if cap is None:
        scores *= scale * LOG2_E
    else:
        scores = soft_cap(scores * scale, cap) * LOG2_E
    return tl.where(seen, scores, -INFINITY)
