"""The kernel of `attention/qk_norm_rope.py`. A program takes one token, whose q and k share their sines."""

import triton
import triton.language as tl
from torch import Tensor

from ...engine.kernels.casts import narrow
from ...engine.kernels.launch import launch


@triton.jit
def _normalise_across(
    x: tl.tensor,
    x_stride: int,
    weights: tl.tensor,
    eps: float,
    positions: tl.tensor,
    frequencies: tl.tensor,
    AXES: tl.constexpr,
    PARTS: tl.constexpr,
    PAIRS: tl.constexpr,
    HALF: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    RUN: tl.constexpr = 8 if HALF % 8 == 0 else 1
    column, live = tl.max_contiguous(tl.multiple_of(pair + pair // HALF * HALF, RUN), RUN), pair < PAIRS
    if positions is not None:
        position = tl.zeros((SPAN,), tl.float32)
        for axis in tl.static_range(AXES):
            takes = (PAIRS - 1 - pair) % AXES == AXES - 1 - axis
            position = tl.where(takes, tl.load(positions + token * AXES + axis), position)
        angle = position * tl.load(frequencies + tl.max_contiguous(pair, RUN), mask=live, other=0.0)
        cos, sin = tl.cos(angle), tl.sin(angle)
    for part in tl.static_range(PARTS):
        place, weight = x + token * x_stride + part * 2 * PAIRS + column, weights + part * 2 * PAIRS + column
        first = tl.load(place, mask=live, other=0.0).to(tl.float32)
        second = tl.load(place + HALF, mask=live, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(first * first + second * second) / (2 * PAIRS) + eps)
        first *= scale * tl.load(weight, mask=live, other=0.0)
        second *= scale * tl.load(weight + HALF, mask=live, other=0.0)
        if positions is not None:
            first, second = first * cos - second * sin, second * cos + first * sin
        tl.store(place, narrow(first, x.dtype.element_ty), mask=live)
        tl.store(place + HALF, narrow(second, x.dtype.element_ty), mask=live)


def normalise(x: Tensor, weights: Tensor, eps: float, positions: Tensor | None, frequencies: Tensor | None) -> None:
    tokens, parts, heads, size = x.shape
    if not x[:1].is_contiguous():
        raise ValueError(f"each row's parts and heads must lie together, not at strides {x.stride()}")
    pairs = heads * size // 2
    span = triton.next_power_of_2(pairs)
    axes = 0 if positions is None else positions.shape[1]
    arguments = (x, x.stride(0), weights, eps, positions, frequencies, axes, parts, pairs, size // 2, span)
    launch(_normalise_across, (tokens,), *arguments, num_warps=min(max(span // 256, 1), 8))
