"""The kernels around a call of flash attention, which takes neither a block table nor RoPE."""

import triton
import triton.language as tl

from ringserve.backends.cuda.kernels.numbers import LOG2_E
from ringserve.backends.cuda.kernels.rope import load_rotated
from ringserve.backends.cuda.kernels.segments import block_table, load_vectors, locate, query_angles


@triton.jit(do_not_specialize=["segment_address", "first_row", "first_token", "tokens"])
def rotate_queries(
    queries: tl.tensor,
    rotated: tl.tensor,  # [tokens, HEADS, HEAD]
    inputs: tl.tensor,
    angles: tl.tensor,
    segment_address: tl.tensor,
    first_row: tl.tensor,  # in the step
    first_token: tl.tensor,  # in the chunk
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    ROTARY: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, d = r // HEADS, tl.arange(0, SPAN)[None, :]
    rotation = query_angles(angles, inputs + segment_address, first_token + token, ROTARY)
    heads = queries + (first_row + token) * STRIDE + r % HEADS * HEAD
    q = load_rotated(heads, rotation, token < tokens, None, HEAD, SPAN, ROTARY)
    tl.store(rotated + r * HEAD + d, q.to(rotated.dtype.element_ty), (token < tokens) & (d < HEAD))


@triton.jit(do_not_specialize=["segment_address", "first_key", "keys"])
def gather_keys(
    pool: tl.tensor,
    scales: tl.tensor,
    gathered: tl.tensor,  # [keys, key or value, KV_HEADS, HEAD]
    inputs: tl.tensor,
    segment_address: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    key, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    held, d = key < keys, tl.arange(0, SPAN)[None, :]
    table = block_table(inputs, inputs + segment_address)
    vectors, scale_offsets = locate(table, first_key + key, held, head, BLOCK_STRIDE, BLOCK, HEAD)
    x = load_vectors(pool, vectors, held, tl.float32, HEAD, SPAN, "")
    if scales is not None:
        x *= tl.load(scales + scale_offsets, held, 0.0)[:, None]
    targets = gathered + (key[:, None] * (2 * KV_HEADS) + head) * HEAD + d
    tl.store(targets, x.to(gathered.dtype.element_ty), held[:, None] & (d < HEAD))


@triton.jit(do_not_specialize=["first_row", "tokens"])
def merge_segment(
    part: tl.tensor,  # [tokens, HEADS, HEAD]: flash attention's output
    part_log_sums: tl.tensor,  # [HEADS, tokens], as natural logarithms
    merged: tl.tensor,  # float32: the result of the calls so far
    log_sums: tl.tensor,
    out: tl.tensor,
    value_scale: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merge a part by log-sum-exp and zero it, since it returns to torch's allocator."""
    r = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.arange(0, SPAN)[None, :]
    live, index = r // HEADS < tokens, first_row * HEADS + r
    whole = live & (d < HEAD)
    own_log_sums = part_log_sums + r % HEADS * tokens + r // HEADS
    old, new = tl.load(log_sums + index, live, 0.0), tl.load(own_log_sums, live, 0.0) * LOG2_E
    largest = tl.maximum(old, new)
    old_weight, new_weight = tl.exp2(old - largest), tl.exp2(new - largest)
    y = tl.load(merged + index * HEAD + d, whole, 0.0) * old_weight
    y += tl.load(part + r * HEAD + d, whole, 0.0).to(tl.float32) * new_weight
    y /= old_weight + new_weight
    tl.debug_barrier()  # several threads read each of the log-sums that are overwritten below
    tl.store(merged + index * HEAD + d, y, whole)
    tl.store(log_sums + index, largest + tl.log2(old_weight + new_weight), live)
    tl.store(out + index * HEAD + d, (y * value_scale).to(out.dtype.element_ty), whole)
    tl.store(part + r * HEAD + d, tl.zeros_like(y).to(part.dtype.element_ty), whole)
    tl.store(own_log_sums, 0.0, live)
