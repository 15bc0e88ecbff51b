"""The kernels that edit the pool, whose layout `cache.py` describes.

Offsets into the pool have 64 bits, because one layer of a large pool holds more than 2^31 numbers.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.kernels.launch import Launch, ceil_div, launch, power_of_two

_BLOCK_TILE = 4096


def zero(pool: Tensor, blocks: Tensor) -> Launch:
    return _on_whole_blocks(zero_blocks, pool, blocks)


def copy_whole(pool: Tensor, pairs: Tensor) -> Launch:
    """`pairs` is [pairs, source block or target block]."""
    return _on_whole_blocks(copy_blocks, pool, pairs)


def _on_whole_blocks(kernel: Any, pool: Tensor, blocks: Tensor) -> Launch:
    planes, num_blocks, size = pool.shape
    tile = min(_BLOCK_TILE, power_of_two(size))
    return launch(
        kernel,
        (len(blocks), planes, ceil_div(size, tile)),
        pool=pool,
        blocks=blocks,
        num_blocks=num_blocks,
        SIZE=size,
        TILE=tile,
    )


def copy(pool: Tensor, layers: int, pairs: Tensor) -> Launch:
    """`pairs` is [pairs, source slot or target slot]."""
    _, plane_layers, num_blocks, parts, kv_heads, block_size, head_size = pool.shape
    return launch(
        copy_slots,
        (layers,),
        pool=pool,
        pairs=pairs,
        count=len(pairs),
        num_blocks=num_blocks,
        PLANE_LAYERS=plane_layers,
        LAYER_STRIDE=pool.stride(1),
        BLOCK_STRIDE=pool.stride(2),
        VECTORS=parts * kv_heads,
        BLOCK=block_size,
        HEAD=head_size,
        HEADS=power_of_two(parts * kv_heads),
        SPAN=power_of_two(head_size),
    )


@triton.jit
def vector_offsets(
    block: tl.tensor,
    within: tl.tensor,
    head: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The offsets of a key and of its int8 scale in their layer. Its value has head + KV heads."""
    block, vector = block.to(tl.int64), head * BLOCK + within
    return block * BLOCK_STRIDE + vector * HEAD, block * (BLOCK_STRIDE // 4) + vector


@triton.jit(do_not_specialize=["num_blocks"])
def zero_blocks(
    pool: tl.tensor,
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    block = tl.program_id(1).to(tl.int64) * num_blocks + tl.load(blocks + tl.program_id(0))
    within = tl.program_id(2) * TILE + tl.arange(0, TILE)
    tl.store(pool + block * SIZE + within, tl.zeros((TILE,), pool.dtype.element_ty), within < SIZE)


@triton.jit(do_not_specialize=["num_blocks"])
def copy_blocks(
    pool: tl.tensor,
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    plane, pair = tl.program_id(1).to(tl.int64) * num_blocks, blocks + 2 * tl.program_id(0)
    within = tl.program_id(2) * TILE + tl.arange(0, TILE)
    words = tl.load(pool + (plane + tl.load(pair)) * SIZE + within, within < SIZE)
    tl.store(pool + (plane + tl.load(pair + 1)) * SIZE + within, words, within < SIZE)


@triton.jit(do_not_specialize=["count", "num_blocks"])
def copy_slots(
    pool: tl.tensor,
    pairs: tl.tensor,
    count: tl.tensor,
    num_blocks: tl.tensor,
    PLANE_LAYERS: tl.constexpr,
    LAYER_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,  # of a slot
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    layer = tl.program_id(0).to(tl.int64)
    pool += layer // PLANE_LAYERS * num_blocks * BLOCK_STRIDE + layer % PLANE_LAYERS * LAYER_STRIDE
    head, d = tl.arange(0, HEADS)[:, None], tl.arange(0, SPAN)[None, :]
    live = (head < VECTORS) & (d < HEAD)
    for pair in range(count):  # in order, since the sources and targets may overlap
        source, target = tl.load(pairs + 2 * pair), tl.load(pairs + 2 * pair + 1)
        old = vector_offsets(source // BLOCK, source % BLOCK, head, BLOCK_STRIDE, BLOCK, HEAD)[0]
        new = vector_offsets(target // BLOCK, target % BLOCK, head, BLOCK_STRIDE, BLOCK, HEAD)[0]
        tl.store(pool + new + d, tl.load(pool + old + d, live), live)
        tl.debug_barrier()
