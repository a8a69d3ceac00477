"""All that happens between two convolutions of a network with GroupNorm, as two passes over features [T, H, W, C].

The first pass finishes a convolution's output and sums it. The second normalises it by the whole clip's statistics.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.device import Device
from ..selftest import self_test

_ERROR_LIMIT = 0.01


def add_and_sum(x: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
    """The torch reference: add to `x` in place, and return sums [parts, 2, C] of its values and of their squares."""
    sums = []
    for n, frame in enumerate(x):
        values = frame + bias if residual is None else frame + bias + residual[n]
        frame.copy_(values)
        sums.append(torch.stack([values.sum((0, 1)), values.square().sum((0, 1))]))
    return torch.stack(sums)


def activate(x: Tensor, scale: Tensor, shift: Tensor, taps: Tensor) -> Tensor:
    """The torch reference: SiLU of `x * scale + shift`, then each channel filtered along time by `taps` [count, C]."""
    out = torch.empty_like(x)
    for n, frame in enumerate(out):
        near = ((t, tap) for t, tap in enumerate(taps, n - len(taps) // 2) if 0 <= t < len(x))
        frame.copy_(functools.reduce(torch.add, (tap * F.silu(x[t] * scale + shift) for t, tap in near)))
    return out


def scale_and_shift(sums: Tensor, cells: int, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The scale and shift [..., C] that give each group mean 0 and variance 1, from sums [..., parts, 2, C]."""
    by_group = sums.sum(-3, dtype=torch.float64).unflatten(-1, (groups, -1))
    mean, square = (by_group.mean(-1, keepdim=True).expand_as(by_group).flatten(-2) / cells).unbind(-2)
    scale = ((square - mean.square()).clamp_min(0) + eps).rsqrt()
    return scale.float(), (-mean * scale).float()


class Passes(NamedTuple):
    """The two passes as they run on one device: the kernels, or the torch references."""

    add_and_sum: Callable[[Tensor, Tensor, Tensor | None], Tensor] = add_and_sum
    activate: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = activate
    notice: str | None = None


@functools.cache
def tested_passes(device: Device, width: int, taps: int, dtype: torch.dtype) -> Passes:
    """The kernels, if the device has them and they pass their self-test. Otherwise the torch references."""
    if not device.kernels:
        return Passes()
    from ..kernels import group_norm as kernels

    def run(passes: Passes) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        shapes = (4, 5, 7, width), (4, 5, 7, width), (width,), (taps, width)
        x, residual, bias, weights = (
            torch.randn(shape, generator=generator).to(device.torch_device) for shape in shapes
        )
        x = x.to(dtype)
        scale, shift = scale_and_shift(passes.add_and_sum(x, bias, residual.to(dtype)), x.numel() // width, width, 0)
        return passes.activate(x, scale, shift, weights)

    ours = Passes(kernels.add_and_sum, kernels.activate)
    if not (failure := self_test(lambda: run(ours), run(Passes()), _ERROR_LIMIT)):
        return ours
    return Passes(
        notice=f"the GroupNorm kernels fail on {device.name} ({failure.phrase}); slower torch code runs instead"
    )
