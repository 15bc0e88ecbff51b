"""Number formats inside kernels.

A pointer's type names its format. FP8 is float8e4nv where the GPU converts it (sm_89 and later).
Elsewhere it is uint8, and is converted here bit by bit.
"""

import triton
import triton.language as tl

from ringserve.backends import protocol

FP8_MAX = tl.constexpr(protocol.FP8_MAX)
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet stays a number
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def scale_for(
    x: tl.tensor, AXIS: tl.constexpr, FORMAT: tl.constexpr, bound: tl.tensor
) -> tl.tensor:
    """The scale that takes the largest magnitude along an axis to the format's largest code."""
    # tl.max skips NaN, which would let a broken activation pass for a number.
    largest = tl.max(tl.where(x == x, tl.abs(x), INFINITY), AXIS, keep_dims=True)
    if bound is not None:
        largest = tl.minimum(largest, bound)
    top = tl.full(largest.shape, 127.0 if tl.int8 == FORMAT else FP8_MAX, tl.float32)
    return tl.maximum(tl.div_rn(largest, top), tl.full(largest.shape, _SMALLEST_NORMAL, tl.float32))


@triton.jit
def _divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x times the reciprocal, corrected by the remainder (Markstein), without `div_rn`'s branch."""
    zeros = tl.zeros_like(x)
    inverse = zeros + tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    rough = x * inverse
    corrected = tl.fma(tl.fma(rough, zeros + scale, -x), -inverse, rough)  # keeps zero's sign
    return tl.where(tl.abs(rough) < INFINITY, corrected, rough)


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The int8 or FP8 code nearest to x / scale, and the even one at a tie."""
    x = _divide(x, scale)
    if tl.int8 == FORMAT:
        # The sum's last bit is worth 1, so the addition does the rounding.
        codes = (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    elif tl.float8e4nv == FORMAT:
        codes = x  # the hardware's conversion rounds to even, saturates, and keeps NaN
    else:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) - 0x46800000  # in units of 2^-9
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal) | sign, 0x7F)
    return codes.to(FORMAT)


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Stored numbers as DTYPE, without their scales. It is exact for every 8-bit code."""
    if x.dtype == tl.uint8:
        # In float16's places the same bits are worth 2^-8 as much, subnormals included.
        bits = x.to(tl.uint16)
        bits = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        wide = bits.to(tl.float16, bitcast=True) * 256.0
    elif x.dtype == tl.float8e4nv:
        wide = x.to(tl.float16)
    else:
        wide = x
    if wide.dtype != DTYPE:  # the direct conversions to bfloat16 run at a quarter of the rate
        wide = wide.to(tl.float32)
    return wide.to(DTYPE)


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap). The interpreter has no libdevice, and so no tanh."""
    return cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)
