"""What the two decoders built on `Network` have in common: the choice of route, the graphs and the report."""

import functools
from abc import abstractmethod
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Generic

import torch
from torch import Tensor

from ...attention import grouped
from ...attention.heads import HeadTransform, Rope
from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ...engine.errors import InputError
from ...engine.formats import MX_GROUP
from ...engine.graphs import GraphCache, Output
from ...engine.memory import Footprint, swiglu_bytes
from ...engine.routes import LinearScheme, choose_scheme, plain_scheme
from ..decoder import Decoder, Grid
from ..kernel_check import require_agreement
from .config import VideoConfig
from .network import Network


class FusedDecoder(Decoder, Generic[Output]):
    def __init__(
        self,
        config: VideoConfig,
        weights: Checkpoint,
        route: LinearScheme,
        device: Device,
        *,
        graphs: bool = True,
        streamed: int = 0,
    ) -> None:
        """`streamed` layers stay in host memory, which rules out graphs."""
        super().__init__(config, weights, route, device)
        self.network = Network(config, weights, route, device, streamed)
        counters = self.network.linear_calls, self.network.attention_calls
        self.graphs: GraphCache[Output] = GraphCache(device, counters, enabled=graphs and not streamed)

    @classmethod
    def footprint(
        cls, config: VideoConfig, weights: Checkpoint, route: LinearScheme, device: Device, grid: Grid
    ) -> Footprint:
        width, hidden = config.width, config.expansion * config.width
        layer = (4 * width + 3 * hidden) * width * route.weights.dtype.itemsize
        row = 6 * width * route.outputs.dtype.itemsize + swiglu_bytes(hidden, route, device)
        working = cls._working_bytes(config, grid, row, route)
        return Footprint(layers=(layer,) * config.layers, working=working, graphs=True)

    @staticmethod
    @abstractmethod
    def _working_bytes(config: VideoConfig, grid: Grid, row: int, route: LinearScheme) -> int:
        """`row` is a layer's temporaries for one row."""

    @classmethod
    def route(cls, precision: str, config: VideoConfig, device: Device) -> LinearScheme:
        if precision == "quack":
            if device.capability < 90 or find_spec("quack") is None:
                raise InputError(
                    "quack needs a Hopper or Blackwell GPU and `pip install 'quack-kernels[cu13]'`; use auto"
                )
            return replace(plain_scheme(cls.wide), name=f"{cls.wide.value}:quack", gemm="quack")
        eight_bit = precision in ("int8", "fp8")
        route = (
            choose_scheme(precision, device, [config.width]) if eight_bit else super().route(precision, config, device)
        )
        if not device.kernels or config.width % MX_GROUP:
            return route
        if route.name == "fp8" and device.capability == 90:  # at this depth torch's GEMM is the faster, SwiGLU aside
            return replace(route, gemm="scaled_mm", swiglu_epilogue=True)
        return replace(route, swiglu_epilogue=route.name in ("bf16", "fp16"))

    @classmethod
    def tested_route(cls, precision: str, config: VideoConfig, device: Device) -> LinearScheme:
        route = super().tested_route(precision, config, device)
        self_test(device, config.head_size, route.outputs.dtype)
        return route

    def reset_counts(self) -> None:
        for counter in (self.network.linear_calls, self.network.attention_calls, self.graphs.events):
            counter.clear()

    def report(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "precision": self.network.route.name,
            "linears": dict(self.network.linear_calls),
            "attention": dict(self.network.attention_calls),
            "streamed_layers": self.network.streamed,
            "graphs": {event: self.graphs.events[event] for event in ("captured", "replayed")},
        }


@functools.cache
def self_test(device: Device, head_size: int, dtype: torch.dtype) -> None:
    if grouped.provider(device, head_size, dtype) != "h3gen":
        return
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 150, 2, head_size, generator=generator).to(device.where, dtype)
    angles = torch.randn(150, head_size // 4, generator=generator).to(device.where)
    transform = HeadTransform(1e-5, rope=Rope.from_angles(angles, head_size, dtype))
    groups = grouped.Groups.of([(torch.arange(150), [range(150)])], device.where)

    def kernel() -> Tensor:
        return grouped.attend(q, transform, transform.applied(k[None], device)[0], v, groups, device)

    require_agreement(
        kernel, grouped.reference(q, transform, transform(k[None])[0], v.float(), groups), device, limit=0.02
    )
