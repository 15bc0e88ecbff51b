"""Kernels over whole rows of activations: gather, add, add-norm, the gated activation, quantising.

A tile is [rows, groups, numbers of a group], so that a kernel can quantise its result for the
next matmul, by token or by group, while it is still in registers.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.kernels.launch import (
    Launch,
    ceil_div,
    launch,
    power_of_two,
    wait_for_previous_kernel,
)
from ringserve.backends.cuda.kernels.numbers import encode, scale_for
from ringserve.backends.protocol import Activation, ClampedSwiglu

_SMALLEST_TILE = 2048  # numbers; narrow rows share a program


@dataclass(frozen=True)
class Encoding:
    """Where activations go as 8-bit codes, and under which scales."""

    codes: Tensor  # [rows, width]: int8 or FP8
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
    vocabulary: range | None = None,
) -> Launch:
    """out[r] = table[ids[r]] * factor, where `scales` is [groups, ids].

    The placeholder id ~i stands for the token sampled[i]. If the table has only a rank's part of
    the `vocabulary`, the row after that part stands for every other token.
    """
    vocabulary = vocabulary or range(len(table))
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
        FIRST_ID=0 if sampled is None else vocabulary.start,
        NUM_IDS=0 if sampled is None else len(vocabulary),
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
    return _quantizing(add_norm_rows, out, encoding, inputs)


def add(x: Tensor, y: Tensor, factor: float, out: Tensor) -> Launch:
    grid, tile = _tiling(out, None)
    return launch(add_rows, grid, x=x, y=y, factor=float(factor), out=out, **tile)


def gate(
    gates: Tensor,
    ups: Tensor,
    activation: Activation | ClampedSwiglu,
    out: Tensor,
    encoding: Encoding | None = None,
) -> Launch:
    inputs: dict[str, Any] = {"gates": gates, "ups": ups, "alpha": 1.0, "limit": None}
    inputs |= {"GATE_STRIDE": gates.stride(0), "UP_STRIDE": ups.stride(0)}
    if isinstance(activation, ClampedSwiglu):
        inputs |= {"alpha": float(activation.alpha), "limit": float(activation.limit)}
    kind = {"GELU": activation == "gelu_tanh", "SIGMOID": activation == "sigmoid"}
    return _quantizing(gate_rows, out, encoding, inputs | kind)


def convert(x: Tensor, out: Tensor | None, encoding: Encoding | None) -> Launch:
    return _quantizing(convert_rows, out, encoding, {"x": x})


def _quantizing(
    kernel: Any, out: Tensor | None, encoding: Encoding | None, inputs: dict[str, Any]
) -> Launch:
    target = encoding.codes if encoding else out
    assert target is not None
    grid, tile = _tiling(target, encoding.group if encoding else None)
    names = "codes", "scales", "static_scale", "bound"
    encoded = {name: getattr(encoding, name, None) for name in names}
    return launch(kernel, grid, out=out, **encoded, **inputs, **tile)


def _tiling(out: Tensor, group: int | None) -> tuple[tuple[int], dict[str, int]]:
    rows, width = out.shape
    group = min(group or width, width)
    groups, span = power_of_two(ceil_div(width, group)), power_of_two(group)
    tile_rows = max(1, _SMALLEST_TILE // (groups * span))
    return (ceil_div(rows, tile_rows),), {
        **{"rows": rows, "WIDTH": width, "GROUP": group},
        **{"ROWS": tile_rows, "GROUPS": groups, "SPAN": span},
        "num_warps": min(16, tile_rows * groups * span // 256),
    }


@triton.jit
def _tile_indices(
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's rows, groups and columns, and which of its elements exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    group = tl.arange(0, GROUPS)[None, :, None]
    within = tl.arange(0, SPAN)[None, None, :]
    column = group * GROUP + within
    return row, group, column, (row < rows) & (column < WIDTH) & (within < GROUP)


@triton.jit
def _store_tile(
    y: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    bound: tl.tensor,
    indices: tl.tuple,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write a tile, which is zero where it does not exist, as numbers, as codes or as both."""
    row, group, column, live = indices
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
    FIRST_ID: tl.constexpr,
    NUM_IDS: tl.constexpr,
    ID_STRIDE: tl.constexpr,
    SAMPLED_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, group, column, live = _tile_indices(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    index = tl.load(ids + row * ID_STRIDE, row < rows, 0)
    if sampled is not None:
        token = tl.load(sampled + (-1 - index) * SAMPLED_STRIDE, index < 0, 0)
        own = tl.maximum(token, 0) - FIRST_ID  # a failed sample is -1, and its step is discarded
        index = tl.where(index < 0, tl.where((own >= 0) & (own < NUM_IDS), own, NUM_IDS), index)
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
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    indices = _tile_indices(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    row, _, column, live = indices
    factors = tl.load(weight + column, column < WIDTH, 0.0)  # its latency overlaps with x's
    y = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + row * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(total + row * WIDTH + column, y, live)
    squares = tl.sum(tl.sum(y * y, 2, keep_dims=True), 1, keep_dims=True)
    y *= tl.rsqrt(squares / WIDTH + eps) * factors
    _store_tile(y, out, codes, scales, static_scale, bound, indices, rows, WIDTH, GROUP)


@triton.jit(do_not_specialize=["rows"])
def gate_rows(
    gates: tl.tensor,
    ups: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    GELU: tl.constexpr,
    SIGMOID: tl.constexpr,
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
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    indices = _tile_indices(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    row, _, column, live = indices
    x = tl.load(gates + row * GATE_STRIDE + column, live, 0.0).to(tl.float32)
    up = tl.load(ups + row * UP_STRIDE + column, live, 0.0).to(tl.float32)
    if limit is not None:  # tl.minimum would turn NaN into a number
        x = tl.where(x > limit, limit, x)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
    # GELU too is x times a sigmoid, since (1 + tanh(u)) / 2 is the sigmoid of 2u.
    logit = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x * alpha
    y = (1.0 if SIGMOID else x) / (1 + tl.exp(-logit)) * up
    _store_tile(y, out, codes, scales, static_scale, bound, indices, rows, WIDTH, GROUP)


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
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    indices = _tile_indices(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    row, _, column, live = indices
    y = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    _store_tile(y, out, codes, scales, static_scale, bound, indices, rows, WIDTH, GROUP)


@triton.jit(do_not_specialize=["rows"])
def add_rows(
    x: tl.tensor,
    y: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, _, column, live = _tile_indices(rows, WIDTH, GROUP, ROWS, GROUPS, SPAN)
    total = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    total += tl.load(y + row * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total * factor, live)
