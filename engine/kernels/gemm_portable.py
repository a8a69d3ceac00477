"""The GEMM for any GPU. `gemm.py` launches it."""

import triton
import triton.language as tl

from .casts import dot, narrow
from .gemm_tiles import corner, finish, rescale


@triton.jit
def _deliver(
    y: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    out: tl.tensor,
    stream: tl.tensor,
    gate: tl.tensor,
    early_rows: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store the first `early_rows` of y in `out`. Add the others, times `gate`, to the residual `stream`."""
    row, column = tl.arange(0, y.shape[0])[:, None], left + tl.arange(0, y.shape[1])[None, :]
    first, place, inside = top.to(tl.int64) * WIDTH, row * WIDTH + column, column < WIDTH
    early = row < early_rows - top
    if gate is not None:
        y *= tl.where(early, 1.0, tl.load(gate + column, mask=inside))
    y = narrow(y, out.dtype.element_ty)
    tl.store(out + first + place, y, mask=early & inside)
    if gate is not None:
        late = ~early & (row < rows - top) & inside
        total = tl.load(stream + first + place, mask=late).to(tl.float32) + y.to(tl.float32)
        tl.store(stream + first + place, narrow(total, y.dtype), mask=late)


@triton.jit(do_not_specialize=["early_rows", "rows", "band"])
def _portable_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stream: tl.tensor,
    gate: tl.tensor,
    early_rows: int,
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
    band: int,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The GEMM, one program a tile.

    A tile is one product: given two that share an operand, Triton would have every warp load all of the weights. Its
    halves are finished one after the other, to stay within the registers.
    """
    WIDTH: tl.constexpr = N // 2 if SWIGLU else N
    STEP: tl.constexpr = HALF if SWIGLU else 2 * HALF
    APART: tl.constexpr = N // 2 if SWIGLU else HALF
    i, j = corner(tl.program_id(0), tl.cdiv(rows, ROWS), COLUMN_TILES, band)
    row, place, depth = i * ROWS + tl.arange(0, ROWS), tl.arange(0, 2 * HALF), tl.arange(0, DEPTH)
    x_row = tl.minimum(row, rows - 1).to(tl.int64)
    weight_row = tl.minimum(j * STEP + place % HALF + place // HALF * APART, N - 1)
    # Pointers, not descriptors: without a copy engine Triton turns a descriptor into single-byte loads.
    acc = tl.zeros((ROWS, 2 * HALF), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    if RANK:
        side_x += x_row[:, None] * RANK + depth[None, :]
        side_weight += weight_row[None, :] * RANK + depth[:, None]
        for k in tl.static_range(0, RANK, DEPTH):  # as a loop, it makes the main one spill on Blackwell
            acc = dot(tl.load(side_x + k), tl.load(side_weight + k), acc)
    if row_ratios is not None:
        acc = rescale(acc, tl.load(row_ratios + x_row), tl.load(column_ratios + weight_row))
    x += x_row[:, None] * K + depth[None, :]
    weight += weight_row[None, :] * K + depth[:, None]
    for k in range(0, K, DEPTH):
        acc = dot(tl.load(x + k), tl.load(weight + k), acc)

    row_scale = 1.0 if x_scales is None else tl.load(x_scales + x_row)
    left, right = tl.split(acc.reshape(ROWS, 2, HALF).permute(0, 2, 1))
    left = finish(left, row_scale, weight_scales, bias, j * STEP, N)
    if SWIGLU:
        left *= tl.sigmoid(left) * finish(right, row_scale, weight_scales, bias, j * STEP + APART, N)
    _deliver(left, i * ROWS, j * STEP, out, stream, gate, early_rows, rows, WIDTH)
    if not SWIGLU:
        right = finish(right, row_scale, weight_scales, bias, j * STEP + APART, N)
        _deliver(right, i * ROWS, j * STEP + APART, out, stream, gate, early_rows, rows, WIDTH)
