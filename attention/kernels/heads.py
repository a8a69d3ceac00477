"""`HeadTransform` inside a kernel, for every kernel that reads q or k."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ...engine.kernels.casts import INTERPRETED, narrow
from ...engine.kernels.launch import launch
from .. import blocks

BLOCK = tl.constexpr(blocks.BLOCK)
CHANNELS_A_PROGRAM = 16384 if INTERPRETED else 256  # of each head; the interpreter's cost is by the program
HEADS_A_PROGRAM = 8


def strided(x: Tensor) -> tuple[object, ...]:
    """`x, batch_stride, row_stride, head_stride, rows`, as kernels take them."""
    return x, *x.stride()[:3], x.shape[1]


def head_group(heads: int) -> int:
    return math.gcd(heads, HEADS_A_PROGRAM)


@triton.jit
def load_head(
    source: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Transformed fp32 heads [n, SPAN], zero where not `live`, from [n, 1] pointers and their rows in the rope."""
    channel = tl.arange(0, SPAN)
    live &= (channel < SIZE)[None, :]
    raw = tl.load(source + channel[None, :], mask=live, other=0.0).to(tl.float32)
    y = raw
    if gain is not None:
        y *= tl.load(gain + channel, mask=channel < SIZE, other=0.0)[None, :]
    if cos is not None:
        # The partners are read again from L1, in runs as long as the pairing allows.
        RUN: tl.constexpr = 8 if PAIRS % 8 == 0 else 1
        partner = tl.where(channel < PAIRS, channel + PAIRS, tl.where(channel < 2 * PAIRS, channel - PAIRS, channel))
        partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)
        other = tl.load(source + partner[None, :], mask=live, other=0.0).to(tl.float32)
        if gain is not None:
            other *= tl.load(gain + partner, mask=channel < SIZE, other=0.0)[None, :]
        angle = row * SIZE + channel[None, :]
        y *= tl.load(cos + angle, mask=live, other=0.0).to(tl.float32)
        y += other * tl.load(sin + angle, mask=live, other=0.0).to(tl.float32)
    if eps is not None:
        y *= tl.rsqrt(tl.sum(raw * raw, 1) / SIZE + eps)[:, None]
    return y


@triton.jit(do_not_specialize=["rows"])
def _transform_heads(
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
    out: tl.tensor,
    places: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    piece, batch = tl.arange(0, ROWS * GROUP).to(tl.int64)[:, None], tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) // (HEADS // GROUP) * ROWS + piece // GROUP
    head = tl.program_id(0) % (HEADS // GROUP) * GROUP + piece % GROUP
    source = x + batch * batch_stride + row * row_stride + head * head_stride
    y = load_head(source, row, row < rows, eps, gain, cos, sin, PAIRS, SIZE, SPAN)
    place = row if places is None else tl.load(places + row, mask=row < rows, other=0)
    channel = tl.arange(0, SPAN)[None, :]
    out += ((batch * rows + place) * HEADS + head) * SIZE + channel
    tl.store(out, narrow(y, out.dtype.element_ty), mask=(row < rows) & (channel < SIZE))


def transform_heads(x: Tensor, transform: tuple[object, ...], out: Tensor, places: Tensor | None = None) -> None:
    """Into a contiguous `out`; with `places`, row r goes to row places[r]."""
    batch, rows, heads, size = x.shape
    group, span = head_group(heads), triton.next_power_of_2(size)
    step = max(CHANNELS_A_PROGRAM // span, 1)
    launch(
        _transform_heads,
        (triton.cdiv(rows, step) * heads // group, batch),
        *(*strided(x), *transform, out, places),
        *(heads, group, step, size, span),
    )
