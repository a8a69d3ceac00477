"""Latents to twice their width and height, between the two stages. The network is called from diffusers."""

import math

import torch
from torch import Tensor

from ...engine.borrowed import empty_module, filled, module_shapes
from ...engine.checkpoint import Checkpoint
from ...engine.headers import Part
from ...engine.memory import Footprint
from ...engine.numerics import require_finite
from .conditioning import statistics

FEATURE_COPIES = 8  # a residual block's, and those in a convolution library's own layout


def upsampler_footprint(weights: Checkpoint, rows: int, dtype: torch.dtype) -> Footprint:
    """`rows` are those of its result."""
    features = rows * weights.shapes["initial_conv.weight"][0]
    parameters = sum(map(math.prod, weights.shapes.values()))
    return Footprint(fixed=dtype.itemsize * parameters, working=dtype.itemsize * FEATURE_COPIES * features)


class Upsampler:
    def __init__(self, part: Part, vae: Checkpoint, where: torch.device, dtype: torch.dtype) -> None:
        config, weights = part
        network = empty_module("LTX2LatentUpsamplerModel", config)
        self._network, self._dtype = filled(network, weights, module_shapes(network), where, dtype), dtype
        self._mean, self._std = statistics(vae, where)

    @torch.no_grad()
    def __call__(self, latent: Tensor) -> Tensor:
        """Both are normalised [C, T, h, w], though the network's own are not."""
        larger = self._network((latent * self._std + self._mean).to(self._dtype)[None])[0].float()
        require_finite(larger, "the denoise stage (upsampling)", "check the upsampler's file")
        return (larger - self._mean) / self._std
