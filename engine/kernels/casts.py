"""Casts and dots that give the same numbers on a GPU and in Triton's interpreter.

The interpreter truncates to bf16, mishandles FP8 carries and subnormals, multiplies bf16 as integers, and
rounds an FMA twice.
"""

import triton
import triton.language as tl

from ..ops import formats

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FP8_MAX = tl.constexpr(formats.FP8_MAX)
INT8_MAX = tl.constexpr(formats.INT8_MAX)
TINY = tl.constexpr(formats.TINY)


@triton.jit
def round_even(x: tl.tensor) -> tl.tensor:
    """The nearest int32, for |x| under 2^22: adding 1.5 x 2^23 leaves it in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `dtype`, ties to even. FP8 saturates; integers must be in range."""
    if dtype.is_int():
        y = round_even(x).to(dtype)
    elif INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        y = rounded.to(tl.int16).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        code = tl.where(x == x, tl.where(size < 0.015625, round_even(size * 512.0), normal), 0x7F)
        y = (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8).to(dtype, bitcast=True)
    else:
        y = x.to(dtype)
    return y


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """a @ b + acc, accumulated in int32 for INT8 and in fp32 otherwise."""
    if a.dtype == tl.int8:
        y = tl.dot(a, b, acc, out_dtype=tl.int32)
    elif INTERPRETED:
        y = tl.dot(a.to(tl.float32), b.to(tl.float32), acc)
    else:
        y = tl.dot(a, b, acc)
    return y


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a x b + c in fp32, rounded once."""
    return (a.to(tl.float64) * b + c).to(tl.float32) if INTERPRETED else tl.fma(a, b, c)


@triton.jit
def absmax(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The largest magnitude, at least TINY. Comparing bit patterns keeps a NaN, which `tl.max` would drop."""
    top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis).to(tl.float32, bitcast=True)
    return tl.maximum(top, TINY, propagate_nan=tl.PropagateNan.ALL)
