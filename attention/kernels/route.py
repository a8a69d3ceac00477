"""Sol routing as lists of key blocks, which the attention loop can prefetch from. The twin is `sol.route`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...engine.kernels.casts import dot, narrow
from ...engine.kernels.launch import launch
from .. import sol
from .prepare import BLOCK

SPREAD_FLOOR = tl.constexpr(sol.SPREAD_FLOOR)
QUERIES = tl.constexpr(16)


class Routes(NamedTuple):
    """Each [batch x heads, query blocks, ...], with key blocks padded to a multiple of 64."""

    lists: Tensor  # int16: the exact key blocks, ascending; the rest of a line is unwritten
    counts: Tensor  # int32
    tail_bias: Tensor  # fp16: log2 of the rows that a skipped block stands for, and -inf for every other block
    # Only if query blocks are taken in twos. A list then starts with this many blocks that its partner has too, and
    # the others run backwards from the end of its line.
    shared_counts: Tensor | None


@triton.jit(do_not_specialize=["rows", "prefix"])
def _route(
    q_means: tl.tensor,
    k_means: tl.tensor,
    centre: tl.tensor,
    variance: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tail_bias: tl.tensor,
    shared_counts: tl.tensor,
    rows: int,
    prefix: int,
    tau: float,
    scale: float,
    SIZE: tl.constexpr,
) -> None:
    lane, channel, blocks = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE), tl.cdiv(rows, BLOCK)
    i = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    live = (i < blocks)[:, None]
    line = (lane * blocks + i)[:, None]
    queries = tl.load(q_means + line * SIZE + channel[None, :], mask=live, other=0.0) * scale
    spread = tl.sum(queries * queries * tl.load(variance + lane * SIZE + channel)[None, :], 1)
    threshold = tau * tl.sqrt(spread + SPREAD_FLOOR)
    mean = tl.load(centre + lane * SIZE + channel)[None, :]
    length = tl.cdiv(blocks, BLOCK) * BLOCK
    line *= length
    count, shared_count = tl.zeros((QUERIES,), tl.int32), tl.zeros((QUERIES,), tl.int32)
    for start in range(0, blocks, BLOCK):
        j = start + tl.arange(0, BLOCK)
        keys = tl.load(k_means + (lane * blocks + j)[:, None] * SIZE + channel[None, :], mask=(j < blocks)[:, None])
        scores = dot(narrow(queries, tl.bfloat16), narrow(keys - mean, tl.bfloat16).T)
        forced = (tl.abs(i[:, None] - j[None, :]) <= 1) | (j < prefix)[None, :] | (i < prefix)[:, None]
        exact = ((scores > threshold[:, None]) | forced) & (j < blocks)[None, :] & live
        copies = tl.log2(tl.minimum(tl.maximum(rows - j * BLOCK, 1), BLOCK).to(tl.float32))
        bias = tl.where(exact | (j >= blocks)[None, :], -float("inf"), copies[None, :])
        tl.store(tail_bias + line + j[None, :], bias.to(tl.float16), mask=live)
        place = count[:, None] + tl.cumsum(exact.to(tl.int32), 1) - 1
        if shared_counts is not None:
            twos = exact.to(tl.int32).reshape(QUERIES // 2, 2, BLOCK)
            shared = tl.min(twos, 1, keep_dims=True).broadcast_to(twos.shape).reshape(QUERIES, BLOCK)
            so_far = shared_count[:, None] + tl.cumsum(shared, 1)
            place = tl.where(shared != 0, so_far - 1, length - 1 - (place - so_far))
            shared_count += tl.sum(shared, 1)
        tl.store(lists + line + place, (j[None, :] + tl.zeros_like(place)).to(tl.int16), mask=exact)
        count += tl.sum(exact.to(tl.int32), 1)
    tl.store(counts + lane * blocks + i, count, mask=i < blocks)
    if shared_counts is not None:
        tl.store(shared_counts + lane * blocks + i, shared_count, mask=i < blocks)


def route(
    q_means: Tensor, k_means: Tensor, centre: Tensor, rows: int, tau: float, prefix_blocks: int, in_twos: bool
) -> Routes:
    lanes, blocks, size = q_means.shape
    padded = (lanes, blocks, sol.block_count(blocks) * sol.BLOCK)
    routes = Routes(
        q_means.new_empty(padded, dtype=torch.int16),
        q_means.new_empty(padded[:2], dtype=torch.int32),
        q_means.new_empty(padded, dtype=torch.float16),
        q_means.new_empty(padded[:2], dtype=torch.int32) if in_twos else None,
    )
    launch(
        _route,
        (triton.cdiv(blocks, QUERIES.value), lanes),
        *(q_means, k_means, centre, k_means.var(1, correction=0), *routes),
        *(rows, prefix_blocks, float(tau), sol.log2_scale(size)),
        SIZE=size,
        num_stages=1,
    )
    return routes
