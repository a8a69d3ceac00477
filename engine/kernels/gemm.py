"""GEMMs whose epilogue applies both scales, the bias and optionally SwiGLU. Their twin is `gemm.plain`.

A tile is two halves of columns: neighbours, or with SWIGLU a gate and its value, which lie N / 2 apart.

A side product (a LoRA's) is RANK further columns of both operands, with scales of its own. It is summed first, since
FP8 MMAs drop terms that are small beside the accumulator, and is then brought into the main product's units.
"""

from dataclasses import dataclass
from functools import partial

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..device import Device
from ..formats import Operand
from ..rows import Residual
from .gemm_hopper import _persistent_matmul, _persistent_sum
from .gemm_portable import _portable_matmul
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
HOPPER_DEEP_16_BIT = Tiling(128, 128, 128, warps=8, stages=3, band=8)  # its rows take twice the room in L2
# Shallow SwiGLU layers, as in the decoders, spend longer in the epilogue: a tall tile loads half the column scales.
HOPPER_SHALLOW_FP8 = Tiling(256, 64, 128, warps=8, stages=4, band=8)
# Triton waits after every INT8 MMA, so a second program on the same processor fills the gaps.
HOPPER_INT8 = Tiling(128, 64, 128, warps=4, stages=3, per_processor=2)
# A LoRA's down-projection has few columns, and only waits for memory.
HOPPER_NARROW = Tiling(128, 64, 128, warps=8, stages=5)
HOPPER_FEW_ROWS = Tiling(64, 32, 128, warps=4, stages=8)
PORTABLE = Tiling(128, 64, 64, warps=4, stages=3)  # fits 64 KB of shared memory


def _hopper_tiling(dtype: torch.dtype, n: int, k: int, swiglu: bool, few_rows: bool) -> Tiling:
    if few_rows:
        return HOPPER_FEW_ROWS
    if dtype == torch.int8:
        return HOPPER_INT8
    if n <= 384 and not swiglu:
        return HOPPER_NARROW
    if dtype.itemsize == 2:
        return HOPPER_DEEP_16_BIT if k > 4096 else HOPPER
    return HOPPER_SHALLOW_FP8 if swiglu and k <= 2048 else HOPPER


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
    few_rows: bool = False,
    onto: Residual | None = None,
) -> Tensor:
    """x @ weight.T + bias for 16-bit or row-scaled 8-bit operands; with `swiglu`, SwiGLU of that.

    The product of the two `side` operands, which have the same format and a multiple of 128 columns, is added.
    On Hopper, the result can go `onto` a residual stream. Only the first rows, which that leaves out, are returned.
    """
    (rows, k), n = x.values.shape, len(weight.values)
    if k % 32 or n % 32 or weight.values.shape[1] != k or not x.values.is_contiguous():
        raise ValueError(f"cannot multiply {[rows, k]} by {list(weight.values.shape)}: needs dense multiples of 32")
    hopper = device.capability == 90
    tiling = _hopper_tiling(x.values.dtype, n, k, swiglu, few_rows) if hopper else PORTABLE
    depth, half = tiling.depth_bytes // x.values.itemsize, tiling.half
    if onto:
        out = onto.x.new_zeros((min(rows, onto.start + -onto.start % tiling.rows), n))
    else:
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
    tiled = partial(TensorDescriptor.from_tensor, block_shape=[tiling.rows, half])
    results = (tiled(onto.x), onto.gate, tiled(out) if len(out) else None) if onto else (tiled(out), None, None)
    operands = *described(x, weight), *results, len(out)
    if side:
        launch(_persistent_sum, grid, *operands, *described(*side), *ratios_and_rank, *rest, **options)
    else:
        launch(_persistent_matmul, grid, *operands, *rest, tiling.per_processor == 1, **options)
    return out
