"""Paged attention over segments.

A program's rows are the query heads of one KV head, for a few consecutive tokens, so that it reads
each key once. One source serves both phases. For prefill the tile is tall and the program walks
all keys, as in FlashAttention. For decode the tile has 16 rows, several programs share the keys,
and `merge_splits` joins their results by log-sum-exp, as in PagedAttention v2.

In latent attention, one read of a latent serves the scores and the values. Its one KV head has more
query heads than a tile has registers for, so the programs divide them as if there were several.
"""

import triton
import triton.language as tl

from ringserve.backends.cuda.kernels.launch import wait_for_previous_kernel
from ringserve.backends.cuda.kernels.numbers import LOG2_E, NO_SCORE
from ringserve.backends.cuda.kernels.records import (
    MERGE_PARTIAL,
    MERGE_PLACE,
    MERGE_ROW,
    MERGE_SIZE,
    MERGE_SPLITS,
    PROBE_KEY,
    PROBE_LAST,
    PROBE_MASS,
    PROBE_ROW,
    PROBE_SEGMENT,
    PROBE_SIZE,
    SEGMENT_SIZE,
    TILE_FIRST,
    TILE_PARTIAL,
    TILE_ROW,
    TILE_SEGMENT,
    TILE_SEGMENTS,
    TILE_SIZE,
    TILE_SPLIT,
    TILE_SPLITS,
    TILE_TOKENS,
)
from ringserve.backends.cuda.kernels.rope import load_rotated
from ringserve.backends.cuda.kernels.segments import (
    block_table,
    load_latent_queries,
    load_vectors,
    locate,
    query_angles,
    score,
    score_latents,
    visible,
)

_MERGED_AT_ONCE = tl.constexpr(64)  # 4 + 4,096 keys make 33 splits


@triton.jit
def paged_attention(
    queries: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,  # [tokens, heads]: log2 of each softmax's denominator
    partials: tl.tensor,  # [partials, KV heads, ROWS, VALUE], or None for prefill
    partial_log_sums: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    angles: tl.tensor,
    tiles: tl.tensor,
    sink_logits: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    latent_factor: tl.tensor,  # the latents' FP8 scale over the keys'
    cap: tl.tensor,
    DTYPE: tl.constexpr,  # of the matmuls' operands
    STRIDE: tl.constexpr,  # of the queries' rows
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    LATENT: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    KEY_VECTORS: tl.constexpr = BLOCK * (1 if LATENT > 0 else KV_HEADS)  # in a block
    tile, kv_head = tiles + tl.program_id(0) * TILE_SIZE, tl.program_id(1)
    tokens = tl.load(tile + TILE_TOKENS)
    if tokens == 0:
        return
    first, segments = tl.load(tile + TILE_FIRST), inputs + tl.load(tile + TILE_SEGMENT)
    if partials is None:
        split, splits = 0, 1
    else:
        split, splits = tl.load(tile + TILE_SPLIT), tl.load(tile + TILE_SPLITS)
    r = tl.arange(0, ROWS)[:, None]
    live, j = r // GROUP < tokens, first + r // GROUP
    row, head = tl.load(tile + TILE_ROW).to(tl.int64) + r // GROUP, kv_head * GROUP + r % GROUP

    largest = tl.full((ROWS, 1), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    if sink_logits is not None:  # it enters the softmax once, in the first split
        largest = tl.where(split == 0, tl.load(sink_logits + head) * LOG2_E, largest)
        total += tl.where(split == 0, 1.0, 0.0)
    accumulator = tl.zeros((ROWS, VALUE_SPAN), tl.float32)
    heads = queries + row * STRIDE + head * (HEAD + LATENT)
    if LATENT > 0:  # this part of a query is the same for every segment
        latent_q = load_latent_queries(heads + HEAD, live, LATENT, VALUE_SPAN).to(DTYPE)
    runs_before = 0  # the splits take turns across segments too, or one would get all short ones
    for number in range(tl.load(tile + TILE_SEGMENTS)):
        segment = segments + number * SEGMENT_SIZE
        start = visible(segment, first, WINDOW)[0]
        end = visible(segment, first + tokens - 1, WINDOW)[1]
        own_start = start + (split + splits - runs_before % splits) % splits * KEYS
        runs_before += (tl.maximum(end - start, 0) + KEYS - 1) // KEYS
        if own_start < end:
            low, high = visible(segment, j, WINDOW)
            table = block_table(inputs, segment)
            rotation = query_angles(angles, segment, j, ROTARY)
            q = load_rotated(heads, rotation, live, None, HEAD, SPAN, ROTARY).to(DTYPE)
            for run in range(own_start, end, splits * KEYS):
                key = run + tl.arange(0, KEYS)
                held = key < end
                seen = (low <= key[None, :]) & (key[None, :] < high)
                if LATENT > 0:
                    offsets = locate(table, key, held, 0, BLOCK_STRIDE, BLOCK, HEAD + LATENT)
                    values, more = score_latents(
                        latent_q, pool, scales, offsets, held, latent_factor, HEAD, LATENT, BLOCK
                    )
                    scores = score(q, pool, scales, offsets, held, seen, scale, cap, more, HEAD)
                else:
                    offsets = locate(table, key, held, kv_head, BLOCK_STRIDE, BLOCK, HEAD)
                    scores = score(q, pool, scales, offsets, held, seen, scale, cap, None, HEAD)
                new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
                rescale, weights = tl.exp2(largest - new_largest), tl.exp2(scores - new_largest)
                total = total * rescale + tl.sum(weights, 1, keep_dims=True)
                largest = new_largest
                if LATENT == 0:
                    vectors = offsets[0] + KEY_VECTORS * HEAD
                    values = load_vectors(pool, vectors, held, q.dtype, HEAD, SPAN, "")
                if scales is not None:
                    weights *= tl.load(scales + offsets[1] + KEY_VECTORS, held, 0.0)[None, :]
                accumulator = tl.dot(
                    weights.to(q.dtype), values, accumulator * rescale, input_precision="ieee"
                )

    total = tl.where(total == 0, 1.0, total)  # a split may see no key
    accumulator *= value_scale / total
    log_sum = largest + tl.log2(total)
    d = tl.arange(0, VALUE_SPAN)[None, :]
    if partials is not None:
        partial = (tl.load(tile + TILE_PARTIAL) * KV_HEADS + kv_head) * ROWS + r
        shared = r // GROUP < tl.where(splits > 1, tokens, 0)
        tl.store(partials + partial * VALUE + d, accumulator, shared & (d < VALUE))
        tl.store(partial_log_sums + partial, log_sum, shared)
        live ^= shared
    index = row * (KV_HEADS * GROUP) + head
    tl.store(out + index * VALUE + d, accumulator.to(out.dtype.element_ty), live & (d < VALUE))
    tl.store(log_sums + index, log_sum, live)


@triton.jit
def _merge_head(
    partials: tl.tensor,
    partial_log_sums: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    STRIDE: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    d = tl.arange(0, VALUE_SPAN)[None, :]
    largest, total = tl.full((), NO_SCORE, tl.float32), tl.zeros((), tl.float32)
    accumulator = tl.zeros((VALUE_SPAN,), tl.float32)
    for start in range(0, splits, _MERGED_AT_ONCE):
        split = start + tl.arange(0, _MERGED_AT_ONCE)
        partial, live = first + split * STRIDE, split < splits
        log_sum = tl.load(partial_log_sums + partial, live, NO_SCORE)
        part = tl.load(partials + partial[:, None] * VALUE + d, live[:, None] & (d < VALUE), 0.0)
        new_largest = tl.maximum(largest, tl.max(log_sum, 0))
        rescale, weights = tl.exp2(largest - new_largest), tl.exp2(log_sum - new_largest)
        total = total * rescale + tl.sum(weights, 0)
        accumulator = accumulator * rescale + tl.sum(part * weights[:, None], 0)
        largest = new_largest
    return accumulator / total, largest + tl.log2(total)


@triton.jit
def merge_splits(
    partials: tl.tensor,
    partial_log_sums: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    records: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each token and head."""
    wait_for_previous_kernel(PDL)
    record, head = records + tl.program_id(0) * MERGE_SIZE, tl.program_id(1)
    splits, token = tl.load(record + MERGE_SPLITS), tl.load(record + MERGE_ROW)
    first = (tl.load(record + MERGE_PARTIAL) * KV_HEADS + head // GROUP) * ROWS
    first += tl.load(record + MERGE_PLACE) * GROUP + head % GROUP
    if splits > 1:
        y, log_sum = _merge_head(
            partials, partial_log_sums, first, splits, KV_HEADS * ROWS, VALUE, VALUE_SPAN
        )
        index, d = token.to(tl.int64) * (KV_HEADS * GROUP) + head, tl.arange(0, VALUE_SPAN)
        tl.store(out + index * VALUE + d, y.to(out.dtype.element_ty), d < VALUE)
        tl.store(log_sums + index, log_sum)


@triton.jit
def probe_attention(
    queries: tl.tensor,
    log_sums: tl.tensor,
    mass: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    angles: tl.tensor,
    header: tl.tensor,  # the address of the probes' records, and their number
    scale: tl.tensor,
    latent_factor: tl.tensor,
    cap: tl.tensor,
    DTYPE: tl.constexpr,
    STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    LATENT: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Add up each key's attention over the heads. One program owns a key, so no atomics."""
    r = tl.arange(0, ROWS)[:, None]
    live = r < GROUP
    for number in range(tl.program_id(0), tl.load(header + 1), tl.num_programs(0)):
        probe = inputs + tl.load(header) + number * PROBE_SIZE
        row, j = tl.load(probe + PROBE_ROW).to(tl.int64), tl.load(probe + PROBE_LAST)
        segment = inputs + tl.load(probe + PROBE_SEGMENT)
        low, high = visible(segment, j, WINDOW)
        key = tl.load(probe + PROBE_KEY) + tl.arange(0, KEYS)
        held = (low <= key) & (key < high)
        table = block_table(inputs, segment)
        rotation = query_angles(angles, segment, j + 0 * r, ROTARY)
        received = tl.zeros((KEYS,), tl.float32)
        for kv_head in range(KV_HEADS):
            head = kv_head * GROUP + r
            heads = queries + row * STRIDE + head * (HEAD + LATENT)
            q = load_rotated(heads, rotation, live, None, HEAD, SPAN, ROTARY).to(DTYPE)
            seen = live & held[None, :]
            if LATENT > 0:
                latent_q = load_latent_queries(heads + HEAD, live, LATENT, VALUE_SPAN).to(DTYPE)
                offsets = locate(table, key, held, 0, BLOCK_STRIDE, BLOCK, HEAD + LATENT)
                more = score_latents(
                    latent_q, pool, scales, offsets, held, latent_factor, HEAD, LATENT, BLOCK
                )[1]
                scores = score(q, pool, scales, offsets, held, seen, scale, cap, more, HEAD)
            else:
                offsets = locate(table, key, held, kv_head, BLOCK_STRIDE, BLOCK, HEAD)
                scores = score(q, pool, scales, offsets, held, seen, scale, cap, None, HEAD)
            log_sum = tl.load(log_sums + row * (KV_HEADS * GROUP) + head, live, 0.0)
            received += tl.sum(tl.exp2(scores - log_sum), 0)
        sums = mass + tl.load(probe + PROBE_MASS) + key
        tl.store(sums, tl.load(sums, held, 0.0) + received, held)
