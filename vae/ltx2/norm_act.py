"""All that happens between two of the conv decoder's convolutions, as one operation. Tensors are [T, H, W, C]."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.runtime.device import Device
from ..decoder import require_agreement
from .config import NORM_EPS, Stride


class ConvOutput(NamedTuple):
    """A convolution's output, before its bias is added and each cell's channels are spread over `stride` cells."""

    values: Tensor
    bias: Tensor  # fp32
    stride: Stride = (1, 1, 1)
    skipped: int = 0  # frames at the start that are no part of the clip

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape once the channels are spread, without the skipped frames."""
        (frames, height, width, channels), (t, y, x) = self.values.shape, self.stride
        return frames * t - self.skipped, height * y, width * x, channels // (t * y * x)


class Shortcut(NamedTuple):
    """The residual stream of a stage, which keeps only the frames that later convolutions have yet to add."""

    ring: Tensor  # frame n of the residual stream is at n % len(ring)
    first: int  # the number of the first frame at hand
    adds: bool  # false where the stream begins


def reference(conv: ConvOutput, residual: Shortcut | None, normed: bool, out: Tensor) -> Tensor:
    """The torch reference: bias, depth to space, the residual (updated in place), then RMSNorm and SiLU if `normed`."""
    t, y, x = conv.stride
    for n, frame in enumerate(out):
        coarse, phase = divmod(n + conv.skipped, t)
        cells = conv.values[coarse].unflatten(2, (t, y, x, -1))[:, :, phase] + conv.bias.view(t, y, x, -1)[phase]
        values = cells.transpose(1, 2).reshape(frame.shape)
        if residual:
            slot = residual.ring[(residual.first + n) % len(residual.ring)]
            slot.copy_(values.add_(slot) if residual.adds else values)
        frame.copy_(F.silu(F.rms_norm(values, values.shape[2:], eps=NORM_EPS)) if normed else values)
    return out


def provider(device: Device, dtype: torch.dtype) -> str:
    """Whose code runs `norm_act`. fp32 always takes torch, being what `validate-vae` holds the kernel to."""
    return "h3gen" if device.kernels and dtype != torch.float32 else "torch"


def norm_act(conv: ConvOutput, residual: Shortcut | None, normed: bool, out: Tensor, device: Device) -> Tensor:
    """Compute `reference` into `out`, with the kernel where there is one."""
    if provider(device, out.dtype) == "torch":
        return reference(conv, residual, normed, out)
    from .kernels.norm_act import norm_act as kernel

    return kernel(conv.values, conv.bias, conv.stride, conv.skipped, residual, normed, out)


@functools.cache
def self_test(device: Device, width: int, dtype: torch.dtype) -> None:
    """Check the kernel against its torch reference, once, if this device uses it."""
    if provider(device, dtype) == "h3gen":
        generator, shapes = torch.Generator().manual_seed(0), [(2, 1, 19, 8 * width), (8 * width,), (3, 2, 38, width)]
        values, bias, ring = (
            torch.randn(shape, generator=generator).to(device.torch_device, dtype) for shape in shapes
        )
        conv = ConvOutput(values, bias.float(), (2, 2, 2), 1)
        expected = reference(conv, Shortcut(ring.clone(), 2, True), True, torch.empty_like(ring))
        out = torch.empty_like(ring)
        require_agreement(lambda: norm_act(conv, Shortcut(ring, 2, True), True, out, device), expected, device)
