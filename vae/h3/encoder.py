"""H3's video encoder: a causal 3-d CNN, run on the full decoder's overlapping tiles, whose latents are blended.

Its norms take their statistics from one frame of one tile, so the tiles are part of the result.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.errors import InputError
from ...engine.weights.checkpoint import Checkpoint, Shapes
from .causal_conv import Affine, Border, Features, Operations, Stride
from .config import VideoConfig
from .full import Axis, stitch
from .network import PIXEL_MEAN, PIXEL_STD

# The early levels are large, and a few frames fill a GPU. The late ones are small, and take many tiles at once.
# No batch depends on the memory that is free.
EARLY_LEVELS = 2
EARLY_FRAMES = 7  # or one tile, if it has more
LATE_TILES = 14
FEATURE_COPIES = 5  # in the torch references: the stream, and a convolution's input, output and library's copies


class Level(NamedTuple):
    """Some residual blocks, and then a strided convolution unless both strides are 1."""

    name: str
    width_in: int
    width: int
    stride: Stride


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The sizes of a video encoder."""

    levels: tuple[Level, ...]
    blocks: int  # of a level
    groups: int  # of a norm
    eps: float
    latents: VideoConfig

    @classmethod
    def from_diffusers(cls, config: dict[str, Any]) -> "EncoderConfig":
        """Read diffusers' config, and refuse one that pads or downsamples in another way than H3."""
        widths = config["block_out_channels"]
        strides = list(zip(config["temporal_downsample_factors"], config["spatial_downsample_factors"], strict=True))
        if config.get("spatial_padding_mode", "reflect") != "reflect" or set(strides) - {(1, 1), (1, 2), (2, 2)}:
            raise InputError("this video VAE's encoder does not pad and downsample as H3's does; use a MiniMax H3 VAE")
        levels = enumerate(zip([widths[0], *widths[:-1]], widths, strides, strict=True))
        return cls(
            levels=tuple(Level(f"encoder.down_blocks.{n}", *sizes) for n, sizes in levels),
            blocks=config["layers_per_block"],
            groups=config["norm_num_groups"],
            eps=config.get("norm_eps", 1e-6),
            latents=VideoConfig.from_diffusers(config),
        )

    def residual_blocks(self, level: Level) -> Iterator[tuple[str, int]]:
        """The name of each of a level's blocks, and the width that it takes."""
        return ((f"{level.name}.resnets.{n}", level.width if n else level.width_in) for n in range(self.blocks))

    def shapes(self) -> Shapes:
        """The shape of every tensor, under diffusers' name."""
        first, last, moments = self.levels[0].width, self.levels[-1].width, 2 * self.latents.channels
        cube, point = (3, 3, 3), (1, 1, 1)
        sizes = {"encoder.conv_in": (first, 3, *cube), "encoder.norm_out": (last,)}
        sizes |= {"encoder.conv_out": (moments, last, *cube), "quant_conv": (moments, moments, *point)}
        for level in self.levels:
            width = level.width
            for block, taken in self.residual_blocks(level):
                sizes |= {f"{block}.norm1": (taken,), f"{block}.conv1": (width, taken, *cube)}
                sizes |= {f"{block}.norm2": (width,), f"{block}.conv2": (width, width, *cube)}
                if taken != width:
                    sizes[f"{block}.conv_shortcut"] = (width, taken, *point)
            if level.stride != (1, 1):
                sizes[f"{level.name}.downsamplers.0.conv"] = (width, width, *cube)
        weights = {f"{name}.weight": shape for name, shape in sizes.items()}
        return weights | {f"{name}.bias": shape[:1] for name, shape in sizes.items()}

    def peak_bytes(self, frames: int, height: int, width: int) -> int:
        """The device memory of encoding one block. It is that of fp32, which takes over if fp16 overflows."""
        patch = self.latents.patch
        down, across = (Axis.of(side // patch, patch) for side in (height, width))
        tiles, length, area = len(down.starts) * len(across.starts), frames, down.size * across.size * patch**2
        values = []  # of one tile, at each level
        for level in self.levels:
            values.append(length * area * level.width)
            length, area = math.ceil(length / level.stride[0]), area // level.stride[1] ** 2
        early = min(tiles, _early_tiles(frames)) * max(values[:EARLY_LEVELS])
        late = min(tiles, LATE_TILES) * max(values[EARLY_LEVELS:], default=0)
        features = max(FEATURE_COPIES * early + late, FEATURE_COPIES * late)
        moments = 3 * tiles * length * area * 2 * self.latents.channels
        pixels = 3 * frames * (height * width + min(tiles, LATE_TILES) * down.size * across.size * patch**2)
        return 4 * (sum(map(math.prod, self.shapes().values())) + features + moments) + pixels


class EncoderNetwork:
    """The encoder on a device. Every width is filled with zeros up to the multiple that the operations need."""

    def __init__(
        self, config: EncoderConfig, weights: Checkpoint, operations: Operations, device: torch.device
    ) -> None:
        self._config, self._operations = config, operations
        self._weights: dict[str, Tensor] = {}
        for key in config.shapes():
            x = weights.read(key, device)
            if "norm" in key or key.startswith("quant_conv"):
                self._weights[key] = x.float()
            elif x.ndim == 1:
                self._weights[key] = self._filled(x.float())
            else:
                x = self._filled(self._filled(x.to(operations.dtype).movedim(0, 4)).movedim(0, 4))
                self._weights[key] = x.movedim(3, 0).contiguous()
        self._mean, self._std = (torch.tensor(x, device=device) for x in (PIXEL_MEAN, PIXEL_STD))
        self.convolutions = Counter[str]()  # that have run, by their operands' type and their provider

    def __call__(self, frames: Tensor) -> Tensor:
        """One block's frames, uint8 [F, H, W, 3], as the posterior's means and log variances [T, h, w, 2C]."""
        patch, frames = self._config.latents.patch, frames.to(self._mean.device)
        down, across = (Axis.of(side // patch, patch) for side in frames.shape[1:3])
        ys, xs = ([slice(at * patch, (at + axis.size) * patch) for at in axis.starts] for axis in (down, across))
        tiles = [frames[:, y, x] for y in ys for x in xs]
        batches = (torch.stack(tiles[n : n + LATE_TILES]) for n in range(0, len(tiles), LATE_TILES))
        return stitch([tile for batch in batches for tile in self._moments(batch)], down, across, 1)

    def _moments(self, tiles: Tensor) -> Tensor:
        early = map(self._early, tiles.split(_early_tiles(tiles.shape[1])))
        x = Features(*map(torch.cat, zip(*early, strict=True)))
        for level in self._config.levels[EARLY_LEVELS:]:
            x = self._level(level, x)
        out = self._convolved("encoder.conv_out", self._activated("encoder.norm_out", x)).values
        mixing, bias = self._weights["quant_conv.weight"].flatten(1), self._weights["quant_conv.bias"]
        return F.linear(out[..., : len(bias)], mixing, bias)

    def _early(self, tiles: Tensor) -> Features:
        x = self._convolved("encoder.conv_in", self._padded(self._filled((tiles / 255 - self._mean) / self._std)))
        for level in self._config.levels[:EARLY_LEVELS]:
            x = self._level(level, x)
        return x

    def _level(self, level: Level, x: Features) -> Features:
        """Run a level, whose blocks add to `x` in place."""
        for block, taken in self._config.residual_blocks(level):
            hidden = self._convolved(f"{block}.conv1", self._activated(f"{block}.norm1", x))
            activated = self._activated(f"{block}.norm2", hidden)
            del hidden
            if taken != level.width:
                x = self._convolved(f"{block}.conv_shortcut", self._padded(x.values, border=(0, 0)))
            x = self._convolved(f"{block}.conv2", activated, residual=x.values)
            del activated
        if level.stride == (1, 1):
            return x
        return self._convolved(f"{level.name}.downsamplers.0.conv", self._padded(x.values, border=(0, 1)), level.stride)

    def _activated(self, norm: str, x: Features) -> Tensor:
        """GroupNorm of each frame and SiLU, as a convolution's input."""
        config, gain, bias = self._config, self._weights[f"{norm}.weight"], self._weights[f"{norm}.bias"]
        cells = math.prod(x.values.shape[2:4])
        return self._padded(x.values, self._operations.affine(x.sums, cells, gain, bias, config.groups, config.eps))

    def _padded(self, x: Tensor, norm: Affine | None = None, border: Border = (1, 1)) -> Tensor:
        return self._operations.padded(x, norm, border, self._operations.dtype)

    def _convolved(self, name: str, x: Tensor, stride: Stride = (1, 1), residual: Tensor | None = None) -> Features:
        self.convolutions[f"fp{8 * x.itemsize}:{self._operations.provider}"] += 1
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return Features(*self._operations.convolve(x, weight, bias, stride, residual))

    def _filled(self, x: Tensor) -> Tensor:
        missing = -x.shape[-1] % self._operations.multiple
        return (F.pad(x, (0, missing)) if missing else x).contiguous()


def _early_tiles(frames: int) -> int:
    return max(EARLY_FRAMES // frames, 1)
