"""The attention loop: INT8 scores, FP8 or fp16 values, over every key block or a routed list and the pooled tail.

The twin is `twin.block_attention`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...engine.device import Device
from ...engine.kernels.casts import FP8_MAX, dot, narrow
from ...engine.kernels.launch import launch
from .. import sol
from .prepare import BLOCK, Rounded, interleave_keys
from .route import Routes

LOG2_FP8_MAX = tl.constexpr(8.807354922057604)


@dataclass(frozen=True)
class Tuning:
    copy_engine: bool  # load through descriptors; elsewhere Triton turns them into single-byte loads
    paired: bool  # two key blocks share one rescaling of the output


HOPPER = Tuning(copy_engine=True, paired=True)
PORTABLE = Tuning(copy_engine=False, paired=False)


class Keys(NamedTuple):
    keys: Rounded
    values: Tensor  # from `round_values`


@triton.jit
def _tile(source: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if isinstance(source, tl.tensor):
        inside = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        return tl.load(source + index.to(tl.int64) * (ROWS * COLUMNS) + inside)
    else:
        return source.load([index * ROWS, 0])


@triton.jit
def _scores(q: tl.tensor, q_scale: tl.tensor, keys: tl.tensor, scales: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Integer scores of one key block, and what turns each row of them into base-2 exponents."""
    return dot(q, _tile(keys, index, BLOCK, q.shape[1]).T), q_scale * tl.load(scales + index)


@triton.jit
def _mix(weights: tl.tensor, values: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, acc: tl.tensor) -> tl.tensor:
    v = _tile(values, index, SIZE, BLOCK)
    p = narrow(weights, v.dtype)
    return dot(interleave_keys(p) if v.dtype == tl.float8e4nv else p, v.T, acc)


@triton.jit
def _merge(
    acc: tl.tensor, total: tl.tensor, peak: tl.tensor, top: tl.tensor, weights: tl.tensor, mixed: tl.tensor
) -> tl.tensor:
    # An FP8 MMA accumulates about 14 bits, and would drop late keys altogether. So each step sums into a fresh
    # accumulator, added here in fp32; `fma` stops the compiler from merging the two.
    keep = tl.exp2(peak - top)
    return tl.fma(acc, keep[:, None], mixed), total * keep + tl.sum(weights, 1), top


@triton.jit
def _absorb(
    acc: tl.tensor, total: tl.tensor, peak: tl.tensor, exponents: tl.tensor, values: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """One step of the online softmax, for a block that needed a mask or a bias."""
    top = tl.maximum(peak, tl.max(exponents, 1))
    weights = tl.exp2(exponents - (top - LOG2_FP8_MAX)[:, None])
    return _merge(acc, total, peak, top, weights, _mix(weights, values, index, acc.shape[1], None))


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
    PAIRED: tl.constexpr,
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
    STEP: tl.constexpr = 2 if PAIRED else 1
    whole = (count - 1) // STEP * STEP
    for n in range(0, whole, STEP):
        a = first + (n if lists is None else tl.load(lists + n))
        a_scores, a_scale = _scores(q, q_scale, keys, k_scales, a)
        if PAIRED:
            b = first + (n + 1 if lists is None else tl.load(lists + n + 1))
            b_scores, b_scale = _scores(q, q_scale, keys, k_scales, b)
        top = tl.maximum(peak, tl.max(a_scores, 1).to(tl.float32) * a_scale)
        if PAIRED:
            top = tl.maximum(top, tl.max(b_scores, 1).to(tl.float32) * b_scale)
        shift = (top - LOG2_FP8_MAX)[:, None]
        weights = tl.exp2(a_scores.to(tl.float32) * a_scale[:, None] - shift)
        mixed = _mix(weights, values, a, SIZE, None)
        if PAIRED:
            b_weights = tl.exp2(b_scores.to(tl.float32) * b_scale[:, None] - shift)
            mixed = _mix(b_weights, values, b, SIZE, mixed)
            weights += b_weights
        acc, total, peak = _merge(acc, total, peak, top, weights, mixed)

    for n in tl.range(whole, count, num_stages=1):
        j = n if lists is None else tl.load(lists + n).to(tl.int32)
        scores, row_scale = _scores(q, q_scale, keys, k_scales, first + j)
        exponents = tl.where((j * BLOCK + column < rows)[None, :], scores * row_scale[:, None], -float("inf"))
        acc, total, peak = _absorb(acc, total, peak, exponents, values, first + j)

    if lists is not None:
        tiles = tl.cdiv(blocks, BLOCK)
        for n in range(0, tl.where(count < blocks, tiles, 0)):
            bias = tl.load(tail_bias + line + n * BLOCK + column).to(tl.float32)
            scores, row_scale = _scores(q, q_scale, tail_keys, tail_scales, lane * tiles + n)
            exponents = scores * row_scale[:, None] + bias[None, :]
            acc, total, peak = _absorb(acc, total, peak, exponents, tail_values, lane * tiles + n)

    channel, row = tl.arange(0, SIZE), block * BLOCK + column
    y = acc * (1.0 / total)[:, None] * (tl.load(tops + lane * SIZE + channel) / FP8_MAX)[None, :]
    place = (((lane // HEADS).to(tl.int64) * rows + row) * HEADS + lane % HEADS) * SIZE
    tl.store(out + place[:, None] + channel[None, :], narrow(y, out.dtype.element_ty), mask=(row < rows)[:, None])


def forward(
    out: Tensor,
    queries: Rounded,
    keys: Keys,
    tops: Tensor,
    device: Device,
    *,
    routes: Routes | None = None,
    tail: Keys | None = None,
    prefix_blocks: int = 0,
) -> None:
    """Fill `out` [batch, rows, heads, size]. `routes` and `tail` come together, and make the call sparse."""
    batch, rows, heads, size = out.shape
    tuning = HOPPER if device.capability == 90 else PORTABLE

    def tiles(x: Tensor, height: int) -> Tensor | TensorDescriptor:
        width = x.shape[-1]
        return TensorDescriptor.from_tensor(x.view(-1, width), [height, width]) if tuning.copy_engine else x

    def operands(source: Keys) -> tuple[object, ...]:
        return tiles(source.keys.values, sol.BLOCK), source.keys.scales, tiles(source.values, size)

    launch(
        _attend,
        (batch * heads * sol.block_count(rows),),
        *(tiles(queries.values, sol.BLOCK), queries.scales, *operands(keys)),
        *((*operands(tail), *routes) if routes and tail else (None,) * 6),
        *(tops, out, rows, prefix_blocks, sol.log2_scale(size)),
        HEADS=heads,
        SIZE=size,
        PAIRED=tuning.paired,
        num_warps=4,
        num_stages=2,
    )
