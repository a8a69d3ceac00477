"""LTX-2's QK-norm and RoPE: RMSNorm across all heads, then a rotation that differs in each head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.runtime.device import Device


@dataclass(frozen=True)
class Rotary:
    """LTX-2's RoPE, as positions and frequencies. Tables of its angles would be twice the size of q.

    Pair j of a token turns by `frequencies[j]` times one of the token's positions. The last pair takes the last axis,
    the one before it the axis before, and so on round. A pair is a channel and the one half a head further on.
    """

    positions: Tensor  # fp32 [tokens, axes]
    frequencies: Tensor  # fp32 [width / 2]

    def angles(self) -> Tensor:
        pairs, axes = len(self.frequencies), self.positions.shape[1]
        return self.positions[:, (torch.arange(pairs, device=self.positions.device) - pairs) % axes] * self.frequencies


def normalise(x: Tensor, weights: Tensor, eps: float, rotary: Rotary | None, device: Device) -> None:
    """Normalise and rotate x [tokens, parts, heads, size] in place.

    The parts are q, k or both, and the norm's `weights` are fp32 [parts, heads x size].
    """
    if device.kernels:
        from .kernels.qk_norm_rope import normalise as kernel

        positions, frequencies = (rotary.positions, rotary.frequencies) if rotary else (None, None)
        kernel(x, weights, eps, positions, frequencies)
    else:
        x.copy_(normalised(x, weights, eps, rotary))


def normalised(x: Tensor, weights: Tensor, eps: float, rotary: Rotary | None) -> Tensor:
    """The torch reference of `normalise`, which returns its result in fp32."""
    y = (F.rms_norm(x.float().flatten(2), weights.shape[1:], eps=eps) * weights).view(x.shape)
    if rotary is None:
        return y
    (first, second), angles = y.chunk(2, 3), rotary.angles().view(len(x), 1, x.shape[2], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 3)
