"""What LTX-2 does to q and k before they meet: RMSNorm across all heads, then a rotation that differs in each."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.runtime.device import Device


@dataclass(frozen=True)
class Rotary:
    """Pair j of a row turns by `frequencies[j]` times one of the row's positions. The last pair takes the last axis,
    the one before it the axis before, and so on round. A pair is a channel and the one half a head further on.

    The angles are made where they are used, since their tables would be twice the size of q.
    """

    positions: Tensor  # fp32 [rows, axes]
    frequencies: Tensor  # fp32 [width / 2]

    def angles(self) -> Tensor:
        pairs, axes = len(self.frequencies), self.positions.shape[1]
        return self.positions[:, (torch.arange(pairs, device=self.positions.device) - pairs) % axes] * self.frequencies


def normalise(x: Tensor, gains: Tensor, eps: float, rotary: Rotary | None, device: Device) -> None:
    """In place on x [rows, parts, heads, size], with fp32 gains [parts, heads x size]. The parts are q, k or both."""
    if device.kernels:
        from .kernels.qk_norm_rope import normalise as kernel

        positions, frequencies = (rotary.positions, rotary.frequencies) if rotary else (None, None)
        kernel(x, gains, eps, positions, frequencies)
    else:
        x.copy_(normalised(x, gains, eps, rotary))


def normalised(x: Tensor, gains: Tensor, eps: float, rotary: Rotary | None) -> Tensor:
    """The twin, in fp32."""
    y = (F.rms_norm(x.float().flatten(2), gains.shape[1:], eps=eps) * gains).view(x.shape)
    if rotary is None:
        return y
    (first, second), angles = y.chunk(2, 3), rotary.angles().view(len(x), 1, x.shape[2], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 3)
