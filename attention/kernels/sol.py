"""Sol's choice as block lists, from which an attention loop can prefetch. The reference is `sol.select_blocks`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...engine.kernels.casts import dot, narrow
from ...engine.kernels.launch import launch
from ..blocks import BlockLists, block_count, log2_scale
from .heads import BLOCK

LISTED = tl.constexpr(256)  # key blocks at a time


@triton.jit(do_not_specialize=["tokens", "prefix"])
def _route(
    q_means: tl.tensor,
    k_means: tl.tensor,
    centre: tl.tensor,
    variance: tl.tensor,
    tail_bias: tl.tensor,
    tokens: int,
    prefix: int,
    tau: float,
    scale: float,
    SIZE: tl.constexpr,
    SPREAD_FLOOR: tl.constexpr,
) -> None:
    """Score 64 query blocks against every key block, and write the choice as their lines of `tail_bias`."""
    lane, channel, blocks = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)[None, :], tl.cdiv(tokens, BLOCK)
    i, length = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.cdiv(blocks, BLOCK) * BLOCK
    q_means, k_means = q_means + lane * blocks * SIZE, k_means + lane * blocks * SIZE
    tail_bias += lane * blocks * length
    queries = tl.load(q_means + i * SIZE + channel, mask=i < blocks, other=0.0) * scale
    spread = tl.sum(queries * queries * tl.load(variance + lane * SIZE + channel, mask=i < blocks, other=0.0), 1)
    threshold = tau * tl.sqrt(spread + SPREAD_FLOOR)[:, None]
    queries, mean = narrow(queries, tl.bfloat16), tl.load(centre + lane * SIZE + channel)
    forced = tl.where(i < prefix, blocks, prefix)
    for start in range(0, blocks, BLOCK):
        key = start + tl.arange(0, BLOCK)
        keys = tl.load(k_means + key[:, None] * SIZE + channel, mask=key[:, None] < blocks, other=0.0)
        scores, j = dot(queries, narrow(keys - mean, tl.bfloat16).T), key[None, :]
        outside_tail = (scores > threshold) | (tl.abs(i - j) <= 1) | (j < forced) | (j >= blocks)
        copies = tl.log2(tl.minimum(tl.maximum(tokens - j * BLOCK, 1), BLOCK).to(tl.float32))
        bias = tl.where(outside_tail, -float("inf"), copies)
        tl.store(tail_bias + i * length + j, bias.to(tl.float16), mask=i < blocks)


@triton.jit
def _is_exact(line: tl.tensor, j: tl.tensor, blocks: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Whether key blocks `j` are exact, by a `line` of `tail_bias`. It is read to its padded end, in whole vectors."""
    bias = tl.load(line + j, mask=present & (j < tl.cdiv(blocks, BLOCK) * BLOCK), other=0.0)
    return (bias < 0) & (j < blocks)


@triton.jit(do_not_specialize=["blocks"])
def _list_exact(
    lists: tl.tensor, counts: tl.tensor, tail_bias: tl.tensor, shared_counts: tl.tensor, blocks: int
) -> None:
    """List one query block's exact key blocks, in one warp.

    One scan counts its own blocks in the low half of an int32, and those that it shares in the high half.
    """
    i, first, length = tl.program_id(0), tl.program_id(1).to(tl.int64) * blocks, tl.cdiv(blocks, BLOCK) * BLOCK
    total = 0
    for start in range(0, blocks, LISTED):
        j = start + tl.arange(0, LISTED)
        exact = _is_exact(tail_bias + (first + i) * length, j, blocks, True)
        increments = exact.to(tl.int32)
        if shared_counts is not None:
            shared = _is_exact(tail_bias + (first + (i ^ 1)) * length, j, blocks, (i ^ 1) < blocks)
            increments = tl.where(shared, increments << 16, increments)
        so_far = total + tl.cumsum(increments, 0)
        place = (
            so_far - 1 if shared_counts is None else tl.where(shared, (so_far >> 16) - 1, length - (so_far & 0xFFFF))
        )
        tl.store(lists + (first + i) * length + place, j.to(tl.int16), mask=exact)
        total += tl.sum(increments)
    tl.store(counts + first + i, (total >> 16) + (total & 0xFFFF))
    if shared_counts is not None:
        tl.store(shared_counts + first + i, total >> 16)


def select_block_lists(
    q_means: Tensor, k_means: Tensor, tokens: int, prefix_blocks: int, in_twos: bool, tau: float, spread_floor: float
) -> BlockLists:
    lanes, blocks, size = q_means.shape
    padded = (lanes, blocks, block_count(blocks) * BLOCK.value)
    block_lists = BlockLists(
        q_means.new_empty(padded, dtype=torch.int16),
        q_means.new_empty(padded[:2], dtype=torch.int32),
        q_means.new_empty(padded, dtype=torch.float16),
        q_means.new_empty(padded[:2], dtype=torch.int32) if in_twos else None,
    )
    variance, centre = torch.var_mean(k_means, 1, correction=0)
    numbers = tokens, prefix_blocks, float(tau), log2_scale(size), size, spread_floor
    tensors = q_means, k_means, centre, variance, block_lists.tail_bias
    launch(_route, (block_count(blocks), lanes), *tensors, *numbers, amd_warps=16, num_stages=1)
    launch(_list_exact, (blocks, lanes), *block_lists, blocks, num_warps=1)
    return block_lists
