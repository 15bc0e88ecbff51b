"""The matmuls that cuBLAS lacks: block scales, int8 groups, narrow weights alone, and experts."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.choices import Tuning
from ringserve.backends.cuda.kernels.four_bit import four_bit_sums
from ringserve.backends.cuda.kernels.launch import (
    Launch,
    ceil_div,
    launch,
    power_of_two,
    prefetch_into_l2,
    wait_for_previous_kernel,
)
from ringserve.backends.cuda.kernels.numbers import widen
from ringserve.backends.cuda.weights import PACKED_RUN, DeviceMatrix

_LONGEST_FP8_SUM = tl.constexpr(128)  # Hopper's FP8 sums lose bits if they run on for longer


def tile_tokens(tokens: int) -> int:
    return min(128, power_of_two(tokens, 16))


def tuning_case(kind: str, x: Tensor, weight: DeviceMatrix, tile: int) -> str:
    outputs, inputs = weight.values.shape[-2], x.shape[1]
    types = f"{weight.packed or weight.values.dtype} by {x.dtype}".replace("torch.", "")
    return f"{kind} {outputs}x{inputs}, group {weight.group}, {types}, {tile} tokens"


def matmul(
    x: Tensor,
    x_scales: Tensor | None,
    weight: DeviceMatrix,
    out: Tensor,
    shared_memory: int,
    tuning: Tuning,
) -> Launch:
    """out = x @ weight.T + bias. If x is codes, `x_scales` is [tokens, groups]."""
    tile = tile_tokens(len(x))
    arguments = _arguments("matmul", x, x_scales, weight, out, tile, shared_memory, tuning)
    grid = ceil_div(len(x), tile), ceil_div(out.shape[1], arguments["TILE_OUTPUTS"])
    return launch(scaled_matmul, grid, tokens=len(x), **arguments)


def expert_matmul(
    x: Tensor,
    x_scales: Tensor | None,
    weight: DeviceMatrix,
    out: Tensor,
    shared_memory: int,
    tuning: Tuning,
    *,
    order: Tensor,
    offsets: Tensor,
) -> Launch:
    """Row p of `out` is for the p-th pair of a token and an expert; x has a row for either.

    Expert e's pairs are order[offsets[e] : offsets[e + 1]].
    """
    pairs, experts = len(out), len(weight.values)
    tile = 16 if pairs <= 16 * experts else 64
    arguments = _arguments("experts", x, x_scales, weight, out, tile, shared_memory, tuning)
    max_tiles = min(pairs, pairs // tile + experts)  # each expert's last tile may not be full
    return launch(
        grouped_matmul,
        (max_tiles, ceil_div(out.shape[1], arguments["TILE_OUTPUTS"])),
        order=order,
        offsets=offsets,
        EXPERTS=experts,
        EXPERT_SPAN=power_of_two(experts),
        PAIRS_PER_ROW=pairs // len(x),
        **arguments,
    )


def _candidates(tile: int, deep: bool, prefetches: bool) -> dict[str, tuple[int, ...]]:
    """A few tokens are bound by memory, so they keep more tiles of weights on their way."""
    if tile == 128:
        return {"outputs": (128, 64), "row_bytes": (128,), "stages": (3, 5), "prefetch_mib": (0,)}
    return {
        "outputs": (64, 32, 128),
        "row_bytes": (256, 128, 512) if deep else (128,),
        "stages": (6, 4, 3, 8) if deep else (6, 4, 10) if tile <= 32 else (3, 5),
        "prefetch_mib": (0, 8, 16) if prefetches else (0,),
    }


def _arguments(
    kind: str,
    x: Tensor,
    x_scales: Tensor | None,
    weight: DeviceMatrix,
    out: Tensor,
    tile: int,
    shared_memory: int,
    tuning: Tuning,
) -> dict[str, Any]:
    outputs, inputs = weight.values.shape[-2], x.shape[1]
    dense = kind == "matmul"  # experts cannot be prefetched, since their routing comes later
    deep = dense and weight.group >= inputs and not weight.packed  # may take longer tiles along K
    chosen = tuning.choose(tuning_case(kind, x, weight, tile), **_candidates(tile, deep, dense))
    depth = chosen["row_bytes"] // x.element_size()
    if weight.group < inputs:
        depth = min(depth, weight.group & -weight.group)  # no tile crosses a group's edge
    stage_bytes = chosen["row_bytes"] * (tile + chosen["outputs"])
    if weight.packed:  # two weights to a byte
        stage_bytes = PACKED_RUN * (tile * x.element_size() + chosen["outputs"] // 2)
    row_bytes = weight.values.shape[-1] * weight.values.element_size()
    ahead = min(row_bytes, (chosen["prefetch_mib"] << 20) // outputs) // 128 * 128
    prefetch = {"ROW_BYTES": row_bytes, "AHEAD": 0 if row_bytes % 16 else ahead}
    return {
        **(prefetch if dense else {}),
        **{"x": x, "x_scales": x_scales, "weight": weight.values, "weight_scales": weight.scales},
        **{"bias": weight.bias, "out": out, "OUTPUTS": outputs, "INPUTS": inputs},
        **{"GROUP": weight.group, "TILE_TOKENS": tile, "TILE_OUTPUTS": chosen["outputs"]},
        **{"zero_points": weight.zero_points, "input_order": weight.input_order, "DEPTH": depth},
        **{"CODES": weight.packed, "COLUMNS": 2 * weight.values.shape[-1] if weight.packed else 0},
        "num_warps": chosen["outputs"] // 16,
        "num_stages": max(1, min(chosen["stages"], shared_memory // stage_bytes - 1)),
    }


@triton.jit
def _scaled(
    sums: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    group: tl.tensor,
    tile: tl.tuple,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    expert, output, row, live = tile
    if weight_scales is not None:
        own_scales = weight_scales + (expert * GROUPS + group) * OUTPUTS
        sums *= tl.load(own_scales + output, output < OUTPUTS, 0.0)
    if x_scales is not None:
        sums *= tl.load(x_scales + row * GROUPS + group, live, 0.0)
    return sums


@triton.jit
def _wide_sums(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    expert: tl.tensor,
    output: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile's sums, for weights of 8 bits or more."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    exists, tile = output < OUTPUTS, (expert, output, row, live)
    total = tl.zeros((output.shape[0], row.shape[1]), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = weight + (expert * OUTPUTS + output) * INPUTS + k[None, :]
        a = tl.load(left, exists & (k[None, :] < INPUTS), 0.0)
        b = tl.load(x + row * INPUTS + k[:, None], live & (k[:, None] < INPUTS), 0.0)
        if x_scales is None:
            part = tl.dot(widen(a, b.dtype), b, input_precision="ieee")
        elif a.dtype == tl.uint8 or DEPTH < 32:  # the GPU has no 8-bit matmul for these
            part = tl.dot(widen(a, tl.float16), widen(b, tl.float16))
        else:
            part = tl.dot(a, b, max_num_imprecise_acc=min(DEPTH, _LONGEST_FP8_SUM)).to(tl.float32)
        if GROUPS > 1:
            part = _scaled(part, x_scales, weight_scales, first // GROUP, tile, OUTPUTS, GROUPS)
        total += part
    if GROUPS == 1:
        total = _scaled(total, x_scales, weight_scales, 0, tile, OUTPUTS, GROUPS)
    return total


@triton.jit
def _multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    zero_points: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,  # of x, [1, tokens]
    targets: tl.tensor,  # the addresses of their outputs
    live: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CODES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # The tile is [outputs, tokens]: wgmma needs 64 rows on its left, and a decode step has fewer.
    output = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    exists = output < OUTPUTS
    if CODES is None:
        total = _wide_sums(
            x, x_scales, weight, weight_scales, expert, output, row, live,
            OUTPUTS, INPUTS, GROUP, DEPTH,
        )  # fmt: skip
    else:
        total = four_bit_sums(
            x + row * INPUTS, live, weight, weight_scales, zero_points, input_order, expert, output,
            OUTPUTS, INPUTS, COLUMNS, GROUP, CODES,
        )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + output, exists, 0.0).to(tl.float32)
    tl.store(targets + output, total.to(targets.dtype.element_ty), exists & live)


@triton.jit(do_not_specialize=["tokens"])
def scaled_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    zero_points: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CODES: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    AHEAD: tl.constexpr,  # bytes of each row of weights
    PDL: tl.constexpr,
) -> None:
    if PDL and AHEAD > 0:
        # The kernel before a matmul is a small one, which would leave the memory idle.
        output = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
        rows = weight.to(tl.pointer_type(tl.uint8)) + tl.minimum(output, OUTPUTS - 1) * ROW_BYTES
        prefetch_into_l2(rows + tl.arange(0, 2)[None, :] * (AHEAD // 2), AHEAD // 2)  # one a thread
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[None, :]
    _multiply_tile(
        x, x_scales, weight, weight_scales, zero_points, input_order, bias,
        0, row, out + row * OUTPUTS, row < tokens,
        OUTPUTS, INPUTS, GROUP, TILE_OUTPUTS, DEPTH, CODES, COLUMNS,
    )  # fmt: skip


@triton.jit
def grouped_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    zero_points: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CODES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The experts' tiles are numbered in a row. The grid has room for the most there can be."""
    wait_for_previous_kernel(PDL)
    e, tile = tl.arange(0, EXPERT_SPAN), tl.program_id(0)
    counts = tl.load(offsets + e + 1, e < EXPERTS, 0) - tl.load(offsets + e, e < EXPERTS, 0)
    tiles = (counts + TILE_TOKENS - 1) // TILE_TOKENS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    first = (
        tl.load(offsets + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * TILE_TOKENS
    )
    index = first + tl.arange(0, TILE_TOKENS)[None, :]
    live = index < tl.load(offsets + expert + 1)
    pair = tl.load(order + index, live, 0).to(tl.int64)
    _multiply_tile(
        x, x_scales, weight, weight_scales, zero_points, input_order, bias,
        expert.to(tl.int64), pair // PAIRS_PER_ROW, out + pair * OUTPUTS, live,
        OUTPUTS, INPUTS, GROUP, TILE_OUTPUTS, DEPTH, CODES, COLUMNS,
    )  # fmt: skip
