"""What a transformer is built from: its weights, the route of each large linear, and the request's LoRAs."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ...engine.formats import Format
from ...engine.linear import Linear, tested
from ...engine.residency import Linears
from ...engine.routes import Route, beside_lora, choose_routes, plain_route, read_weight, weight_bytes
from .config import TransformerConfig
from .loras import Loras


def linear_keys(block: str) -> list[str]:
    return [f"{block}.{name}.weight" for name in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")]


@dataclass(frozen=True)
class Parts:
    config: TransformerConfig
    weights: Checkpoint
    routes: dict[str, Route]
    loras: Loras
    device: Device

    @classmethod
    def planned(
        cls, config: TransformerConfig, weights: Checkpoint, precision: str, loras: Loras, device: Device
    ) -> Self:
        keys = [key for n in range(config.layers) for key in linear_keys(f"blocks.{n}")]
        routes = choose_routes(precision, device, weights, keys)
        routes |= {key: beside_lora(routes[key], device) for key in keys if loras.branch_bytes(key, routes[key])}
        routes = {key: tested(route, device, with_lora=bool(loras.identity)) for key, route in routes.items()}
        return cls(config, weights, routes, loras, device)

    @property
    def wide(self) -> Format:
        """The format of the residual stream, and of every linear's result."""
        return next(iter(self.routes.values())).outputs

    def block_bytes(self, n: int) -> int:
        return sum(
            weight_bytes(self.weights, key, self.routes[key]) + self.loras.branch_bytes(key, self.routes[key])
            for key in linear_keys(f"blocks.{n}")
        )

    def linears(self, block: str, calls: Counter[str] | None = None) -> Linears:
        """The refiner's, which have no routes, are not rounded."""

        def linear(key: str) -> Linear:
            route, where = self.routes.get(key) or plain_route(self.wide), self.device.where
            weight = read_weight(self.weights, key, route, where)
            return Linear(weight, route, self.device, calls=calls, lora=self.loras.factors(key, where))

        return tuple(map(linear, linear_keys(block)))

    def read(self, key: str) -> Tensor:
        """One of the small tensors, in fp32."""
        return self.loras.read(self.weights, key, self.device.where)
