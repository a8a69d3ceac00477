"""The kernel of `../norm_act.py`, in one pass over memory. A program takes some neighbouring cells of one line."""

import triton
import triton.language as tl
from torch import Tensor

from ....engine.kernels.casts import narrow
from ....engine.kernels.launch import launch
from ..config import NORM_EPS, Stride

EPS = tl.constexpr(NORM_EPS)
VALUES = 2048  # that one program takes
WARPS = 4

# Flags and strides are arguments, so that a width is compiled once. Memory is the limit, not arithmetic.
_SIZES = ["height", "across", "frame_step", "row_step", "log_t", "log_y", "log_x", "skipped", "first", "slots"]


@triton.jit(do_not_specialize=[*_SIZES, "adds", "keeps", "normed"])
def _between(
    values: tl.tensor,
    bias: tl.tensor,
    ring: tl.tensor,
    out: tl.tensor,
    height: int,
    across: int,
    frame_step: int,
    row_step: int,
    log_t: int,
    log_y: int,
    log_x: int,
    skipped: int,
    first: int,
    slots: int,
    adds: int,
    keeps: int,
    normed: int,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    x = (tl.program_id(0) * CELLS + tl.arange(0, CELLS))[:, None]
    y, frame = tl.program_id(1), tl.program_id(2)
    channel = tl.max_contiguous(tl.arange(0, SPAN), 8)[None, :]
    inside = (x < across) & (channel < WIDTH)

    t = frame + skipped
    phase = ((((t & log_t) << log_y) + (y & log_y)) << log_x) + (x & log_x)  # a stride is 1 or 2
    log_all = log_t + log_y + log_x
    coarse_row = ((t >> log_t) * (height >> log_y) + (y >> log_y)).to(tl.int64) * (across >> log_x)
    values += (coarse_row << log_all) * WIDTH
    ring += ((first + frame) % slots * height + y).to(tl.int64) * across * WIDTH
    out += (frame.to(tl.int64) * frame_step + y * row_step) * WIDTH
    place = x * WIDTH + channel

    z = tl.load(values + (((x >> log_x) << log_all) + phase) * WIDTH + channel, inside, 0.0).to(tl.float32)
    z += tl.load(ring + place, inside & (adds != 0), 0.0).to(tl.float32)
    z += tl.load(bias + phase * WIDTH + channel, inside, 0.0)
    tl.store(ring + place, narrow(z, ring.dtype.element_ty), inside & (keeps != 0))
    unit = z * tl.rsqrt(tl.sum(z * z, 1, keep_dims=True) / WIDTH + EPS)
    z = tl.where(normed != 0, unit * tl.sigmoid(unit), z)
    tl.store(out + place, narrow(z, out.dtype.element_ty), inside)


def norm_act(
    values: Tensor,
    bias: Tensor,
    stride: Stride,
    skipped: int,
    residual: tuple[Tensor, int, bool] | None,
    normed: bool,
    out: Tensor,
) -> Tensor:
    """Launch the kernel on the fields of a `ConvOutput` and a `Shortcut`. `out` may be the inside of padded frames."""
    frames, height, across, width = out.shape
    ring, first, adds = residual or (values, 0, False)
    t, y, x = stride
    assert values.shape == ((frames + skipped) / t, height / y, across / x, width * t * y * x)
    assert out.stride()[2:] == (width, 1) and max(stride) <= 2
    assert values.is_contiguous() and ring.is_contiguous()
    span = triton.next_power_of_2(width)
    cells = max(VALUES // span, 1)
    launch(
        _between,
        (triton.cdiv(across, cells), height, frames),
        *(values, bias, ring, out),
        *(height, across, out.stride(0) // width, out.stride(1) // width),
        *(step - 1 for step in stride),
        *(skipped, first, len(ring), int(adds), int(residual is not None), int(normed)),
        WIDTH=width,
        SPAN=span,
        CELLS=cells,
        num_warps=WARPS,
    )
    return out
