"""The kernel of `../neighbours.py`. A program takes one head of a box of queries, and walks the keys that they see."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....engine.kernels.casts import dot, narrow
from ....engine.kernels.launch import launch

BOX = 4, 4, 4  # on an H100, a quarter faster than a box twice as wide
KEYS = 64
WARPS, STAGES = 4, 3
UNSEEN = tl.constexpr(-1e30)  # finite, so that a query may see nothing of its first tiles
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _start(cell: tl.tensor, cells: tl.tensor, side: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(cell - side // 2, 0), cells - side)


@triton.jit(do_not_specialize=["frames", "height", "across", "heads", "side_t", "side_y", "side_x"])
def _neighbours(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    frames: int,
    height: int,
    across: int,
    heads: int,
    side_t: int,
    side_y: int,
    side_x: int,
    SIZE: tl.constexpr,
    BOX_T: tl.constexpr,
    BOX_Y: tl.constexpr,
    BOX_X: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = BOX_T * BOX_Y * BOX_X
    head, x0 = tl.program_id(0) % heads, tl.program_id(0) // heads * BOX_X
    y0, t0 = tl.program_id(1) * BOX_Y, tl.program_id(2) * BOX_T
    row, channel = tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    t, y, x = t0 + row // (BOX_Y * BOX_X), y0 + row // BOX_X % BOX_Y, x0 + row % BOX_X
    inside = ((t < frames) & (y < height) & (x < across))[:, None]
    place = ((((t.to(tl.int64) * height + y) * across + x) * heads + head) * SIZE)[:, None] + channel
    queries = tl.load(q + place, inside, 0.0)
    from_t, from_y, from_x = _start(t, frames, side_t), _start(y, height, side_y), _start(x, across, side_x)

    first, top, left = _start(t0, frames, side_t), _start(y0, height, side_y), _start(x0, across, side_x)
    stop = _start(t0 + BOX_T - 1, frames, side_t) + side_t
    wide = _start(x0 + BOX_X - 1, across, side_x) + side_x - left
    count = (_start(y0 + BOX_Y - 1, height, side_y) + side_y - top) * wide
    frame_step = tl.cast(height, tl.int64) * across * heads * SIZE

    most, total = tl.full((ROWS,), UNSEEN, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, SIZE), tl.float32)
    for tile in range(0, count, KEYS):
        n = tile + tl.arange(0, KEYS)
        key_y, key_x = top + n // wide, left + n % wide  # past `count` they lie below every window
        dy, dx = key_y[None, :] - from_y[:, None], key_x[None, :] - from_x[:, None]
        hidden = tl.where((dy >= 0) & (dy < side_y) & (dx >= 0) & (dx < side_x), 0.0, UNSEEN)
        in_frame = (((tl.minimum(key_y, height - 1) * across + key_x) * heads + head) * SIZE)[:, None] + channel
        for frame in range(first, stop):
            scores = dot(queries, tl.trans(tl.load(k + frame * frame_step + in_frame))) * LOG2_E + hidden
            now = (frame >= from_t) & (frame < from_t + side_t)
            new_most = tl.where(now, tl.maximum(most, tl.max(scores, 1)), most)
            weights = tl.exp2(scores - tl.where(now, new_most, -UNSEEN)[:, None])
            fade, most = tl.exp2(most - new_most), new_most
            total = total * fade + tl.sum(weights, 1)
            values = tl.load(v + frame * frame_step + in_frame)
            mixed = dot(narrow(weights, values.dtype), values, mixed * fade[:, None])
    tl.store(out + place, narrow(mixed / total[:, None], out.dtype.element_ty), inside)


def attend(q: Tensor, k: Tensor, v: Tensor, window: Sequence[int]) -> Tensor:
    """Launch the kernel on contiguous [T, H, W, heads, size] tensors, of which q is already scaled."""
    frames, height, across, heads, size = q.shape
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous() and q[0].numel() < 2**31
    out, (t, y, x) = torch.empty_like(q), BOX
    launch(
        _neighbours,
        (heads * triton.cdiv(across, x), triton.cdiv(height, y), triton.cdiv(frames, t)),
        *(q, k, v, out, frames, height, across, heads, *window),
        SIZE=size,
        BOX_T=t,
        BOX_Y=y,
        BOX_X=x,
        KEYS=KEYS,
        amd_warps=8,
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return out
