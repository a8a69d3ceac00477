"""The operations of H3's video encoder, on features [tiles, T, H, W, C]: normalise, activate and pad, and convolve.

Only a convolution's operands may be fp16. Its sums, its output and the norms' statistics are always fp32, so it rounds
where a TF32 convolution does, and to as many bits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.ops.group_norm import scale_and_shift
from ...engine.runtime.device import Device
from ...engine.selftest import self_test

_ERROR_LIMIT = 1e-3

Affine = tuple[Tensor, Tensor]  # a scale and a shift, [tiles, T, C]
Border = tuple[int, int]  # the cells added before and after, in both directions
Stride = tuple[int, int]  # in time and in space


class Features(NamedTuple):
    """A convolution's output, and the sums [tiles, T, parts, 2, C] of each frame's values and of their squares."""

    values: Tensor
    sums: Tensor


def affine(sums: Tensor, cells: int, gain: Tensor, bias: Tensor, groups: int, eps: float) -> Affine:
    """The torch reference: GroupNorm of each frame, from `Features.sums`. Channels past the gain's get zeros."""
    scale, shift = scale_and_shift(sums[..., : len(gain)], cells, groups, eps)
    filling = 0, sums.shape[-1] - len(gain)
    return F.pad(scale * gain, filling), F.pad(torch.addcmul(bias, shift, gain), filling)


def padded(x: Tensor, norm: Affine | None, border: Border, dtype: torch.dtype) -> Tensor:
    """The torch reference: SiLU of `x * scale + shift` if there is a norm, in a mirrored border."""
    if norm is not None:
        scale, shift = (part[:, :, None, None] for part in norm)
        x = F.silu(torch.addcmul(shift, x, scale), inplace=True)
    if any(border):
        x = F.pad(x.movedim(4, 1), (*border, *border, 0, 0), "reflect").movedim(1, 4)
    return x.to(dtype)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: Stride, residual: Tensor | None) -> Features:
    """The torch reference: a convolution by `weight` [out, t, y, x, C], added in place to any `residual`.

    It is causal, with zeros before the first frame. So a still meets only the last of the taps in time.
    """
    taps = min(weight.shape[1], x.shape[1])
    x = F.pad(x.float(), (0, 0, 0, 0, 0, 0, taps - 1, 0))
    out = F.conv3d(x.movedim(4, 1), weight[:, -taps:].float().movedim(4, 1), bias, (*stride, stride[1])).movedim(1, 4)
    del x
    out = out.contiguous() if residual is None else residual.add_(out)
    lines = out.sum(3), out.square().sum(3)
    return Features(out, torch.stack(lines, 3))


class Operations(NamedTuple):
    """The operations as they run on one device: the kernels in fp16, or the torch references."""

    provider: str = "torch"
    dtype: torch.dtype = torch.float32  # of a convolution's operands
    multiple: int = 1  # that every count of channels must be of
    affine: Callable[[Tensor, int, Tensor, Tensor, int, float], Affine] = affine
    padded: Callable[[Tensor, Affine | None, Border, torch.dtype], Tensor] = padded
    convolve: Callable[[Tensor, Tensor, Tensor, Stride, Tensor | None], tuple[Tensor, Tensor]] = convolve
    notice: str | None = None


def kernel_operations(device: Device) -> Operations:
    """The kernels, with this device's tiling."""
    from .kernels import causal_conv as kernels

    convolve = functools.partial(kernels.convolve, tiling=kernels.tiling_for(device))
    return Operations("triton", torch.float16, kernels.MULTIPLE, kernels.affine, kernels.padded, convolve)


@functools.cache
def tested_operations(device: Device) -> Operations:
    """The kernels, if the device has them and they pass their self-test. Otherwise the torch references, in fp32."""
    if not device.kernels:
        return Operations()

    def run(operations: Operations, on: torch.device) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        shapes = (1, 3, 17, 18, 48), (1, 3, 48), (1, 3, 48), (144, 3, 3, 3, 48), (144,), (1, 2, 17, 18, 144)
        x, scale, shift, weight, bias, residual = (torch.randn(shape, generator=generator).to(on) for shape in shapes)
        x = operations.padded(x, (scale, shift), (1, 1), torch.float16)
        values, sums = operations.convolve(x, (weight / 32).half(), bias, (2, 1), residual)
        norm = operations.affine(sums, 17 * 18, bias, bias.flip(0), 8, 1e-6)
        return torch.cat([values.flatten(), *(4 * part.flatten() for part in norm)])  # they are far fewer

    ours, expected = kernel_operations(device), run(Operations(), torch.device("cpu"))
    if not (failure := self_test(lambda: run(ours, device.torch_device), expected, _ERROR_LIMIT)):
        return ours
    return Operations(
        notice=f"the VAE encoder's kernels fail on {device.name} ({failure.phrase}); slower fp32 code runs"
    )
