"""What every GEMM kernel does to a tile: find it, and apply its scales."""

import triton
import triton.language as tl


@triton.jit
def corner(tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr, band: tl.tensor) -> tl.tensor:
    """The row and column of tile number `tile`. Tiles go down a `band` of rows, then across, to keep operands in L2."""
    top = tile // (band * COLUMN_TILES) * band
    height = tl.minimum(row_tiles - top, band)
    inside = tile % (band * COLUMN_TILES)
    return top + inside % height, inside // height


@triton.jit
def finish(
    acc: tl.tensor, row_scale: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, first: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """Apply both operands' scales and the bias to an accumulator whose columns start at `first`."""
    column = first + tl.arange(0, acc.shape[1])
    y = acc.to(tl.float32)
    if weight_scales is not None:
        y = y * row_scale[:, None] * tl.load(weight_scales + column, mask=column < N, other=0.0)[None, :]
    if bias is not None:
        y += tl.load(bias + column, mask=column < N, other=0.0)[None, :]
    return y


@triton.jit
def rescale(acc: tl.tensor, row_ratio: tl.tensor, column_ratio: tl.tensor) -> tl.tensor:
    """Bring a side product's accumulator into the main product's units."""
    y = acc.to(tl.float32) * row_ratio[:, None] * column_ratio[None, :]
    return tl.floor(y + 0.5).to(tl.int32) if acc.dtype == tl.int32 else y
