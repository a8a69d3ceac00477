"""What a transformer is built from: its weights, the route of each large linear, and the request's LoRAs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.interface import Attention
from ..attention.methods import SparsePolicy
from ..engine.ops.formats import Format
from ..engine.ops.linear import tested
from ..engine.ops.precision import LinearScheme, beside_lora, choose_schemes, merging_scheme, weight_bytes
from ..engine.runtime.device import Device
from ..engine.weights.checkpoint import Checkpoint
from .models.lora import Loras


@dataclass(frozen=True)
class TransformerWeights:
    config: Any  # the family's `TransformerConfig`
    weights: Checkpoint
    routes: dict[str, LinearScheme]  # of the large linears, by their weights' names
    loras: Loras
    device: Device

    @classmethod
    def planned(cls, config: Any, weights: Checkpoint, precision: str, loras: Loras, device: Device) -> Self:
        routes = {}
        for key, route in choose_schemes(precision, device, weights, cls._large_keys(config)).items():
            if loras.merges_into(key):
                route = merging_scheme(route, weights.encodings.get(key))
            if loras.branch_bytes(key, route):
                route = route.adapted(partial(beside_lora, device=device))
            routes[key] = tested(route.adapted(partial(cls._tuned, key)), device, with_lora=bool(loras.identity))
        return cls(config, weights, routes, loras, device)

    @staticmethod
    def _large_keys(config: Any) -> list[str]:
        raise NotImplementedError

    @staticmethod
    def _tuned(key: str, route: LinearScheme) -> LinearScheme:
        return route

    @property
    def wide(self) -> Format:
        """The format of the residual stream, and of every linear's result."""
        return next(iter(self.routes.values())).outputs

    @property
    def loads_in_fp32(self) -> bool:
        """Whether loading makes fp32 copies of a large weight, to round it or to merge a change into it."""
        changed = (route for key, route in self.routes.items() if route.weights.is_8bit or self.loras.merges_into(key))
        return any(not route.as_stored for route in changed)

    def are_of(self, weights: Checkpoint, loras: Loras) -> bool:
        return self.weights is weights and self.loras.identity == loras.identity

    def linear_bytes(self, key: str) -> int:
        """Of a large linear, with its LoRAs' side branch and whatever they merge at each call."""
        route, loras = self.routes[key], self.loras
        return weight_bytes(self.weights, key, route) + loras.branch_bytes(key, route) + loras.merge_bytes(key, route)

    def read(self, key: str) -> Tensor:
        """Any tensor but a large linear's weight, in fp32."""
        return self.loras.read(self.weights, key, self.device.where)

    def affine(self, name: str, dtype: torch.dtype = torch.float32) -> Callable[[Tensor], Tensor]:
        """A linear outside the blocks."""
        return partial(F.linear, weight=self.read(f"{name}.weight").to(dtype), bias=self.read(f"{name}.bias").to(dtype))

    def attention(self, spec: str = "dense", policy: SparsePolicy | None = None) -> Attention:
        return Attention(
            spec, device=self.device, head_size=self.config.head_size, dtype=self.wide.dtype, policy=policy
        )
