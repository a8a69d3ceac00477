"""The work in a call of attention, for estimates of time."""

from statistics import NormalDist

from .sol import BLOCK, block_count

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
