"""H3's audio decoder, a mono BigVGAN. Always fp32: in bf16 it comes out about 20 dB too quiet."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ..audio import Sound, fitted

Layer = Callable[[Tensor], Tensor]  # of [stereo channels, features, samples]
Read = Callable[[str], Tensor]


class AudioDecoder:
    def __init__(self, config: dict[str, Any], weights: Checkpoint, device: Device) -> None:
        def read(key: str) -> Tensor:
            return weights.read(key, device.where).float()

        self.sample_rate: int = config["sampling_rate"]
        self._mean, self._std = (
            torch.tensor(config[name], device=device.where)[:, None] for name in ("latents_mean", "latents_std")
        )
        self._layers: list[Layer] = [
            partial(F.conv1d, weight=read("dec_in_proj.weight"), bias=read("dec_in_proj.bias")),
            _convolution(read, "decoder.conv_pre"),
        ]
        branches = config["resblock_dilation_sizes"]
        for level, rate in enumerate(config["decoder_rates"]):
            numbered = enumerate(branches, level * len(branches))
            self._layers += [
                _upsampler(read, f"decoder.ups.{level}.0", rate),
                _mean_of([_branch(read, f"decoder.resblocks.{n}", dilations) for n, dilations in numbered]),
            ]
        self._layers += [_snake(read, "decoder.activation_post"), _convolution(read, "decoder.conv_post", bias=False)]

    @torch.no_grad()
    def __call__(self, latent: Tensor, seconds: float) -> Sound:
        """A normalised latent [2, C, A] as stereo sound, cut or padded to the picture's length."""
        x = latent.to(self._mean.device) * self._std + self._mean
        return fitted(_through(self._layers, x)[:, 0], round(seconds * self.sample_rate))


def _through(layers: list[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _mean_of(branches: list[Layer]) -> Layer:
    return lambda x: sum((branch(x) for branch in branches[1:]), branches[0](x)) / len(branches)


def _branch(read: Read, name: str, dilations: list[int]) -> Layer:
    def unit(n: int, dilation: int) -> Layer:
        layers = [
            _snake(read, f"{name}.activations.{2 * n}"),
            _convolution(read, f"{name}.convs1.{n}", dilation),
            _snake(read, f"{name}.activations.{2 * n + 1}"),
            _convolution(read, f"{name}.convs2.{n}"),
        ]
        return lambda x: _through(layers, x).add_(x)

    return partial(_through, [unit(n, dilation) for n, dilation in enumerate(dilations)])


def _snake(read: Read, name: str) -> Layer:
    """x + sin(ax)^2 / b, at twice the sample rate so that its overtones do not alias. Both filters have 12 taps."""
    frequency, magnitude = (read(f"{name}.act.{part}").exp()[:, None] for part in ("alpha", "beta"))
    width, gain = len(frequency), 1 / (magnitude + 1e-9)
    # Between samples that are doubled lie zeros, so the odd and the even results each meet only six of the taps.
    phases = 2 * read(f"{name}.upsample.filter").view(6, 1, 2).flip(0).permute(2, 1, 0).repeat(width, 1, 1)
    lowpass = read(f"{name}.downsample.lowpass.filter").repeat(width, 1, 1)

    def activation(x: Tensor) -> Tensor:
        x = F.conv1d(F.pad(x, (3, 3), "replicate"), phases, groups=width)
        x = x.unflatten(1, (width, 2)).mT.flatten(2)[..., 1:-1]
        x = (frequency * x).sin_().square_().mul_(gain).add_(x)
        return F.conv1d(F.pad(x, (5, 6), "replicate"), lowpass, stride=2, groups=width)

    return activation


def _convolution(read: Read, name: str, dilation: int = 1, *, bias: bool = True) -> Layer:
    weight, offset = _folded(read, name), read(f"{name}.bias") if bias else None
    return partial(F.conv1d, weight=weight, bias=offset, dilation=dilation, padding=dilation * (weight.shape[2] // 2))


def _upsampler(read: Read, name: str, rate: int) -> Layer:
    weight, offset = _folded(read, name), read(f"{name}.bias")
    return partial(F.conv_transpose1d, weight=weight, bias=offset, stride=rate, padding=(weight.shape[2] - rate) // 2)


def _folded(read: Read, name: str) -> Tensor:
    """A weight from its directions and their lengths."""
    directions = read(f"{name}.weight_v")
    return directions * (read(f"{name}.weight_g") / directions.norm(dim=(1, 2), keepdim=True))
