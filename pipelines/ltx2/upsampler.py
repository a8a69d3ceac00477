"""Latents to twice their width and height, between the two stages."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.headers import Component
from ...engine.memory import Footprint
from ...engine.numerics import require_finite
from .conditioning import statistics
from .upsampler_file import STACKS

GROUPS = 32
FEATURE_COPIES = 8  # a residual block's, and those in a convolution library's own layout


def upsampler_footprint(weights: Checkpoint, rows: int, dtype: torch.dtype) -> Footprint:
    """`rows` are those of its result."""
    features = rows * weights.shapes["initial_conv.weight"][0]
    parameters = sum(map(math.prod, weights.shapes.values()))
    return Footprint(fixed=dtype.itemsize * parameters, working=dtype.itemsize * FEATURE_COPIES * features)


class Upsampler:
    def __init__(self, part: Component, vae: Checkpoint, where: torch.device, dtype: torch.dtype) -> None:
        config, weights = part
        self._weights = {key: weights.read(key, where).to(dtype) for key in weights.shapes}
        self._blocks, self._dtype = config["num_blocks_per_stage"], dtype
        self._doubler = "upsampler.conv" if config["use_rational_resampler"] else "upsampler.0"
        self._mean, self._std = statistics(vae, where)

    @torch.no_grad()
    def __call__(self, latent: Tensor) -> Tensor:
        """Both are normalised [C, T, h, w], though the network's own are not."""
        x = (latent * self._std + self._mean).to(self._dtype)[None]
        x = self._stack(STACKS[0], F.silu(self._normed("initial_conv", "initial_norm", x)))
        frames = F.conv2d(x[0].transpose(0, 1), *self._pair(self._doubler), padding=1)
        x = self._stack(STACKS[1], F.pixel_shuffle(frames, 2).transpose(0, 1)[None])
        larger = F.conv3d(x, *self._pair("final_conv"), padding=1)[0].float()
        require_finite(larger, "the denoise stage (upsampling)", "check the upsampler's file")
        return (larger - self._mean) / self._std

    def _stack(self, name: str, x: Tensor) -> Tensor:
        for n in range(self._blocks):
            hidden = F.silu(self._normed(f"{name}.{n}.conv1", f"{name}.{n}.norm1", x))
            x = F.silu(self._normed(f"{name}.{n}.conv2", f"{name}.{n}.norm2", hidden) + x)
        return x

    def _normed(self, convolution: str, norm: str, x: Tensor) -> Tensor:
        return F.group_norm(F.conv3d(x, *self._pair(convolution), padding=1), GROUPS, *self._pair(norm))

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
