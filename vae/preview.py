"""`taeh3`, a 10 M parameter convolutional decoder for a quick look. It is causal, so it runs a block at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.checkpoint import Checkpoint, Shapes
from ..engine.device import Device
from ..engine.formats import Format
from ..engine.memory import Footprint
from ..engine.routes import Route
from .config import BLOCK_LATENTS, DROPPED, FRAMES_A_LATENT, VideoConfig
from .decoder import Chunk, Decoder, Grid

RELEASED_WIDTHS = (256, 128, 64, 64)
# A stage's first layer number, and the frames it makes of each. It is three memory blocks, an upsampling, a 1x1
# convolution that grows time, and a 3x3 one.
STAGES = ((3, 1), (9, 2), (15, 2))


def preview_shapes(channels: int, widths: tuple[int, ...] = RELEASED_WIDTHS) -> Shapes:
    biased = {"1": (widths[0], channels), "22": (12, widths[-1])}
    shapes: dict[str, tuple[int, ...]] = {}
    for (first, growth), width, after in zip(STAGES, widths, widths[1:], strict=False):
        for n in range(first, first + 3):
            biased |= {f"{n}.conv.0": (width, 2 * width), f"{n}.conv.2": (width, width), f"{n}.conv.4": (width, width)}
        shapes[f"decoder.{first + 4}.conv.weight"] = (growth * width, width, 1, 1)
        shapes[f"decoder.{first + 5}.weight"] = (after, width, 3, 3)
    for name, sides in biased.items():
        shapes |= {f"decoder.{name}.weight": (*sides, 3, 3), f"decoder.{name}.bias": sides[:1]}
    return shapes


class PreviewDecoder(Decoder):
    name = "preview"
    wide = Format.FP16

    def __init__(self, config: VideoConfig, weights: Checkpoint, route: Route, device: Device) -> None:
        super().__init__(config, weights, route, device)
        self._format = route.outputs
        self._weights = {key: weights.read(key, device.where).to(self._format.dtype) for key in weights.shapes}

    @classmethod
    def footprint(cls, config: VideoConfig, weights: Checkpoint, route: Route, device: Device, grid: Grid) -> Footprint:
        itemsize, frames = route.outputs.dtype.itemsize, FRAMES_A_LATENT * min(BLOCK_LATENTS, grid[0])
        last = frames * math.prod(grid[1:]) * (config.patch // 2) ** 2 * weights.shapes["decoder.22.weight"][1]
        return Footprint(fixed=itemsize * sum(map(math.prod, weights.shapes.values())), working=3 * itemsize * last)

    def chunks(self, latent: Tensor) -> Iterator[Chunk]:
        past: dict[int, Tensor] = {}
        for block in latent.transpose(0, 1).split(BLOCK_LATENTS):
            x = (3 * torch.tanh(block / 3)).to(self._format.dtype, memory_format=torch.channels_last)
            x = self._convolve("1", x).relu_()
            for first, growth in STAGES:
                for n in range(first, first + 3):
                    x = self._remember(n, x, past)
                # Growing time is pointwise, so it can come before the upsampling, on a quarter of the pixels.
                x = self._convolve(f"{first + 4}.conv", x).unflatten(1, (growth, -1)).flatten(0, 1)
                x = F.interpolate(x.contiguous(memory_format=torch.channels_last), scale_factor=2)
                x = self._convolve(f"{first + 5}", x)
            rgb = F.pixel_shuffle(self._convolve("22", x[DROPPED:].relu_()), 2)
            yield Chunk.from_levels(rgb.movedim(1, 3).contiguous().float() * 255)

    def _remember(self, n: int, x: Tensor, past: dict[int, Tensor]) -> Tensor:
        """A residual block that also sees its own input one frame earlier."""
        earlier = torch.cat([past[n] if n in past else torch.zeros_like(x[:1]), x[:-1]])
        past[n] = x[-1:].clone()
        y = self._convolve(f"{n}.conv.0", torch.cat([x, earlier], 1)).relu_()
        return self._convolve(f"{n}.conv.4", self._convolve(f"{n}.conv.2", y).relu_()).add_(x).relu_()

    def _convolve(self, name: str, x: Tensor) -> Tensor:
        weight = self._weights[f"decoder.{name}.weight"]
        return F.conv2d(x, weight, self._weights.get(f"decoder.{name}.bias"), padding=weight.shape[-1] // 2)

    def report(self) -> dict[str, Any]:
        return {"name": self.name, "precision": self._format.value}
