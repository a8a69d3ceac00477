"""How 8-bit attention rounds its operands. The twin of `kernels/prepare.py`."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.device import Device
from ..engine.formats import FP8_MAX, INT8_MAX, TINY
from .sol import to_blocks


def pv_dtype(device: Device) -> torch.dtype:
    """The type of the weights and values. A CPU imitates FP8, so that it shows the error of the fastest GPUs."""
    return torch.float16 if device.is_gpu and not device.has_fp8 else torch.float8_e4m3fn


def centre_stride(rows: int) -> int:
    """Keys are centred on a sample of 1,024 or more, one from each run of this many rows, which saves a pass.

    Any centre gives the same softmax. This one leaves a rounding error within 0.2% of the true mean's.
    """
    return max(rows // 1024, 1)


def centre_rows(rows: int, where: torch.device) -> Tensor:
    """The place within a run moves on, or the sample could lock onto one column of a picture."""
    every = centre_stride(rows)
    run = torch.arange(rows // every, device=where)
    return run * every + run % every


@functools.cache
def hadamard(size: int, where: torch.device) -> Tensor:
    """A signed Hadamard matrix of +-1 (block-diagonal if `size` is no power of two), exact in bf16.

    Late H3 blocks pack most of k into four channels. Rotating q and k alike keeps their products and spreads that
    energy over all of INT8's channels. The random signs stop a constant row from landing in a single one.
    """
    matrix = torch.ones(1, 1)
    while size % (2 * len(matrix)) == 0:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (torch.block_diag(*[matrix] * (size // len(matrix))) * signs).to(where, torch.bfloat16)


@dataclass(frozen=True)
class Rounding:
    """Each method takes fp32 [heads, rows, size] and gives back the rounded values, still in fp32."""

    pv: torch.dtype

    def queries(self, q: Tensor) -> Tensor:
        """Rotated, then INT8 with a scale for each row."""
        return _int8(_rotate(q), (2,))

    def keys(self, k: Tensor) -> Tensor:
        """Rotated, then INT8 with a scale for each block."""
        return _int8(to_blocks(_rotate(k)), (2, 3)).flatten(1, 2)[:, : k.shape[1]]

    def values(self, v: Tensor) -> Tensor:
        """A scale for each channel."""
        scale = v.abs().amax(1, keepdim=True).clamp_min(TINY) / FP8_MAX
        return (v / scale).clamp(-FP8_MAX, FP8_MAX).to(self.pv).float() * scale

    def weights(self, p: Tensor) -> Tensor:
        """Softmax weights of at most 1, scaled to use E4M3's whole range."""
        return (p * FP8_MAX).to(self.pv).float() / FP8_MAX


def _rotate(x: Tensor) -> Tensor:
    size = x.shape[-1]
    return x.bfloat16().float() @ hadamard(size, x.device).float() / math.sqrt(size & -size)


def _int8(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    scale = x.abs().amax(dims, keepdim=True).clamp_min(TINY) / INT8_MAX
    return (x / scale).round() * scale
