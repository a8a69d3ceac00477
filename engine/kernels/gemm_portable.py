"""The GEMM for any GPU. `gemm.py` launches it."""

import triton
import triton.language as tl

from .casts import dot, narrow
from .gemm_tiles import corner, finish, rescale


@triton.jit(do_not_specialize=["rows"])
def _portable_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    side_x: tl.tensor,
    side_weight: tl.tensor,
    row_ratios: tl.tensor,
    column_ratios: tl.tensor,
    RANK: tl.constexpr,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SWIGLU: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Pointers, not descriptors: without a copy engine Triton turns a descriptor into single-byte loads.
    WIDTH: tl.constexpr = N // 2 if SWIGLU else N
    APART: tl.constexpr = N // 2 if SWIGLU else HALF
    i, j = corner(tl.program_id(0), tl.cdiv(rows, ROWS), COLUMN_TILES, BAND)
    row = (i * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first = j * (HALF if SWIGLU else 2 * HALF)
    column = first + tl.arange(0, HALF)
    depth = tl.arange(0, DEPTH)
    x += (row % rows)[:, None] * K + depth[None, :]
    left_weight = weight + (column % N)[None, :] * K + depth[:, None]
    right_weight = weight + ((column + APART) % N)[None, :] * K + depth[:, None]
    left = tl.zeros((ROWS, HALF), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    right = tl.zeros_like(left)
    if RANK:
        side_x += (row % rows)[:, None] * RANK + depth[None, :]
        side_weight += depth[:, None]
        for k in range(0, RANK, DEPTH):
            block = tl.load(side_x + k)
            left = dot(block, tl.load(side_weight + (column % N)[None, :] * RANK + k), left)
            right = dot(block, tl.load(side_weight + ((column + APART) % N)[None, :] * RANK + k), right)
    if row_ratios is not None:
        row_ratio = tl.load(row_ratios + row % rows)
        left = rescale(left, row_ratio, tl.load(column_ratios + column % N))
        right = rescale(right, row_ratio, tl.load(column_ratios + (column + APART) % N))
    for k in range(0, K, DEPTH):
        block = tl.load(x + k)
        left = dot(block, tl.load(left_weight + k), left)
        right = dot(block, tl.load(right_weight + k), right)

    row_scale = 1.0 if x_scales is None else tl.load(x_scales + row % rows)
    left = finish(left, row_scale, weight_scales, bias, first, N)
    right = finish(right, row_scale, weight_scales, bias, first + APART, N)
    out += row[:, None] * WIDTH + column[None, :]
    live = (row < rows)[:, None]
    if SWIGLU:
        left *= tl.sigmoid(left) * right
    else:
        tl.store(out + HALF, narrow(right, out.dtype.element_ty), mask=live & (column + HALF < WIDTH)[None, :])
    tl.store(out, narrow(left, out.dtype.element_ty), mask=live & (column < WIDTH)[None, :])
