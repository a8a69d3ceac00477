"""All that happens between two of the conv decoder's convolutions, as one operation. Tensors are [T, H, W, C]."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.runtime.device import Device
from ..decoder import require_agreement
from .config import Stride

EPS = 1e-8


class Raw(NamedTuple):
    """A convolution's output, before its bias is added and each cell's channels are spread over `stride` cells."""

    values: Tensor
    bias: Tensor  # fp32
    stride: Stride = (1, 1, 1)
    skipped: int = 0  # frames at the start that are no part of the clip

    @property
    def shape(self) -> tuple[int, int, int, int]:
        (frames, height, width, channels), (t, y, x) = self.values.shape, self.stride
        return frames * t - self.skipped, height * y, width * x, channels // (t * y * x)


class Shortcut(NamedTuple):
    ring: Tensor  # frame n of the residual stream is at n % len(ring)
    first: int  # the number of the first frame at hand
    adds: bool  # false where the stream begins


def reference(raw: Raw, residual: Shortcut | None, normed: bool, out: Tensor) -> Tensor:
    """Bias, depth to space, the residual (updated in place), and then RMS norm and SiLU if `normed`."""
    t, y, x = raw.stride
    for n, frame in enumerate(out):
        coarse, phase = divmod(n + raw.skipped, t)
        cells = raw.values[coarse].unflatten(2, (t, y, x, -1))[:, :, phase] + raw.bias.view(t, y, x, -1)[phase]
        values = cells.transpose(1, 2).reshape(frame.shape)
        if residual:
            slot = residual.ring[(residual.first + n) % len(residual.ring)]
            slot.copy_(values.add_(slot) if residual.adds else values)
        frame.copy_(F.silu(F.rms_norm(values, values.shape[2:], eps=EPS)) if normed else values)
    return out


def provider(device: Device, dtype: torch.dtype) -> str:
    """fp32 is the reference that `validate-vae` holds the kernel to."""
    return "h3gen" if device.kernels and dtype != torch.float32 else "torch"


def norm_act(raw: Raw, residual: Shortcut | None, normed: bool, out: Tensor, device: Device) -> Tensor:
    if provider(device, out.dtype) == "torch":
        return reference(raw, residual, normed, out)
    from .kernels.norm_act import norm_act

    return norm_act(raw, residual, normed, out)


@functools.cache
def self_test(device: Device, width: int, dtype: torch.dtype) -> None:
    if provider(device, dtype) == "h3gen":
        generator, shapes = torch.Generator().manual_seed(0), [(2, 1, 19, 8 * width), (8 * width,), (3, 2, 38, width)]
        values, bias, ring = (
            torch.randn(shape, generator=generator).to(device.torch_device, dtype) for shape in shapes
        )
        raw = Raw(values, bias.float(), (2, 2, 2), 1)
        expected = reference(raw, Shortcut(ring.clone(), 2, True), True, torch.empty_like(ring))
        out = torch.empty_like(ring)
        require_agreement(lambda: norm_act(raw, Shortcut(ring, 2, True), True, out, device), expected, device)
