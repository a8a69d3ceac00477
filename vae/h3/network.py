"""The transformer that H3's full and fast decoders share, and their common base class."""

import functools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Generic

import torch
from torch import Tensor

from ...attention import grouped
from ...attention.call import HeadTransform, Rope
from ...attention.grouped import Groups
from ...engine.errors import InputError
from ...engine.ops.formats import MX_GROUP, Format, Operand
from ...engine.ops.linear import Linear
from ...engine.ops.precision import LinearScheme, choose_scheme, plain_scheme
from ...engine.ops.residual import ResidualStream
from ...engine.ops.rowwise import Norm
from ...engine.runtime.device import Device
from ...engine.runtime.graphs import GraphCache, Output
from ...engine.runtime.memory import Footprint, swiglu_bytes
from ...engine.runtime.offload import Linears, OffloadedBlocks
from ...engine.weights.checkpoint import Checkpoint
from ..decoder import Decoder, Grid, require_agreement
from .config import FRAMES_A_LATENT, VideoConfig

PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)
_LINEARS = ("attn.to_qkv", "attn.to_out", "ff.w1", "ff.w2")
_VECTORS = ("norm2.weight", "scale1", "scale2")


class Layer:
    """One layer's weights from its first norm on. A decoder applies that norm, which may be fused with other work."""

    def __init__(self, network: "Network", linears: Linears, vectors: Sequence[Tensor]) -> None:
        self._network = network
        self.qkv, self.out, self.up, self.down = linears
        self.norm2, self.scale1, self.scale2 = Norm(vectors[0], network.config.eps), *vectors[1:]

    def attend(self, x: Operand, transform: HeadTransform, groups: Groups, totals: Tensor | None = None) -> Tensor:
        """Attention's output [tokens, heads, size], within each group. `totals` is as in `grouped.attend`."""
        config, device = self._network.config, self._network.device
        q, k, v = self.qkv(x).view(-1, 3, config.heads, config.head_size).unbind(1)
        self._network.attention_calls[f"dense:{grouped.provider(device, config.head_size, q.dtype)}"] += 1
        return grouped.attend(q, transform, transform.applied(k[None], device)[0], v, groups, device, totals)

    def finish(self, stream: ResidualStream, attended: Tensor) -> None:
        """Add attention's projected output to the stream, and then the feed-forward's."""
        stream.add(self.out(attended.flatten(1)), self.scale1)
        hidden = self.up.swiglu(stream.norm(self.norm2, self.up.takes), self.down.takes)
        stream.add(self.down(hidden), self.scale2)


class Network:
    """The decoders' transformer. Its stream, norms and embedding are fp32, and its layers' GEMMs follow `scheme`."""

    def __init__(
        self, config: VideoConfig, weights: Checkpoint, scheme: LinearScheme, device: Device, offloaded: int = 0
    ) -> None:
        self.config, self.scheme, self.device, self.offloaded = config, scheme, device, offloaded
        self.linear_calls: Counter[str] = Counter()
        self.attention_calls: Counter[str] = Counter()

        def read(name: str) -> Tensor:
            return weights.read(name, device.torch_device).float()

        def linear(name: str) -> Linear:
            weight, bias = (weights.read(f"{name}.{part}", device.torch_device) for part in ("weight", "bias"))
            return Linear(weight, _scheme_for(weight, scheme), device, bias=bias, calls=self.linear_calls)

        self.first_norms = [Norm(read(f"blocks.{n}.norm1.weight")[None], config.eps) for n in range(config.layers)]
        self._vectors = [[read(f"blocks.{n}.{name}")[None] for name in _VECTORS] for n in range(config.layers)]
        self._linears = OffloadedBlocks(
            lambda n: tuple(linear(f"blocks.{n}.{name}") for name in _LINEARS), config.layers, offloaded, device
        )

        # De-normalising, the 1x1x1 convolution and the embedding are one affine map.
        mean, std = (torch.tensor(values, device=device.torch_device) for values in (config.mean, config.std))
        mix, embed = read("post_quant_conv.weight").flatten(1), read("x_embedder.weight")
        self._embed_weight = (embed @ mix * std).T
        self._embed_bias = embed @ (mix @ mean + read("post_quant_conv.bias")) + read("x_embedder.bias")
        registers = read("register_tokens")[0]
        self._global_tokens = torch.cat([registers, registers.new_zeros(1, config.width)])

        # The head gives levels 0..255 with colour last, as frames are stored. bf16 has too few bits for those.
        colour_mean, colour_std = (
            255 * torch.tensor(values, device=device.torch_device) for values in (PIXEL_MEAN, PIXEL_STD)
        )
        weight = read("proj_out.weight").unflatten(0, (3, -1)).transpose(0, 1) * colour_std[:, None]
        bias = read("proj_out.bias").view(3, -1).T * colour_std + colour_mean
        head_scheme = plain_scheme(Format.FP32 if scheme.outputs is Format.FP32 else Format.FP16)
        self.levels_dtype = head_scheme.outputs.dtype
        self._head = Linear(weight.flatten(0, 1), head_scheme, device, bias=bias.flatten())
        self._head_norm = Norm(read("norm_out.weight")[None], config.eps, read("norm_out.bias")[None], centred=True)

    def layers(self) -> Iterator[Layer]:
        """The layers in turn. Each has its weights on the device until the next is asked for."""
        for linears, vectors in zip(self._linears, self._vectors, strict=True):
            yield Layer(self, linears, vectors)

    def embed(self, latents: Tensor) -> ResidualStream:
        """Embed normalised latents [batch, C, t, h, w] as one sequence: each one's global tokens, then its voxels."""
        voxels = torch.addmm(self._embed_bias, latents.movedim(1, -1).flatten(0, 3), self._embed_weight)
        tokens = self._global_tokens.expand(len(latents), -1, -1)
        x = torch.cat([tokens, voxels.unflatten(0, (len(latents), -1))], 1)
        return ResidualStream(x.flatten(0, 1), self.device)

    def head(self, stream: ResidualStream) -> Tensor:
        """The levels of each token's pixels."""
        return self._head(stream.norm(self._head_norm, self._head.takes))

    def frames(self, voxels: Tensor, h: int, w: int) -> Tensor:
        """Arrange the head's output [batch, t * h * w, levels] as frames [batch, 4t, 16h, 16w, 3]."""
        batch, patch = len(voxels), self.config.patch
        cells = voxels.view(batch, -1, h, w, FRAMES_A_LATENT, patch, patch * 3)
        return cells.permute(0, 1, 4, 2, 5, 3, 6).reshape(batch, -1, h * patch, w * patch, 3)

    def transform(self, cells: tuple[Tensor, ...], extents: tuple[int, ...], tokens: Tensor) -> HeadTransform:
        """The norm and RoPE of q and k, for the `tokens` with those indices in one latent's sequence.

        `cells` holds the coordinates along each axis, counted within that axis's extent.
        """
        angles = rope_angles(self.config, cells, extents).flatten(0, 2)
        angles = torch.cat([angles.new_zeros(self.config.global_tokens, angles.shape[1]), angles])
        angles = angles.to(self.device.torch_device)[tokens]
        rope = Rope.from_angles(angles, self.config.head_size, self.scheme.outputs.dtype)
        return HeadTransform(self.config.eps, rope=rope)


def _scheme_for(weight: Tensor, scheme: LinearScheme) -> LinearScheme:
    """The scheme of one of a layer's linears. Quack's GEMM is faster than the plain one only where a linear widens."""
    outputs, inputs = weight.shape
    return plain_scheme(scheme.outputs) if scheme.gemm == "quack" and outputs <= inputs else scheme


def rope_angles(config: VideoConfig, cells: tuple[Tensor, ...], extents: tuple[int, ...]) -> Tensor:
    """RoPE's angles [t, h, w, pairs]: each cell's centre in (-1, 1), axis by axis, at each frequency."""
    count = int(config.head_size * config.rope_share) // 6
    frequencies = config.rope_theta ** (-torch.arange(count) / count)
    centres = [(2 * index + 1) / extent - 1 for index, extent in zip(cells, extents, strict=True)]
    grid = torch.stack(torch.meshgrid(*centres, indexing="ij"), -1)
    return (2 * math.pi * grid[..., None] * frequencies).flatten(3)


class FusedDecoder(Decoder, Generic[Output]):
    """The base of the decoders that run `Network` with fused kernels, as CUDA Graphs."""

    def __init__(
        self,
        config: VideoConfig,
        weights: Checkpoint,
        scheme: LinearScheme,
        device: Device,
        *,
        graphs: bool = True,
        offloaded: int = 0,
    ) -> None:
        """Load the weights. `offloaded` layers stay in host memory, which rules out graphs."""
        super().__init__(config, weights, scheme, device)
        self.network = Network(config, weights, scheme, device, offloaded)
        counters = self.network.linear_calls, self.network.attention_calls
        self.graphs: GraphCache[Output] = GraphCache(device, counters, enabled=graphs and not offloaded)

    @classmethod
    def footprint(
        cls, config: VideoConfig, weights: Checkpoint, scheme: LinearScheme, device: Device, grid: Grid
    ) -> Footprint:
        width, hidden = config.width, config.expansion * config.width
        layer = (4 * width + 3 * hidden) * width * scheme.weights.dtype.itemsize
        token_bytes = 6 * width * scheme.outputs.dtype.itemsize + swiglu_bytes(hidden, scheme, device)
        working = cls._working_bytes(config, grid, token_bytes, scheme)
        return Footprint(layers=(layer,) * config.layers, working=working, graphs=True)

    @staticmethod
    @abstractmethod
    def _working_bytes(config: VideoConfig, grid: Grid, token_bytes: int, scheme: LinearScheme) -> int:
        """The memory of a decode beside the weights, given a layer's temporaries for one token."""

    @classmethod
    def scheme(cls, precision: str, config: VideoConfig, device: Device) -> LinearScheme:
        if precision == "quack":
            if device.capability < 90 or find_spec("quack") is None:
                raise InputError(
                    "quack needs a Hopper or Blackwell GPU and `pip install 'quack-kernels[cu13]'`; use auto"
                )
            return replace(plain_scheme(cls.half_format), name=f"{cls.half_format.value}:quack", gemm="quack")
        if precision in ("int8", "fp8"):
            scheme = choose_scheme(precision, device, [config.width])
        else:
            scheme = super().scheme(precision, config, device)
        if not device.kernels or config.width % MX_GROUP:
            return scheme
        if scheme.name == "fp8" and device.capability == 90:  # at this depth torch's GEMM is the faster, SwiGLU aside
            return replace(scheme, gemm="scaled_mm", swiglu_epilogue=True)
        return replace(scheme, swiglu_epilogue=scheme.name in ("bf16", "fp16"))

    @classmethod
    def tested_scheme(cls, precision: str, config: VideoConfig, device: Device) -> LinearScheme:
        scheme = super().tested_scheme(precision, config, device)
        self_test(device, config.head_size, scheme.outputs.dtype)
        return scheme

    def reset_counts(self) -> None:
        """Start the counters that `report` gives from zero."""
        for counter in (self.network.linear_calls, self.network.attention_calls, self.graphs.events):
            counter.clear()

    def report(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "precision": self.network.scheme.name,
            "linears": dict(self.network.linear_calls),
            "attention": dict(self.network.attention_calls),
            "streamed_layers": self.network.offloaded,
            "graphs": {event: self.graphs.events[event] for event in ("captured", "replayed")},
        }


@functools.cache
def self_test(device: Device, head_size: int, dtype: torch.dtype) -> None:
    """Check the grouped attention kernel against its torch reference, once, if this device uses it."""
    if grouped.provider(device, head_size, dtype) != "h3gen":
        return
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 150, 2, head_size, generator=generator).to(device.torch_device, dtype)
    angles = torch.randn(150, head_size // 4, generator=generator).to(device.torch_device)
    transform = HeadTransform(1e-5, rope=Rope.from_angles(angles, head_size, dtype))
    groups = grouped.Groups.of([(torch.arange(150), [range(150)])], device.torch_device)

    def kernel() -> Tensor:
        return grouped.attend(q, transform, transform.applied(k[None], device)[0], v, groups, device)

    expected = grouped.reference(q, transform, transform(k[None])[0], v.float(), groups)
    require_agreement(kernel, expected, device, limit=0.02)
