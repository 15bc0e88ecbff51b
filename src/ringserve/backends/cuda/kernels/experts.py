"""Mixture of experts: routing, sorting by expert, and the weighted sum of the experts' outputs.

Pair p is the (p % top_k)-th choice of token p // top_k. No size depends on the routing and there
are no atomics, so the launches fit in a graph, and a token's experts are summed in a fixed order.
"""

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
from ringserve.backends.cuda.kernels.numbers import INFINITY
from ringserve.backends.protocol import Router

_ROUTED_LOGITS = 512  # by one program
_SORTED_AT_ONCE = tl.constexpr(1024)
_SUM_TILE = 1024


def route(
    logits: Tensor, router: Router, num_tokens: Tensor, ids: Tensor, weights: Tensor
) -> Launch:
    """`ids` and `weights` are [rows, top_k]. Rows from `num_tokens[0]` on get the id -1."""
    rows, experts = logits.shape
    span = power_of_two(experts)
    tile_rows = max(1, _ROUTED_LOGITS // span)
    return launch(
        select_experts,
        (ceil_div(rows, tile_rows),),
        logits=logits,
        selection_bias=router.selection_bias,
        expert_scales=router.expert_scales,
        num_tokens=num_tokens,
        ids=ids,
        weights=weights,
        rows=rows,
        EXPERTS=experts,
        TOP_K=router.top_k,
        SOFTMAX=router.scoring == "softmax",
        RENORMALIZE=router.renormalize,
        GROUPS=router.num_groups,
        TOP_GROUPS=router.top_groups,
        GROUP_EXPERTS=router.group_experts,
        ROWS=tile_rows,
        SPAN=span,
        TOP_SPAN=power_of_two(router.top_k),
    )


def sort(ids: Tensor, order: Tensor, offsets: Tensor) -> Launch:
    """List expert e's pairs in order[offsets[e] : offsets[e + 1]]."""
    return launch(
        sort_by_expert, (len(offsets),), ids=ids, order=order, offsets=offsets, pairs=ids.numel()
    )


def combine(outputs: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Launch:
    rows, width = out.shape
    span = min(_SUM_TILE, power_of_two(width))
    return launch(
        sum_experts,
        (ceil_div(rows, _SUM_TILE // span), ceil_div(width, span)),
        outputs=outputs,
        ids=ids,
        weights=weights,
        out=out,
        rows=rows,
        WIDTH=width,
        TOP_K=ids.shape[1],
        ROWS=_SUM_TILE // span,
        SPAN=span,
    )


@triton.jit
def _best(keys: tl.tensor, allowed: tl.tensor, e: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each row's largest allowed key, and the lowest index that has it."""
    largest = tl.max(tl.where(allowed, keys, -INFINITY), 1, keep_dims=True)
    matches = allowed & (keys == largest)
    return largest, tl.min(tl.where(matches, e, e.shape[1]), 1, keep_dims=True)


@triton.jit
def _in_top_groups(
    keys: tl.tensor,
    e: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_EXPERTS: tl.constexpr,
) -> tl.tensor:
    """Whether each expert is in one of the groups whose one or two best keys sum highest."""
    group = e // (EXPERTS // GROUPS)
    group_keys = tl.zeros_like(keys)
    for number in range(GROUPS):
        first, index = _best(keys, group == number, e)
        second = _best(keys, (group == number) & (e != index), e)[0]
        total = first if GROUP_EXPERTS == 1 or GROUPS == EXPERTS else first + second
        group_keys = tl.where(group == number, total, group_keys)
    chosen = tl.zeros(keys.shape, tl.int1)
    for _ in range(TOP_GROUPS):
        index = _best(group_keys, (e < EXPERTS) & ~chosen, e)[1]
        chosen |= group == index // (EXPERTS // GROUPS)
    return chosen


@triton.jit(do_not_specialize=["rows"])
def select_experts(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    num_tokens: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    TOP_SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    e, k = tl.arange(0, SPAN)[None, :], tl.arange(0, TOP_SPAN)[None, :]
    real = row < tl.load(num_tokens)
    x = tl.load(logits + row * EXPERTS + e, real & (e < EXPERTS), 0.0)
    if SOFTMAX:
        x = tl.where(e < EXPERTS, x, -INFINITY)
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = 1 / (1 + tl.exp(-x))
    # A broken token must still name real experts. Its weights stay NaN, so that it fails alone.
    keys = tl.where(scores == scores, scores, 0.0)
    if selection_bias is not None:
        keys += tl.load(selection_bias + e, e < EXPERTS, 0.0)
    allowed = tl.broadcast_to(e < EXPERTS, (ROWS, SPAN))
    if GROUPS > 1:
        allowed &= _in_top_groups(keys, e, EXPERTS, GROUPS, TOP_GROUPS, GROUP_EXPERTS)

    chosen, shares = tl.zeros((ROWS, TOP_SPAN), tl.int32), tl.zeros((ROWS, TOP_SPAN), tl.float32)
    for number in range(TOP_K):
        index = tl.minimum(_best(keys, allowed, e)[1], EXPERTS - 1)
        allowed &= e != index
        score = tl.sum(tl.where(e == index, scores, 0.0), 1, keep_dims=True)
        chosen, shares = tl.where(k == number, index, chosen), tl.where(k == number, score, shares)
    if RENORMALIZE:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    live = (row < rows) & (k < TOP_K)
    tl.store(ids + row * TOP_K + k, tl.where(real, chosen, -1), live)
    tl.store(weights + row * TOP_K + k, shares * tl.load(expert_scales + chosen), live)


@triton.jit(do_not_specialize=["pairs"])
def sort_by_expert(
    ids: tl.tensor, order: tl.tensor, offsets: tl.tensor, pairs: tl.tensor, PDL: tl.constexpr
) -> None:
    """A counting sort, with a program for each expert and one more for the last offset."""
    wait_for_previous_kernel(PDL)
    expert, offset = tl.program_id(0), 0
    for first in range(0, pairs, _SORTED_AT_ONCE):
        pair = first + tl.arange(0, _SORTED_AT_ONCE)
        chosen = tl.load(ids + pair, pair < pairs, -1)
        offset += tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32), 0)
    tl.store(offsets + expert, offset)
    for first in range(0, pairs, _SORTED_AT_ONCE):
        pair = first + tl.arange(0, _SORTED_AT_ONCE)
        own = tl.load(ids + pair, pair < pairs, -1) == expert
        tl.store(order + offset + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        offset += tl.sum(own.to(tl.int32), 0)


@triton.jit(do_not_specialize=["rows"])
def sum_experts(
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    real = tl.load(ids + row * TOP_K, row < rows, -1) >= 0
    total = tl.zeros((ROWS, SPAN), tl.float32)
    for number in tl.static_range(TOP_K):
        pair = row * TOP_K + number
        y = tl.load(outputs + pair * WIDTH + column, real & (column < WIDTH), 0.0)
        total += y.to(tl.float32) * tl.load(weights + pair, real, 0.0)
    live = (row < rows) & (column < WIDTH)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), live)
