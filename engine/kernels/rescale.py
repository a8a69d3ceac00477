"""The pass that finishes torch's NVFP4 GEMM, in place. Its reference is `ops.gemm.rescale`."""

import triton
import triton.language as tl
from torch import Tensor

from ..ops.formats import Operand
from .casts import dot, narrow
from .launch import launch

ROWS, COLUMNS, DEPTH = tl.constexpr(64), tl.constexpr(128), tl.constexpr(32)


@triton.jit(do_not_specialize=["rows"])
def _rescale(
    sums: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    rows: int,
    N: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), (N + COLUMNS - 1) // COLUMNS
    row = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_row, has_column = row < rows, column < N
    y = tl.load(sums + row * N + column, mask=has_row & has_column).to(tl.float32)
    y = y * tl.load(row_scales + row, mask=has_row) * tl.load(column_scales + column, mask=has_column)
    if down is not None:
        rank = tl.arange(0, DEPTH)
        for start in range(0, RANK, DEPTH):
            a = tl.load(down + row * RANK + start + rank[None, :], mask=has_row)
            y = dot(a, tl.load(up + column * RANK + start + rank[:, None], mask=has_column), y)
    if bias is not None:
        y += tl.load(bias + column, mask=has_column)
    tl.store(sums + row * N + column, narrow(y, sums.dtype.element_ty), mask=has_row & has_column)


def rescale(
    sums: Tensor, x: Operand, weight: Operand, bias: Tensor | None, side: tuple[Operand, Operand] | None
) -> Tensor:
    rows, n = sums.shape
    down, up, rank = (side[0].values, side[1].values, side[0].width) if side else (None, None, 0)
    grid = (triton.cdiv(rows, ROWS.value) * triton.cdiv(n, COLUMNS.value),)
    launch(_rescale, grid, sums, x.scales, weight.scales, bias, down, up, rows, n, rank, num_warps=8)
    return sums
