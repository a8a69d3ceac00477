"""Sol attention (arXiv 2607.24027): which pairs of 64-token blocks are computed exactly, and the work that leaves."""

import math
from statistics import NormalDist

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


def block_lengths(rows: int, device: torch.device) -> Tensor:
    return (rows - BLOCK * torch.arange(block_count(rows), device=device)).clamp_max(BLOCK)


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


TRAINED_TAU = 0.88  # released H3 weights keep about as many blocks as random ones do at this share of tau


def expected_density(rows: int, prefix: int, tau: float, *, trained: bool) -> float:
    """The forced pairs of blocks, and of the others a Gaussian's tail past tau."""
    blocks = block_count(rows)
    free = blocks - block_count(prefix)
    routed = max(free - 1, 0) * max(free - 2, 0) / blocks**2  # neither in the prefix nor neighbours
    return 1 - routed * NormalDist().cdf(tau * TRAINED_TAU if trained else tau)


def flops(rows: int, width: int, density: float | None = None) -> float:
    """`width` is that of all heads. A sparse call also reads one pooled key and value for each block."""
    return 4 * rows**2 * width * (1 if density is None else density + 1 / BLOCK)
