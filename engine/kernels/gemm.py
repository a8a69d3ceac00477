"""GEMMs whose epilogue applies both scales, the bias and optionally SwiGLU. Their twin is `gemm.plain`.

A tile is two halves of columns: neighbours, or with SWIGLU a gate and its value, which lie N / 2 apart.

A side product (a LoRA's) is RANK further columns of both operands, with scales of its own. It is summed first, since
FP8 MMAs drop terms that are small beside the accumulator, and is then brought into the main product's units.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..device import Device
from ..formats import Operand
from .casts import INTERPRETED, dot, narrow
from .launch import launch


@dataclass(frozen=True)
class Tiling:
    rows: int
    half: int
    depth_bytes: int
    warps: int
    stages: int
    band: int = 16  # row tiles that sweep the weight together, so that both operands stay in L2
    per_processor: int = 1


HOPPER = Tiling(128, 128, 128, warps=8, stages=3)
# Shallow SwiGLU layers, as in the decoders, spend longer in the epilogue: a tall tile loads half the column scales.
HOPPER_SHALLOW_FP8 = Tiling(256, 64, 128, warps=8, stages=4, band=8)
# Triton waits after every INT8 MMA, so a second program on the same processor fills the gaps.
HOPPER_INT8 = Tiling(128, 64, 128, warps=4, stages=3, per_processor=2)
# A LoRA's down-projection has few columns, and only waits for memory.
HOPPER_NARROW = Tiling(128, 64, 128, warps=8, stages=5)
PORTABLE = Tiling(128, 64, 64, warps=4, stages=3)  # fits 64 KB of shared memory


@triton.jit
def _corner(tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr, BAND: tl.constexpr) -> tl.tensor:
    top = tile // (BAND * COLUMN_TILES) * BAND
    height = tl.minimum(row_tiles - top, BAND)
    inside = tile % (BAND * COLUMN_TILES)
    return top + inside % height, inside // height


@triton.jit
def _finish(
    acc: tl.tensor, row_scale: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, first: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, acc.shape[1])
    y = acc.to(tl.float32)
    if weight_scales is not None:
        y = y * row_scale[:, None] * tl.load(weight_scales + column, mask=column < N, other=0.0)[None, :]
    if bias is not None:
        y += tl.load(bias + column, mask=column < N, other=0.0)[None, :]
    return y


@triton.jit
def _rescale(acc: tl.tensor, row_ratio: tl.tensor, column_ratio: tl.tensor) -> tl.tensor:
    y = acc.to(tl.float32) * row_ratio[:, None] * column_ratio[None, :]
    return tl.floor(y + 0.5).to(tl.int32) if acc.dtype == tl.int32 else y


@triton.jit
def _hopper_silu(x: tl.tensor) -> tl.tensor:
    """SiLU from one hardware tanh, good to 2^-11. The tensor cores idle during an epilogue, so its length counts."""
    half = 0.5 * x
    if INTERPRETED:
        tanh = 2.0 * tl.sigmoid(x) - 1.0
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    return half + half * tanh


@triton.jit
def _store_tile(
    acc: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    out: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    SWIGLU: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = out.block_shape[0]
    HALF: tl.constexpr = out.block_shape[1]
    STEP: tl.constexpr = HALF if SWIGLU else 2 * HALF
    row = i * ROWS + tl.arange(0, ROWS)
    row_scale = 1.0 if x_scales is None else tl.load(x_scales + row, mask=row < rows, other=0.0)
    left, right = tl.split(acc.reshape(ROWS, 2, HALF).permute(0, 2, 1))
    left = _finish(left, row_scale, weight_scales, bias, j * STEP, N)
    if SWIGLU:
        right = _finish(right, row_scale, weight_scales, bias, j * STEP + N // 2, N)
        out.store([i * ROWS, j * STEP], narrow(_hopper_silu(left) * right, out.dtype))
    else:
        out.store([i * ROWS, j * STEP], narrow(left, out.dtype))
        right = _finish(right, row_scale, weight_scales, bias, j * STEP + HALF, N)
        out.store([i * ROWS, j * STEP + HALF], narrow(right, out.dtype))


@triton.jit(do_not_specialize=["rows"])
def _persistent_matmul(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SWIGLU: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    BAND: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.block_shape[0]
    DEPTH: tl.constexpr = x.block_shape[1]
    HALF: tl.constexpr = out.block_shape[1]
    STEP: tl.constexpr = HALF if SWIGLU else 2 * HALF
    row_tiles = tl.cdiv(rows, ROWS)
    # The epilogue counts tiles by itself. Sharing the loop's counter would stop the next tile's loads from starting.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=FLATTEN):
        i, j = _corner(tile, row_tiles, COLUMN_TILES, BAND)
        acc = tl.zeros((ROWS, 2 * HALF), tl.int32 if x.dtype == tl.int8 else tl.float32)
        for k in range(0, K, DEPTH):
            w = weight.load([0, j * STEP, k]).reshape(2 * HALF, DEPTH) if SWIGLU else weight.load([j * STEP, k])
            acc = dot(x.load([i * ROWS, k]), w.T, acc)

        finished += tl.num_programs(0)
        i, j = _corner(finished, row_tiles, COLUMN_TILES, BAND)
        _store_tile(acc, i, j, out, x_scales, weight_scales, bias, rows, N, SWIGLU)


@triton.jit
def _cleared(acc: tl.tensor) -> tl.tensor:
    """Zeros that are written where they are asked for. The compiler would turn a constant into a select."""
    if INTERPRETED:
        zeros = tl.zeros_like(acc)
    else:
        zeros = tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r,r", [acc], acc.dtype, False, 1)
    return zeros


@triton.jit
def _tile_ratios(
    tile: tl.tensor,
    row_ratios: tl.tensor,
    column_ratios: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    SWIGLU: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    BAND: tl.constexpr,
) -> tl.tensor:
    row_tiles = tl.cdiv(rows, ROWS)
    i, j = _corner(tl.minimum(tile, row_tiles * COLUMN_TILES - 1), row_tiles, COLUMN_TILES, BAND)
    row, place = i * ROWS + tl.arange(0, ROWS), tl.arange(0, 2 * HALF)
    column = j * HALF + place % HALF + place // HALF * (N // 2) if SWIGLU else j * 2 * HALF + place
    return tl.load(row_ratios + row, mask=row < rows), tl.load(column_ratios + column, mask=column < N)


@triton.jit(do_not_specialize=["rows"])
def _persistent_sum(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    side_x: tl.tensor_descriptor,
    side_weight: tl.tensor_descriptor,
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
) -> None:
    """`_persistent_matmul` with a side product. One loop runs over tiles and depth, so loads never stop at a seam.

    It is flattened by hand: Triton would reset a rescaled accumulator by a select, which serialises the MMAs.
    """
    ROWS: tl.constexpr = x.block_shape[0]
    DEPTH: tl.constexpr = x.block_shape[1]
    HALF: tl.constexpr = out.block_shape[1]
    STEP: tl.constexpr = HALF if SWIGLU else 2 * HALF
    STEPS: tl.constexpr = (RANK + K + DEPTH - 1) // DEPTH
    row_tiles = tl.cdiv(rows, ROWS)
    loading, summing = tl.program_id(0) - tl.num_programs(0), tl.program_id(0)
    i, j, step = 0, 0, -1
    acc = tl.zeros((ROWS, 2 * HALF), tl.int32 if x.dtype == tl.int8 else tl.float32)
    if row_ratios is not None:
        ratios = _tile_ratios(summing, row_ratios, column_ratios, rows, N, SWIGLU, ROWS, HALF, COLUMN_TILES, BAND)
    for _ in range(tl.cdiv(row_tiles * COLUMN_TILES - summing, tl.num_programs(0)) * STEPS):
        step = tl.where(step == STEPS - 1, 0, step + 1)
        if step == 0:
            loading += tl.num_programs(0)
            i, j = _corner(loading, row_tiles, COLUMN_TILES, BAND)
        a, b = x, weight
        if step * DEPTH < RANK:
            a, b = side_x, side_weight
        k = step * DEPTH - tl.where(step * DEPTH < RANK, 0, RANK)
        w = b.load([0, j * STEP, k]).reshape(2 * HALF, DEPTH) if SWIGLU else b.load([j * STEP, k])
        acc = dot(a.load([i * ROWS, k]), w.T, acc)

        # One branch for both ends: Triton waits for the MMAs only in the first branch that reads their result.
        if step == STEPS - 1 or (row_ratios is not None and step == RANK // DEPTH - 1):
            if row_ratios is None or step == STEPS - 1:
                down, across = _corner(summing, row_tiles, COLUMN_TILES, BAND)
                _store_tile(acc, down, across, out, x_scales, weight_scales, bias, rows, N, SWIGLU)
                summing += tl.num_programs(0)
                acc = _cleared(acc)
            else:
                acc = _rescale(acc, *ratios)
                ahead = summing + tl.num_programs(0)  # fetched a tile early, so that nothing waits for them
                ratios = _tile_ratios(ahead, row_ratios, column_ratios, rows, N, SWIGLU, ROWS, HALF, COLUMN_TILES, BAND)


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
    i, j = _corner(tl.program_id(0), tl.cdiv(rows, ROWS), COLUMN_TILES, BAND)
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
        left = _rescale(left, row_ratio, tl.load(column_ratios + column % N))
        right = _rescale(right, row_ratio, tl.load(column_ratios + (column + APART) % N))
    for k in range(0, K, DEPTH):
        block = tl.load(x + k)
        left = dot(block, tl.load(left_weight + k), left)
        right = dot(block, tl.load(right_weight + k), right)

    row_scale = 1.0 if x_scales is None else tl.load(x_scales + row % rows)
    left = _finish(left, row_scale, weight_scales, bias, first, N)
    right = _finish(right, row_scale, weight_scales, bias, first + APART, N)
    out += row[:, None] * WIDTH + column[None, :]
    live = (row < rows)[:, None]
    if SWIGLU:
        left *= tl.sigmoid(left) * right
    else:
        tl.store(out + HALF, narrow(right, out.dtype.element_ty), mask=live & (column + HALF < WIDTH)[None, :])
    tl.store(out, narrow(left, out.dtype.element_ty), mask=live & (column < WIDTH)[None, :])


def _hopper_tiling(dtype: torch.dtype, n: int, k: int, swiglu: bool) -> Tiling:
    if dtype == torch.int8:
        return HOPPER_INT8
    if n <= 384 and not swiglu:
        return HOPPER_NARROW
    return HOPPER_SHALLOW_FP8 if dtype.itemsize == 1 and swiglu and k <= 2048 else HOPPER


def _scale_ratio(side: Operand, main: Operand) -> Tensor | None:
    return None if side.scales is None or main.scales is None else side.scales / main.scales


def matmul(
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    device: Device,
    *,
    side: tuple[Operand, Operand] | None = None,
    swiglu: bool = False,
) -> Tensor:
    """x @ weight.T + bias for 16-bit or row-scaled 8-bit operands; with `swiglu`, SwiGLU of that.

    The product of the two `side` operands, which have the same format and a multiple of 128 columns, is added.
    """
    (rows, k), n = x.values.shape, len(weight.values)
    if k % 32 or n % 32 or weight.values.shape[1] != k or not x.values.is_contiguous():
        raise ValueError(f"cannot multiply {[rows, k]} by {list(weight.values.shape)}: needs dense multiples of 32")
    hopper = device.capability == 90
    tiling = _hopper_tiling(x.values.dtype, n, k, swiglu) if hopper else PORTABLE
    depth, half = tiling.depth_bytes // x.values.itemsize, tiling.half
    out = x.values.new_empty((rows, n // 2 if swiglu else n), dtype=dtype)
    column_tiles = triton.cdiv(n, 2 * half)
    rest = (x.scales, weight.scales, bias, rows, n, k, swiglu, column_tiles, tiling.band)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    ratios_and_rank = (*map(_scale_ratio, side, (x, weight)), side[0].values.shape[1]) if side else (None, None, 0)
    if not hopper:
        grid = (triton.cdiv(rows, tiling.rows) * column_tiles,)
        tensors = x.values, weight.values, out, *((part.values for part in side) if side else (None, None))
        tile = (tiling.rows, half, depth if k % depth == 0 else 32)
        launch(_portable_matmul, grid, *tensors, *ratios_and_rank, *rest, *tile, **options)
        return out

    def described(a: Operand, b: Operand) -> tuple[TensorDescriptor, TensorDescriptor]:
        halves = (b.values.view(2, n // 2, -1), [2, half, depth]) if swiglu else (b.values, [2 * half, depth])
        return TensorDescriptor.from_tensor(a.values, [tiling.rows, depth]), TensorDescriptor.from_tensor(*halves)

    grid = (device.processors * tiling.per_processor,)
    operands = *described(x, weight), TensorDescriptor.from_tensor(out, [tiling.rows, half])
    if side:
        launch(_persistent_sum, grid, *operands, *described(*side), *ratios_and_rank, *rest, **options)
    else:
        launch(_persistent_matmul, grid, *operands, *rest, tiling.per_processor == 1, **options)
    return out
