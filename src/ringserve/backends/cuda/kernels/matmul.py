"""The matmul for what cuBLAS lacks: block scales, int8 groups and FP8 weights alone."""

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.kernels.launch import Launch, ceil_div, launch
from ringserve.backends.cuda.kernels.numbers import widen
from ringserve.backends.cuda.weights import DeviceMatrix

_DEEPEST_TILE = 128  # bytes of a row; Hopper's FP8 sums lose bits if they run on for longer


def matmul(
    x: Tensor, x_scales: Tensor | None, weight: DeviceMatrix, out: Tensor, shared_memory: int
) -> Launch:
    """out = x @ weight.T + bias. If x is codes, `x_scales` is [tokens, groups]."""
    tokens, (outputs, inputs) = len(x), weight.values.shape
    depth = _DEEPEST_TILE // x.element_size()
    if weight.group < inputs:
        depth = min(depth, weight.group & -weight.group)  # no tile crosses a group's edge
    tile_tokens = 16 if tokens <= 16 else 64 if tokens <= 64 else 128
    tile_outputs = 128 if tile_tokens == 128 else 64
    stage = _DEEPEST_TILE * (tile_tokens + tile_outputs)
    return launch(
        scaled_matmul,
        (ceil_div(tokens, tile_tokens), ceil_div(outputs, tile_outputs)),
        x=x,
        x_scales=x_scales,
        weight=weight.values,
        weight_scales=weight.scales,
        bias=weight.bias,
        out=out,
        tokens=tokens,
        OUTPUTS=outputs,
        INPUTS=inputs,
        GROUP=weight.group,
        TILE_TOKENS=tile_tokens,
        TILE_OUTPUTS=tile_outputs,
        DEPTH=depth,
        num_warps=tile_outputs // 16,
        # A few tokens are bound by memory, so they keep more tiles of weights on their way.
        num_stages=min(6 if tile_tokens == 16 else 3, shared_memory // stage - 1),
    )


@triton.jit(do_not_specialize=["tokens"])
def scaled_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The tile is [outputs, tokens]: wgmma needs 64 rows on its left, and a decode step has fewer.
    token = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[None, :]
    output = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    total = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = weight + output * INPUTS + k[None, :]
        right = x + token * INPUTS + k[:, None]
        a = tl.load(left, (output < OUTPUTS) & (k[None, :] < INPUTS), 0.0)
        b = tl.load(right, (token < tokens) & (k[:, None] < INPUTS), 0.0)
        if x_scales is None:
            part = tl.dot(widen(a, b.dtype), b, input_precision="ieee")
        elif a.dtype == tl.uint8 or DEPTH < 32:  # the GPU has no 8-bit product for these
            part = tl.dot(widen(a, tl.float16), widen(b, tl.float16))
        else:
            part = tl.dot(a, b).to(tl.float32)
        group = first // GROUP
        if weight_scales is not None:
            part *= tl.load(weight_scales + group * OUTPUTS + output, output < OUTPUTS, 0.0)
        if x_scales is not None:
            groups = (INPUTS + GROUP - 1) // GROUP
            part *= tl.load(x_scales + token * groups + group, token < tokens, 0.0)
        total += part
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
    live = (output < OUTPUTS) & (token < tokens)
    tl.store(out + token * OUTPUTS + output, total.to(out.dtype.element_ty), live)
