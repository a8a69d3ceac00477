"""What rounding must know before it starts: the keys' centre, and the range of each channel of the values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...engine.kernels.casts import INTERPRETED, absmax
from ...engine.kernels.launch import launch
from .. import sol
from ..heads import HeadTransform
from ..rounding import centre_stride
from .heads import BLOCK, head_group, load_head, strided, transform_arguments

SURVEY_ROWS = 32 if INTERPRETED else 4  # the interpreter's cost is by the step


@triton.jit(do_not_specialize=["rows", "every"])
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
    every: tl.tensor,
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
        taken = row if every is None else row * every + row.to(tl.int32) % every
        y = load_head(x + taken * row_stride, taken, row < rows, eps, gain, cos, sin, PAIRS, SIZE, SIZE)
        y = y.reshape(ROWS, GROUP, SIZE)
        total += tl.sum(y, 0)
        top = tl.maximum(top, absmax(y, 0), propagate_nan=tl.PropagateNan.ALL)
    lane = batch * HEADS + first_head + tl.arange(0, GROUP)[:, None]
    place = (lane * tl.cdiv(rows, BLOCK) + block) * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(means + place, total / tl.minimum(rows - block * BLOCK, BLOCK))
    if tops is not None:
        tl.store(tops + place, top)


def _survey_blocks(x: Tensor, transform: HeadTransform, every: int | None, tops: Tensor | None) -> Tensor:
    """The means [lanes, blocks, size] of blocks of all rows, or of `centre_rows`. `tops` gets their magnitudes."""
    sample = x[:, : x.shape[1] // (every or 1)]
    batch, rows, heads, size = sample.shape
    blocks, group = sol.block_count(rows), head_group(heads)
    means = x.new_empty((batch * heads, blocks, size), dtype=torch.float32)
    arguments = (*strided(sample), *transform_arguments(transform), means, tops, every)
    launch(_survey, (blocks * heads // group, batch), *arguments, heads, group, size, SURVEY_ROWS)
    return means


def key_centre(k: Tensor, transform: HeadTransform) -> Tensor:
    """[lanes, size]."""
    return _survey_blocks(k, transform, centre_stride(k.shape[1]), None).mean(1)


def survey_values(v: Tensor) -> tuple[Tensor, Tensor]:
    """Block means, and each channel's largest magnitude [lanes, size]."""
    batch, rows, heads, size = v.shape
    tops = v.new_empty((batch * heads, sol.block_count(rows), size), dtype=torch.float32)
    return _survey_blocks(v, HeadTransform(), None, tops), tops.amax(1)
