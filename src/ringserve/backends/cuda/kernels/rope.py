"""RoPE, and the kernel that stores a step's keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.cache import PagedKvCache
from ringserve.backends.cuda.kernels.launch import Launch, ceil_div, launch, power_of_two
from ringserve.backends.cuda.kernels.numbers import encode, scale_for
from ringserve.backends.cuda.kernels.pool import vector_index
from ringserve.backends.cuda.kernels.records import TOKEN_ROPE_ROW, TOKEN_SIZE, TOKEN_SLOT
from ringserve.backends.protocol import AttentionLayer

_HEADS_IN_TILE = 16


def store(
    qkv: Tensor,
    layer: AttentionLayer,
    cache: PagedKvCache,
    inputs: Tensor,
    records: Tensor,
    rotary: int,
) -> Launch:
    layout = cache.layout
    pool, scales = cache.layer(layer.index)
    return launch(
        rope_and_store,
        (ceil_div(len(qkv) * layout.num_kv_heads, _HEADS_IN_TILE), 2),
        qkv=qkv,
        key_norm=layer.key_norm,
        eps=float(layer.norm_eps),
        angles=inputs.view(torch.float32),
        records=records,
        pool=pool,
        scales=scales,
        key_scale=float(layer.key_scale),
        value_scale=float(layer.value_scale),
        tokens=len(qkv),
        HEADS=layer.num_heads,
        KV_HEADS=layout.num_kv_heads,
        HEAD=layout.head_size,
        SPAN=power_of_two(layout.head_size),
        ROTARY=rotary,
        BLOCK=layout.block_size,
        ROWS=_HEADS_IN_TILE,
    )


def normed_queries(qkv: Tensor, layer: AttentionLayer, out: Tensor) -> Launch:
    head_size = len(layer.query_norm)  # type: ignore[arg-type]
    return launch(
        norm_queries,
        (ceil_div(len(qkv) * layer.num_heads, _HEADS_IN_TILE),),
        qkv=qkv,
        weight=layer.query_norm,
        eps=float(layer.norm_eps),
        out=out,
        tokens=len(qkv),
        STRIDE=qkv.stride(0),
        HEADS=layer.num_heads,
        HEAD=head_size,
        SPAN=power_of_two(head_size),
        ROWS=_HEADS_IN_TILE,
    )


@triton.jit
def load_rotated(
    heads: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tensor:
    """Rotate the vectors at `heads`, times `weight` if there is one. Pointers are [rows, 1]."""
    d = tl.arange(0, SPAN)[None, :]
    partner = (d + ROTARY // 2) % ROTARY
    turns = live & (d < ROTARY)
    x = tl.load(heads + d, live & (d < HEAD), 0.0).to(tl.float32)
    other = tl.load(heads + partner, turns, 0.0).to(tl.float32)
    if weight is not None:
        x *= tl.load(weight + d, d < HEAD, 0.0)
        other *= tl.load(weight + partner)
    cos = tl.load(angles + d % (ROTARY // 2), turns, 1.0)
    sin = tl.load(angles + d % (ROTARY // 2) + ROTARY // 2, turns, 0.0)
    return x * cos + tl.where(d < ROTARY // 2, -other, other) * sin


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD + eps)


@triton.jit(do_not_specialize=["tokens"])
def rope_and_store(
    qkv: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    records: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    is_key = tl.program_id(1) == 0
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // KV_HEADS, row % KV_HEADS + tl.program_id(1) * KV_HEADS
    slot = tl.load(records + token * TOKEN_SIZE + TOKEN_SLOT, token < tokens, -1)
    live = slot >= 0
    d = tl.arange(0, SPAN)[None, :]
    heads = qkv + (token.to(tl.int64) * (HEADS + 2 * KV_HEADS) + HEADS + head) * HEAD
    x = tl.load(heads + d, live & (d < HEAD), 0.0).to(tl.float32)
    if is_key:
        rope_row = tl.load(records + token * TOKEN_SIZE + TOKEN_ROPE_ROW, live, 0)
        keys = load_rotated(heads, angles + rope_row * ROTARY, live, key_norm, HEAD, SPAN, ROTARY)
        if key_norm is not None:
            keys *= _inverse_rms(x, eps, HEAD)
        x = keys

    index = vector_index(slot // BLOCK, slot % BLOCK, head, KV_HEADS, BLOCK)
    if scales is not None:
        scale = scale_for(x, 1, tl.int8, None)
        tl.store(scales + index, scale, live)
        stored = encode(x, scale, tl.int8)
    elif pool.dtype.element_ty == tl.uint8:
        stored = encode(x, tl.where(is_key, key_scale, value_scale), tl.uint8)
    else:
        stored = x.to(pool.dtype.element_ty)
    tl.store(pool + index * HEAD + d, stored, live & (d < HEAD))


@triton.jit(do_not_specialize=["tokens"])
def norm_queries(
    qkv: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.arange(0, SPAN)[None, :]
    live = (row // HEADS < tokens) & (d < HEAD)
    x = tl.load(qkv + row // HEADS * STRIDE + row % HEADS * HEAD + d, live, 0.0).to(tl.float32)
    x *= _inverse_rms(x, eps, HEAD) * tl.load(weight + d, d < HEAD, 0.0)
    tl.store(out + row * HEAD + d, x.to(out.dtype.element_ty), live)
