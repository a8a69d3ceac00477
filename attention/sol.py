"""Sol routing (arXiv 2607.24027): which pairs of 64-row blocks are computed exactly. The twin of `kernels/route.py`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
SPREAD_FLOOR = 1e-6


def block_count(rows: int) -> int:
    return -(-rows // BLOCK)


def log2_scale(head_size: int) -> float:
    """Turns q . k into a softmax exponent in base 2."""
    return math.log2(math.e) / math.sqrt(head_size)


def to_blocks(x: Tensor) -> Tensor:
    """[heads, rows, size] as [heads, blocks, 64, size], the last block padded with zeros."""
    return F.pad(x, (0, 0, 0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


def block_lengths(rows: int, where: torch.device) -> Tensor:
    return (rows - BLOCK * torch.arange(block_count(rows), device=where)).clamp_max(BLOCK)


def block_means(x: Tensor) -> Tensor:
    return to_blocks(x).sum(2) / block_lengths(x.shape[1], x.device)[:, None]


def select_blocks(q_means: Tensor, k_means: Tensor, tau: float, sinks: int, dense_queries: range) -> Tensor:
    """[heads, query block, key block], true where exact.

    A pair is exact if its proxy score is over `tau` spreads above the query block's mean, if the blocks are
    neighbours, if the key block is among the first `sinks`, or if the query block is in `dense_queries`.
    """
    queries = q_means * log2_scale(q_means.shape[-1])
    offsets = k_means - k_means.mean(1, keepdim=True)
    variance = (queries.square() * offsets.square().mean(1, keepdim=True)).sum(2, keepdim=True)  # the `diag` spread
    exact = queries @ offsets.mT > tau * (variance + SPREAD_FLOOR).sqrt()
    index = torch.arange(q_means.shape[1], device=q_means.device)
    exact |= (index[:, None] - index).abs() <= 1
    exact[:, :, :sinks] = True
    exact[:, dense_queries.start : dense_queries.stop] = True
    return exact
