"""The inner loop of a matmul with int4 or FP4 weights, which are widened in registers."""

import triton
import triton.language as tl

from ringserve.backends import protocol
from ringserve.backends.cuda import weights

_HALF_RUN = tl.constexpr(weights.PACKED_RUN // 2)
_MIDPOINT = tl.constexpr(protocol.INT4_MIDPOINT)


@triton.jit
def four_bit_sums(
    x: tl.tensor,  # the addresses of its rows, [1, tokens]
    live: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    input_order: tl.tensor,
    expert: tl.tensor,
    output: tl.tensor,  # [outputs, 1]
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    CODES: tl.constexpr,
) -> tl.tensor:
    """A tile [outputs, tokens]. Weights are scaled first, so groups of 16 need no shallow dot."""
    exists, k = output < OUTPUTS, tl.arange(0, _HALF_RUN)
    groups: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    first_scale = expert * groups * OUTPUTS + output
    total = tl.zeros((output.shape[0], x.shape[1]), tl.float32)
    for run in range(0, COLUMNS, 2 * _HALF_RUN):
        place = (expert * OUTPUTS + output) * (COLUMNS // 2) + run // 2
        pairs = tl.load(weight + place + k[None, :], exists, 0)
        for half in tl.static_range(2):
            first = run + half * _HALF_RUN
            codes = (pairs >> 4 * half) & 15
            if CODES == "fp4":
                values = _fp4_values(codes)
            elif zero_points is None:
                values = _offset_float(codes) - (8388608.0 + _MIDPOINT)
            else:
                zeros = _of_columns(zero_points + first_scale, exists, first, OUTPUTS, GROUP)
                values = _offset_float(codes) - _offset_float(zeros)
            values *= _of_columns(scales + first_scale, exists, first, OUTPUTS, GROUP)
            index = first + k[:, None]
            if input_order is None:
                b = tl.load(x + index, live & (index < INPUTS), 0.0)
            else:
                index = tl.load(input_order + expert * COLUMNS + index)
                b = tl.load(x + index, live & (index >= 0), 0.0)
            total = tl.dot(values.to(b.dtype), b, total, input_precision="ieee")
    return total


@triton.jit
def _of_columns(
    by_group: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Each column's entry of a table [groups, outputs], for half a run. Each is loaded once."""
    span: tl.constexpr = GROUP & -GROUP  # columns that are sure to share a group
    if span >= _HALF_RUN:
        entries = tl.load(by_group + first // GROUP * OUTPUTS, exists, 0)
    else:
        group = (first + tl.arange(0, _HALF_RUN // span)[None, :] * span) // GROUP
        few = tl.load(by_group + group * OUTPUTS, exists, 0)
        spread = tl.broadcast_to(few[:, :, None], (few.shape[0], few.shape[1], span))
        entries = tl.reshape(spread, (few.shape[0], _HALF_RUN))
    return entries


@triton.jit
def _offset_float(codes: tl.tensor) -> tl.tensor:
    """2^23 plus each code. A conversion from an integer would run at a quarter of the rate."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _fp4_values(codes: tl.tensor) -> tl.tensor:
    # In float16's places the same bits are worth 2^-14 as much, the subnormal 0.5 included.
    bits = codes.to(tl.uint16)
    bits = (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.uint16)
    return (bits.to(tl.float16, bitcast=True) * 16384.0).to(tl.float32)
