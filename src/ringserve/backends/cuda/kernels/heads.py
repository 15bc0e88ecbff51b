"""The matmul in which each head has a matrix of its own."""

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

_TILE_OUTPUTS = 64


def multiply(x: Tensor, weight: Tensor, out: Tensor) -> Launch:
    """As `Operators.head_linear`. `weight` is [heads, outputs, inputs]."""
    heads, outputs, inputs = weight.shape
    kept, tile = x.shape[1] // heads - inputs, 16 if len(x) <= 16 else 64
    return launch(
        head_matmul,
        (ceil_div(len(x), tile), ceil_div(outputs, _TILE_OUTPUTS), heads),
        x=x,
        weight=weight,
        out=out,
        tokens=len(x),
        HEADS=heads,
        OUTPUTS=outputs,
        INPUTS=inputs,
        KEPT=kept,
        KEPT_SPAN=power_of_two(kept),
        TILE_TOKENS=tile,
        TILE_OUTPUTS=_TILE_OUTPUTS,
        DEPTH=128 // weight.element_size(),
    )


@triton.jit(do_not_specialize=["tokens"])
def head_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KEPT: tl.constexpr,
    KEPT_SPAN: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    # The tile is [outputs, tokens], as in the other matmuls.
    token = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[None, :]
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    head, live, exists = tl.program_id(2), token < tokens, output < OUTPUTS
    sources = x + (token * HEADS + head) * (KEPT + INPUTS)
    targets = out + (token * HEADS + head) * (KEPT + OUTPUTS)
    total = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = weight + (head * OUTPUTS + output) * INPUTS + k[None, :]
        a = tl.load(left, exists & (k[None, :] < INPUTS), 0.0)
        b = tl.load(sources + KEPT + k[:, None], live & (k[:, None] < INPUTS), 0.0)
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
    tl.store(targets + KEPT + output, total.to(out.dtype.element_ty), exists & live)
    if tl.program_id(1) == 0:
        d = tl.arange(0, KEPT_SPAN)[:, None]
        copies = live & (d < KEPT)
        tl.store(targets + d, tl.load(sources + d, copies).to(out.dtype.element_ty), copies)
