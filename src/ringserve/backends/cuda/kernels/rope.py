"""RoPE, and the kernel that stores a step's keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.cache import PagedKvCache
from ringserve.backends.cuda.kernels.launch import (
    Launch,
    ceil_div,
    launch,
    power_of_two,
    wait_for_previous_kernel,
)
from ringserve.backends.cuda.kernels.numbers import encode, scale_for
from ringserve.backends.cuda.kernels.pool import vector_offsets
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
    pool, scales = cache.layer(layer)
    spec = cache.layout.groups[layer.group]
    kv_heads = spec.num_kv_heads
    return launch(
        rope_and_store,
        (ceil_div(len(qkv) * kv_heads, _HEADS_IN_TILE), 2),
        qkv=qkv,
        key_norm=layer.key_norm,
        value_norm=layer.value_norm,
        eps=float(layer.norm_eps),
        angles=inputs.view(torch.float32),
        records=records,
        pool=pool,
        scales=scales,
        key_scale=float(layer.key_scale),
        value_scale=float(layer.value_scale),
        tokens=len(qkv),
        HEADS=0 if spec.latent_size else layer.num_heads,
        KV_HEADS=kv_heads,
        HEAD=spec.head_size,
        LATENT=spec.latent_size,
        SPAN=power_of_two(max(spec.head_size, spec.latent_size)),
        ROTARY=rotary,
        BLOCK=cache.layout.block_size,
        BLOCK_STRIDE=pool.stride(0),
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
    x = tl.load(heads + d, live & (d < HEAD), 0.0).to(tl.float32)
    if weight is not None:
        x *= tl.load(weight + d, d < HEAD, 0.0)
    if ROTARY > 0:  # 0 in a layer without RoPE
        partner, turns = (d + ROTARY // 2) % ROTARY, live & (d < ROTARY)
        other = tl.load(heads + partner, turns, 0.0).to(tl.float32)
        if weight is not None:
            other *= tl.load(weight + partner)
        cos = tl.load(angles + d % (ROTARY // 2), turns, 1.0)
        sin = tl.load(angles + d % (ROTARY // 2) + ROTARY // 2, turns, 0.0)
        x = x * cos + tl.where(d < ROTARY // 2, -other, other) * sin
    return x


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD + eps)


@triton.jit(do_not_specialize=["tokens"])
def rope_and_store(
    qkv: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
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
    LATENT: tl.constexpr,  # if not 0, the size of the value
    SPAN: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    is_key = tl.program_id(1) == 0
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // KV_HEADS, row % KV_HEADS + tl.program_id(1) * KV_HEADS
    slot = tl.load(records + token * TOKEN_SIZE + TOKEN_SLOT, token < tokens, -1)
    live = slot >= 0
    d = tl.arange(0, SPAN)[None, :]
    VALUE: tl.constexpr = LATENT if LATENT > 0 else HEAD
    WIDTH: tl.constexpr = HEADS * HEAD + KV_HEADS * (HEAD + VALUE)
    heads = qkv + token.to(tl.int64) * WIDTH + (HEADS + head) * HEAD
    size = tl.where(is_key, HEAD, VALUE) if LATENT > 0 else HEAD
    x = tl.load(heads + d, live & (d < size), 0.0).to(tl.float32)
    if is_key:
        rope_row = tl.load(records + token * TOKEN_SIZE + TOKEN_ROPE_ROW, live, 0)
        keys = load_rotated(heads, angles + rope_row * ROTARY, live, key_norm, HEAD, SPAN, ROTARY)
        if key_norm is not None:
            keys *= _inverse_rms(x, eps, HEAD)
        x = keys
    elif value_norm is not None:
        x *= _inverse_rms(x, eps, VALUE) * tl.load(value_norm + d, d < VALUE, 0.0)

    offset, scale_offset = vector_offsets(
        slot // BLOCK, slot % BLOCK, head, BLOCK_STRIDE, BLOCK, HEAD + LATENT
    )
    if LATENT > 0:  # it follows its own key, and not the block's keys
        offset += head * (HEAD - BLOCK * (HEAD + LATENT))
    if scales is not None:
        scale = scale_for(x, 1, tl.int8, None)
        tl.store(scales + scale_offset, scale, live)
        stored = encode(x, scale, tl.int8)
    elif pool.dtype.element_ty.primitive_bitwidth == 8:
        stored = encode(x, tl.where(is_key, key_scale, value_scale), pool.dtype.element_ty)
    else:
        stored = x.to(pool.dtype.element_ty)
    tl.store(pool + offset + d, stored, live & (d < size))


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
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.arange(0, SPAN)[None, :]
    live = (row // HEADS < tokens) & (d < HEAD)
    x = tl.load(qkv + row // HEADS * STRIDE + row % HEADS * HEAD + d, live, 0.0).to(tl.float32)
    x *= _inverse_rms(x, eps, HEAD) * tl.load(weight + d, d < HEAD, 0.0)
    tl.store(out + row * HEAD + d, x.to(out.dtype.element_ty), live)
