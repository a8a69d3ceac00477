"""The vocoder's generator in both families' audio decoders: HiFi-GAN, or BigVGAN with its snake activations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..engine.weights.checkpoint import Shapes

Tensors = Mapping[str, Tensor]
TAPS = 12  # of the filters on either side of a snake


class Names(NamedTuple):
    """A checkpoint's names for the layers, as templates.

    A residual block is several units, each of two sides, 1 and 2. `count` numbers the sides of a whole block.
    """

    first: str
    upsampler: str  # with {level}
    convolution: str  # with {block}, {unit} and {side}
    activation: str  # with those, or {count}
    last_activation: str
    last: str
    lowpass: str  # within an activation


@dataclass(frozen=True, kw_only=True)
class Generator:
    """A generator's sizes. Each level upsamples by its rate, halves the width, and averages some residual blocks."""

    names: Names
    inputs: int
    width: int
    outputs: int
    rates: Sequence[int]
    rate_kernels: Sequence[int]
    kernels: Sequence[int]  # of a level's blocks
    dilations: Sequence[Sequence[int]]  # of each block's units
    slope: float | None = None  # of leaky ReLUs; without one, the activations are snakes
    last_bias: bool = False

    def __post_init__(self) -> None:
        levels = zip(self.rates, self.rate_kernels, strict=True)
        if not all(isinstance(rate, int) and 0 < rate <= size for rate, size in levels):
            raise ValueError("the upsampling rates do not suit their kernels")

    def shapes(self) -> Shapes:
        """The shape of every tensor."""
        names, width = self.names, self.width
        shapes: dict[str, tuple[int, ...]]
        shapes = {f"{names.first}.weight": (width, self.inputs, 7), f"{names.first}.bias": (width,)}
        for level, size in enumerate(self.rate_kernels):
            name, width = names.upsampler.format(level=level), width // 2
            shapes |= {f"{name}.weight": (self.width >> level, width, size), f"{name}.bias": (width,)}
            for branch, (size, _) in enumerate(zip(self.kernels, self.dilations, strict=True)):
                for unit in self._units(level, branch):
                    for activation, name, _ in unit:
                        shapes |= {f"{name}.weight": (width, width, size), f"{name}.bias": (width,)}
                        shapes |= self._activation_shapes(activation, width)
        shapes |= {f"{names.last}.weight": (self.outputs, width, 7)}
        if self.last_bias:
            shapes[f"{names.last}.bias"] = (self.outputs,)
        return shapes | self._activation_shapes(names.last_activation, width)

    def __call__(self, weights: Tensors, x: Tensor) -> Tensor:
        """Turn features [batch, inputs, T] into a waveform [batch, outputs, T times every rate]."""
        names = self.names
        x = _convolve(weights, names.first, x)
        for level, rate in enumerate(self.rates):
            if self.slope is not None:
                x = F.leaky_relu(x, self.slope)
            weight, bias = (weights[f"{names.upsampler.format(level=level)}.{part}"] for part in ("weight", "bias"))
            x = F.conv_transpose1d(x, weight, bias, rate, (weight.shape[2] - rate) // 2)
            x = self._level(weights, level, x)
        x = self._activate(weights, names.last_activation, x) if self.slope is None else F.leaky_relu(x, 0.01)
        return _convolve(weights, names.last, x)

    def _level(self, weights: Tensors, level: int, start: Tensor) -> Tensor:
        """The mean of a level's residual blocks, which all read `start`."""
        total = start.new_zeros(start.shape)
        for branch in range(len(self.kernels)):
            x = start
            for unit in self._units(level, branch):
                change = x
                for activation, name, dilation in unit:
                    change = _convolve(weights, name, self._activate(weights, activation, change), dilation)
                x = change.add_(x)
            total += x
        return total.div_(len(self.kernels))

    def _units(self, level: int, branch: int) -> Iterator[list[tuple[str, str, int]]]:
        """A residual block's units, as each side's activation name, convolution name and dilation."""
        names, block = self.names, level * len(self.kernels) + branch
        for unit, dilation in enumerate(self.dilations[branch]):
            sides = [{"block": block, "unit": unit, "side": 1 + n, "count": 2 * unit + n} for n in range(2)]
            yield [
                (names.activation.format(**side), names.convolution.format(**side), spacing)
                for side, spacing in zip(sides, (dilation, 1), strict=True)
            ]

    def _activation_shapes(self, name: str, width: int) -> dict[str, tuple[int, ...]]:
        if self.slope is not None:
            return {}
        filters = {f"{name}.{part}.filter": (1, 1, TAPS) for part in ("upsample", self.names.lowpass)}
        return {f"{name}.act.alpha": (width,), f"{name}.act.beta": (width,), **filters}

    def _activate(self, weights: Tensors, name: str, x: Tensor) -> Tensor:
        """A leaky ReLU, or a snake: x + sin(ax)^2 / b, at twice the sample rate so that its overtones do not alias."""
        if self.slope is not None:
            return F.leaky_relu(x, self.slope)
        a, b = (weights[f"{name}.act.{part}"].exp()[:, None] for part in ("alpha", "beta"))
        up, down = (weights[f"{name}.{part}.filter"] for part in ("upsample", self.names.lowpass))
        # Doubling the rate puts zeros between the samples, so odd and even results each meet only half of the taps.
        phases = 2 * up.view(-1, 1, 2).flip(0).permute(2, 1, 0)
        x = F.conv1d(F.pad(x, (3, 3), "replicate"), phases.repeat(len(a), 1, 1), groups=len(a))
        x = x.unflatten(1, (-1, 2)).mT.flatten(2)[..., 1:-1]
        x = x.addcdiv((a * x).sin_().square_(), b + 1e-9)
        return F.conv1d(F.pad(x, (5, 6), "replicate"), down.expand(len(a), 1, -1), stride=2, groups=len(a))


def _convolve(weights: Tensors, name: str, x: Tensor, dilation: int = 1) -> Tensor:
    return F.conv1d(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), padding="same", dilation=dilation)
