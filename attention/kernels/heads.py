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
    """The arguments by which a kernel reads x: `x, batch_stride, token_stride, head_stride, tokens`."""
    return x, *x.stride()[:3], x.shape[1]


def head_group(heads: int) -> int:
    """How many heads one program takes."""
    return math.gcd(heads, HEADS_A_PROGRAM)


@triton.jit
def load_head(
    source: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Load and transform heads as fp32 [n, SPAN], from [n, 1] pointers and token indices. Those not `live` are zero."""
    channel = tl.arange(0, SPAN)
    live &= (channel < SIZE)[None, :]
    raw = tl.load(source + channel[None, :], mask=live, other=0.0).to(tl.float32)
    y = raw
    if weight is not None:
        y *= tl.load(weight + channel, mask=channel < SIZE, other=0.0)[None, :]
    if cos is not None:
        # The partners are read again from L1, in runs as long as the pairing allows.
        RUN: tl.constexpr = 8 if PAIRS % 8 == 0 else 1
        partner = tl.where(channel < PAIRS, channel + PAIRS, tl.where(channel < 2 * PAIRS, channel - PAIRS, channel))
        partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)
        other = tl.load(source + partner[None, :], mask=live, other=0.0).to(tl.float32)
        if weight is not None:
            other *= tl.load(weight + partner, mask=channel < SIZE, other=0.0)[None, :]
        angle = token * SIZE + channel[None, :]
        y *= tl.load(cos + angle, mask=live, other=0.0).to(tl.float32)
        y += other * tl.load(sin + angle, mask=live, other=0.0).to(tl.float32)
    if eps is not None:
        y *= tl.rsqrt(tl.sum(raw * raw, 1) / SIZE + eps)[:, None]
    return y


@triton.jit(do_not_specialize=["tokens"])
def _transform_heads(
    x: tl.tensor,
    batch_stride: tl.int64,
    token_stride: int,
    head_stride: int,
    tokens: int,
    eps: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    out: tl.tensor,
    out_indices: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    piece, batch = tl.arange(0, TOKENS * GROUP).to(tl.int64)[:, None], tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) // (HEADS // GROUP) * TOKENS + piece // GROUP
    head = tl.program_id(0) % (HEADS // GROUP) * GROUP + piece % GROUP
    source = x + batch * batch_stride + token * token_stride + head * head_stride
    y = load_head(source, token, token < tokens, eps, weight, cos, sin, PAIRS, SIZE, SPAN)
    place = token if out_indices is None else tl.load(out_indices + token, mask=token < tokens, other=0)
    channel = tl.arange(0, SPAN)[None, :]
    out += ((batch * tokens + place) * HEADS + head) * SIZE + channel
    tl.store(out, narrow(y, out.dtype.element_ty), mask=(token < tokens) & (channel < SIZE))


def transform_heads(x: Tensor, transform: tuple[object, ...], out: Tensor, out_indices: Tensor | None = None) -> None:
    """Transform x into a contiguous `out`, given `HeadTransform.kernel_arguments()`.

    Token t goes to `out_indices[t]`.
    """
    batch, tokens, heads, size = x.shape
    group, span = head_group(heads), triton.next_power_of_2(size)
    step = max(CHANNELS_A_PROGRAM // span, 1)
    launch(
        _transform_heads,
        (triton.cdiv(tokens, step) * heads // group, batch),
        *(*strided(x), *transform, out, out_indices),
        *(heads, group, step, size, span),
    )
