"""The attention loop for any GPU: INT8 scores, FP8 or fp16 values, over every key block or a routed list and the tail.

The twin is `twin.block_attention`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...engine.device import Device
from ...engine.kernels.casts import FP8_MAX, dot, narrow
from ...engine.kernels.launch import launch
from .. import sol
from ..rounding import pv_dtype
from .heads import BLOCK
from .operands import Form, Operands
from .prepare import interleave_keys

LOG2_FP8_MAX = tl.constexpr(8.807354922057604)


@triton.jit
def _tile(source: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    inside = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(source + index.to(tl.int64) * (ROWS * COLUMNS) + inside)


@triton.jit
def _scores(q: tl.tensor, q_scale: tl.tensor, keys: tl.tensor, scales: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Integer scores of one key block, and what turns each row of them into base-2 exponents."""
    return dot(q, _tile(keys, index, BLOCK, q.shape[1]).T), q_scale * tl.load(scales + index)


@triton.jit
def _absorb(
    acc: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    exponents: tl.tensor,
    largest: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
) -> tl.tensor:
    """One step of the online softmax."""
    top = tl.maximum(peak, largest)
    weights, keep = tl.exp2(exponents - (top - LOG2_FP8_MAX)[:, None]), tl.exp2(peak - top)
    v = _tile(values, index, acc.shape[1], BLOCK)
    p = narrow(weights, v.dtype)
    # An FP8 MMA accumulates about 14 bits, and would drop late keys altogether. So each step sums into a fresh
    # accumulator, added here in fp32; `fma` stops the compiler from merging the two.
    mixed = dot(interleave_keys(p) if v.dtype == tl.float8e4nv else p, v.T)
    return tl.fma(acc, keep[:, None], mixed), total * keep + tl.sum(weights, 1), top


@triton.jit(do_not_specialize=["rows", "prefix"])
def _attend(
    queries: tl.tensor,
    q_scales: tl.tensor,
    keys: tl.tensor,
    k_scales: tl.tensor,
    values: tl.tensor,
    tail_keys: tl.tensor,
    tail_scales: tl.tensor,
    tail_values: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tail_bias: tl.tensor,
    tops: tl.tensor,
    out: tl.tensor,
    rows: int,
    prefix: int,
    scale: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    # Prefix queries read every key, so all of them start first. The rest go head by head, which keeps k and v in L2.
    blocks = tl.cdiv(rows, BLOCK)
    late = tl.program_id(0) - tl.num_programs(0) // blocks * prefix
    among = tl.where(late < 0, prefix, blocks - prefix)
    number = tl.where(late < 0, tl.program_id(0), late)
    lane, block = number // among, number % among + tl.where(late < 0, 0, prefix)

    first, column = lane * blocks, tl.arange(0, BLOCK)
    q = _tile(queries, first + block, BLOCK, SIZE)
    q_scale = tl.load(q_scales + (first + block).to(tl.int64) * BLOCK + column) * scale
    count = blocks
    if lists is not None:
        line = (first + block).to(tl.int64) * tl.cdiv(blocks, BLOCK) * BLOCK
        lists += line
        count = tl.load(counts + first + block)
    acc = tl.zeros((BLOCK, SIZE), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    peak = tl.full((BLOCK,), -1e30, tl.float32)

    # Only a list's last block can be ragged, so this loop needs no mask.
    for n in range(count - 1):
        j = n if lists is None else tl.load(lists + n)
        scores, row_scale = _scores(q, q_scale, keys, k_scales, first + j)
        largest = tl.max(scores, 1).to(tl.float32) * row_scale
        acc, total, peak = _absorb(acc, total, peak, scores * row_scale[:, None], largest, values, first + j)

    last = count - 1 if lists is None else tl.load(lists + count - 1).to(tl.int32)
    scores, row_scale = _scores(q, q_scale, keys, k_scales, first + last)
    exponents = tl.where((last * BLOCK + column < rows)[None, :], scores * row_scale[:, None], -float("inf"))
    acc, total, peak = _absorb(acc, total, peak, exponents, tl.max(exponents, 1), values, first + last)

    if lists is not None:
        tiles = tl.cdiv(blocks, BLOCK)
        for n in range(0, tl.where(count < blocks, tiles, 0)):
            bias = tl.load(tail_bias + line + n * BLOCK + column).to(tl.float32)
            scores, row_scale = _scores(q, q_scale, tail_keys, tail_scales, lane * tiles + n)
            exponents = scores * row_scale[:, None] + bias[None, :]
            acc, total, peak = _absorb(acc, total, peak, exponents, tl.max(exponents, 1), tail_values, lane * tiles + n)

    channel, row = tl.arange(0, SIZE), block * BLOCK + column
    y = acc * (1.0 / total)[:, None] * (tl.load(tops + lane * SIZE + channel) / FP8_MAX)[None, :]
    place = (((lane // HEADS).to(tl.int64) * rows + row) * HEADS + lane % HEADS) * SIZE
    tl.store(out + place[:, None] + channel[None, :], narrow(y, out.dtype.element_ty), mask=(row < rows)[:, None])


def form(device: Device) -> Form:
    return Form(pv_dtype(device), torch.float16)  # against the running maximum, FP8 would flush the tail's weights


def forward(out: Tensor, operands: Operands, device: Device) -> None:
    """Fill `out` [batch, rows, heads, size]."""
    batch, rows, heads, size = out.shape
    sparse = (*operands.tail, *operands.routes[:3]) if operands.tail and operands.routes else (None,) * 6
    launch(
        _attend,
        (batch * heads * sol.block_count(rows),),
        *(*operands.queries, *operands.exact, *sparse),
        *(operands.tops, out, rows, operands.prefix_blocks, sol.log2_scale(size)),
        HEADS=heads,
        SIZE=size,
        num_warps=4,
        num_stages=2,
    )
