"""Kernels over whole rows of activations: gather, add-norm, the gated activation, quantising.

A tile is [rows, groups, numbers of a group], so that a kernel can quantise its result for the
next matmul, by token or by group, while it is still in registers.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.kernels.launch import Launch, ceil_div, launch, power_of_two
from ringserve.backends.cuda.kernels.numbers import encode, scale_for

_SMALLEST_TILE = 2048  # numbers; narrow rows share a program


@dataclass(frozen=True)
class Encoding:
    """Where activations go as 8-bit codes, and under which scales."""

    codes: Tensor  # [rows, width]: int8, or uint8 for FP8
    scales: Tensor  # float32 [rows, groups]
    group: int
    static_scale: float | None
    bound: float | None = None  # on the magnitude that a dynamic scale is fitted to


def gather(
    table: Tensor,
    ids: Tensor,
    out: Tensor,
    *,
    factor: float = 1.0,
    scales: Tensor | None = None,
    group: int | None = None,
    sampled: Tensor | None = None,
) -> Launch:
    """out[r] = table[ids[r]] * factor. An id ~i means sampled[i]. `scales` is [groups, ids]."""
    grid, tile = _tiling(out, group)
    return launch(
        gather_rows,
        grid,
        table=table,
        scales=scales,
        ids=ids,
        sampled=sampled,
        out=out,
        factor=float(factor),
        ID_STRIDE=ids.stride(0),
        SAMPLED_STRIDE=0 if sampled is None else sampled.stride(0),
        SCALE_STRIDE=0 if scales is None else scales.stride(0),
        **tile,
    )


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    total: Tensor,
    out: Tensor,
    encoding: Encoding | None = None,
) -> Launch:
    inputs = {"x": x, "residual": residual, "weight": weight, "eps": float(eps), "total": total}
    return _emitting(add_norm_rows, out, encoding, inputs)


def gate(both: Tensor, activation: str, out: Tensor, encoding: Encoding | None = None) -> Launch:
    """`both` holds the gate's columns, then the up projection's."""
    return _emitting(gate_rows, out, encoding, {"both": both, "GELU": activation == "gelu_tanh"})


def convert(x: Tensor, out: Tensor | None, encoding: Encoding | None) -> Launch:
    return _emitting(convert_rows, out, encoding, {"x": x})


def _emitting(
    kernel: Any, out: Tensor | None, encoding: Encoding | None, inputs: dict[str, Any]
) -> Launch:
    target = encoding.codes if encoding else out
    assert target is not None
    grid, tile = _tiling(target, encoding.group if encoding else None)
    return launch(
        kernel,
        grid,
        out=out,
        codes=encoding.codes if encoding else None,
        scales=encoding.scales if encoding else None,
        static_scale=encoding.static_scale if encoding else None,
        bound=encoding.bound if encoding else None,
        **inputs,
        **tile,
    )


def _tiling(out: Tensor, group: int | None) -> tuple[tuple[int], dict[str, int]]:
    rows, width = out.shape
    group = min(group or width, width)
    groups, span = power_of_two(ceil_div(width, group)), power_of_two(group)
    tile_rows = max(1, _SMALLEST_TILE // (groups * span))
    return (ceil_div(rows, tile_rows),), {
        **{"rows": rows, "WIDTH": width, "GROUP": group},
        **{"ROWS": tile_rows, "GROUPS": groups, "SPAN": span},
        "num_warps": min(16, tile_rows * groups * span // 512),
    }


@triton.jit
def _places(
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's rows, groups and columns, and which of their crossings exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    group = tl.arange(0, GROUPS)[None, :, None]
    within = tl.arange(0, SPAN)[None, None, :]
    column = group * GROUP + within
    return row, group, column, (row < rows) & (column < WIDTH) & (within < GROUP)


@triton.jit
def _emit(
    y: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    bound: tl.tensor,
    places: tl.tuple,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write a tile, which is zero where it does not exist, as numbers, as codes or as both."""
    row, group, column, live = places
    if out is not None:
        tl.store(out + row * WIDTH + column, y.to(out.dtype.element_ty), live)
    if codes is not None:
        if static_scale is None:
            scale = scale_for(y, 2, codes.dtype.element_ty, bound)
        else:
            scale = tl.zeros((y.shape[0], y.shape[1], 1), tl.float32) + static_scale
        tl.store(codes + row * WIDTH + column, encode(y, scale, codes.dtype.element_ty), live)
        count = (WIDTH + GROUP - 1) // GROUP
        tl.store(scales + row * count + group, scale, (row < rows) & (group < count))


@triton.jit(do_not_specialize=["rows"])
def gather_rows(
    table: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    ID_STRIDE: tl.constexpr,
    SAMPLED_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row, group, column, live = _places(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    index = tl.load(ids + row * ID_STRIDE, row < rows, 0)
    if sampled is not None:
        carried = tl.load(sampled + (-1 - index) * SAMPLED_STRIDE, index < 0, 0)
        index = tl.where(index < 0, tl.maximum(carried, 0), index)
    y = tl.load(table + index.to(tl.int64) * WIDTH + column, live, 0.0).to(tl.float32)
    if scales is not None:
        exists = (row < rows) & (group * GROUP < WIDTH)
        y *= tl.load(scales + group * SCALE_STRIDE + index, exists, 0.0)
    tl.store(out + row * WIDTH + column, (y * factor).to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["rows"])
def add_norm_rows(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    bound: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    places = _places(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    row, _, column, live = places
    y = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + row * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(total + row * WIDTH + column, y, live)
    squares = tl.sum(tl.sum(y * y, 2, keep_dims=True), 1, keep_dims=True)
    y *= tl.rsqrt(squares / WIDTH + eps) * tl.load(weight + column, column < WIDTH, 0.0)
    _emit(y, out, codes, scales, static_scale, bound, places, rows, WIDTH, GROUP)


@triton.jit(do_not_specialize=["rows"])
def gate_rows(
    both: tl.tensor,
    GELU: tl.constexpr,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    bound: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    places = _places(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    row, _, column, live = places
    x = tl.load(both + row * (2 * WIDTH) + column, live, 0.0).to(tl.float32)
    up = tl.load(both + row * (2 * WIDTH) + WIDTH + column, live, 0.0).to(tl.float32)
    # Both are x times a sigmoid, since (1 + tanh(u)) / 2 is the sigmoid of 2u.
    opening = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    y = x / (1 + tl.exp(-opening)) * up
    _emit(y, out, codes, scales, static_scale, bound, places, rows, WIDTH, GROUP)


@triton.jit(do_not_specialize=["rows"])
def convert_rows(
    x: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    bound: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    places = _places(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    row, _, column, live = places
    y = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    _emit(y, out, codes, scales, static_scale, bound, places, rows, WIDTH, GROUP)
