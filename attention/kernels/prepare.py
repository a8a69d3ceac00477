"""Per-head norm, RoPE, block means, rotation and rounding, fused. The twins are `heads.py` and `rounding.py`.

Inputs are strided views [batch, rows, heads, size]. Outputs go head by head (a "lane" is one head of one batch item)
and are padded to whole blocks, so the attention loop copies each block as one contiguous piece.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...engine.kernels.casts import FP8_MAX, INT8_MAX, INTERPRETED, absmax, dot, narrow
from ...engine.kernels.launch import launch
from .. import sol
from ..heads import HeadTransform
from ..rounding import hadamard
from .heads import head_group, load_head, transform_arguments

BLOCK = tl.constexpr(sol.BLOCK)
SURVEY_ROWS = 32 if INTERPRETED else 4  # the interpreter's cost is by the step


class Rounded(NamedTuple):
    values: Tensor  # int8 [lanes, blocks x 64, size]
    scales: Tensor  # fp32, one a row or one a block


@triton.jit
def interleave_keys(x: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns from an MMA accumulator's order to an 8-bit operand's.

    A thread holds pairs of scores but must supply runs of four. With V's keys stored in this order too, the product
    is unchanged and the weights never leave the thread that computed them.
    """
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def _places(ROWS: tl.constexpr, WIDTH: tl.constexpr, SWIZZLED: tl.constexpr) -> tl.tensor:
    """Offsets in a tile. Swizzled, its runs of 16 bytes lie as Hopper's tensor cores read them in shared memory."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    if SWIZZLED:
        column = ((column // 16) ^ (row * WIDTH // 128 % (WIDTH // 16))) * 16 + column % 16
        column = tl.max_contiguous(tl.multiple_of(column, (1, 16)), (1, 16))
    return row * WIDTH + column


@triton.jit(do_not_specialize=["rows"])
def _survey(
    x: tl.tensor,
    batch_stride: tl.int64,
    row_stride: int,
    head_stride: int,
    rows: int,
    eps: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    means: tl.tensor,
    tops: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # Threads spread over heads and channels and walk down the block, so that the sums need no exchange between them.
    block, batch = tl.program_id(0) // (HEADS // GROUP), tl.program_id(1).to(tl.int64)
    first_head = (tl.program_id(0) % (HEADS // GROUP) * GROUP).to(tl.int64)
    piece = tl.arange(0, ROWS * GROUP).to(tl.int64)[:, None]
    x += batch * batch_stride + (first_head + piece % GROUP) * head_stride
    total, top = tl.zeros((GROUP, SIZE), tl.float32), tl.zeros((GROUP, SIZE), tl.float32)
    for offset in range(0, BLOCK, ROWS):
        row = block * BLOCK + offset + piece // GROUP
        y = load_head(x + row * row_stride, row, row < rows, eps, gain, cos, sin, PAIRS, SIZE, SIZE)
        y = y.reshape(ROWS, GROUP, SIZE)
        total += tl.sum(y, 0)
        top = tl.maximum(top, absmax(y, 0), propagate_nan=tl.PropagateNan.ALL)
    lane = batch * HEADS + first_head + tl.arange(0, GROUP)[:, None]
    place = (lane * tl.cdiv(rows, BLOCK) + block) * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(means + place, total / tl.minimum(rows - block * BLOCK, BLOCK))
    if tops is not None:
        tl.store(tops + place, top)


@triton.jit(do_not_specialize=["rows"])
def _round_heads(
    x: tl.tensor,
    batch_stride: tl.int64,
    row_stride: int,
    head_stride: int,
    rows: int,
    eps: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    centre: tl.tensor,
    rotation: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """Keys, which have a `centre` and a scale a block, or queries, which have a scale a row."""
    block, batch, blocks = tl.program_id(0) // (HEADS // GROUP), tl.program_id(1).to(tl.int64), tl.cdiv(rows, BLOCK)
    row, channel = (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None], tl.arange(0, SIZE)
    matrix = tl.load(rotation + channel[:, None] * SIZE + channel[None, :])
    for offset in tl.range(GROUP, num_stages=1, disable_licm=True):  # hoisting the rope tables would halve occupancy
        head = (tl.program_id(0) % (HEADS // GROUP) * GROUP + offset).to(tl.int64)
        lane = batch * HEADS + head
        source = x + batch * batch_stride + row * row_stride + head * head_stride
        y = load_head(source, row, row < rows, eps, gain, cos, sin, PAIRS, SIZE, SIZE)
        if centre is not None:
            y = tl.where(row < rows, y - tl.load(centre + lane * SIZE + channel)[None, :], 0.0)
        y = dot(narrow(y, tl.bfloat16), matrix)
        step = absmax(y, 1)[:, None] / INT8_MAX
        if centre is None:
            tl.store(scales + lane * blocks * BLOCK + row, step * SIZE**-0.5)
        else:
            step = absmax(step, None)
            tl.store(scales + lane * blocks + block, step * SIZE**-0.5)
        tile = rounded + (lane * blocks + block) * (BLOCK * SIZE)
        tl.store(tile + _places(BLOCK, SIZE, SWIZZLED), narrow(y * (1.0 / step), tl.int8))


@triton.jit(do_not_specialize=["rows"])
def _round_values(
    v: tl.tensor,
    batch_stride: tl.int64,
    row_stride: int,
    head_stride: int,
    rows: int,
    tops: tl.tensor,
    rounded: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    block, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    batch = tl.program_id(1).to(tl.int64)
    lane = batch * HEADS + head
    row, channel = (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None], tl.arange(0, SIZE)
    source = v + batch * batch_stride + row * row_stride + head * head_stride + channel[None, :]
    y = tl.load(source, mask=row < rows, other=0.0).to(tl.float32)
    y *= 1.0 / (tl.load(tops + lane * SIZE + channel) / FP8_MAX)[None, :]
    y = tl.trans(narrow(y, rounded.dtype.element_ty))
    if rounded.dtype.element_ty == tl.float8e4nv:
        y = interleave_keys(y)
    tl.store(rounded + (lane * tl.cdiv(rows, BLOCK) + block) * (SIZE * BLOCK) + _places(SIZE, BLOCK, SWIZZLED), y)


def block_means(x: Tensor, transform: HeadTransform, tops: Tensor | None = None) -> Tensor:
    """[lanes, blocks, size]. `tops`, of that shape, is given each block's largest magnitudes."""
    batch, rows, heads, size = x.shape
    blocks, group = sol.block_count(rows), head_group(heads)
    means = x.new_empty((batch * heads, blocks, size), dtype=torch.float32)
    arguments = (*_strided(x), *transform_arguments(transform), means, tops, heads, group, size, SURVEY_ROWS)
    launch(_survey, (blocks * heads // group, batch), *arguments)
    return means


def survey_values(v: Tensor) -> tuple[Tensor, Tensor]:
    """Block means, and each channel's largest magnitude [lanes, size]."""
    batch, rows, heads, size = v.shape
    tops = v.new_empty((batch * heads, sol.block_count(rows), size), dtype=torch.float32)
    return block_means(v, HeadTransform(), tops), tops.amax(1)


def round_heads(x: Tensor, transform: HeadTransform, centre: Tensor | None, swizzled: bool) -> Rounded:
    """Queries, or with their `centre` [lanes, size], keys."""
    batch, rows, heads, size = x.shape
    blocks, group = sol.block_count(rows), head_group(heads)
    rounded = Rounded(
        x.new_empty((batch * heads, blocks * sol.BLOCK, size), dtype=torch.int8),
        x.new_empty((batch * heads, blocks * (sol.BLOCK if centre is None else 1)), dtype=torch.float32),
    )
    arguments = (*_strided(x), *transform_arguments(transform), centre, hadamard(size, x.device), *rounded)
    launch(_round_heads, (blocks * heads // group, batch), *arguments, heads, group, size, swizzled)
    return rounded


def round_values(v: Tensor, tops: Tensor, dtype: torch.dtype, swizzled: bool) -> Tensor:
    """[lanes, blocks, size, 64], with `tops` at 448: an 8-bit MMA needs the summed axis contiguous."""
    batch, rows, heads, size = v.shape
    blocks = sol.block_count(rows)
    rounded = v.new_empty((batch * heads, blocks, size, sol.BLOCK), dtype=dtype)
    launch(_round_values, (blocks * heads, batch), *_strided(v), tops, rounded, heads, size, swizzled)
    return rounded


def _strided(x: Tensor) -> tuple[object, ...]:
    return x, *x.stride()[:3], x.shape[1]
