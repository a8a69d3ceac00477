"""The linears of H3's blocks."""

from collections import Counter
from dataclasses import replace

from ...engine.linear import Linear
from ...engine.residency import Linears
from ...engine.routes import Route, plain_route
from .. import parts
from .config import TransformerConfig
from .loras import Loras


def linear_keys(block: str) -> list[str]:
    return [f"{block}.{name}.weight" for name in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")]


class Parts(parts.Parts):
    config: TransformerConfig
    loras: Loras

    @staticmethod
    def _large_keys(config: TransformerConfig) -> list[str]:
        return [key for n in range(config.layers) for key in linear_keys(f"blocks.{n}")]

    @staticmethod
    def _tuned(key: str, route: Route) -> Route:
        """At H3's widths, our bf16 GEMM and its residual epilogue are faster than cuBLAS."""
        return replace(route, gemm="triton") if route.swiglu_epilogue else route

    def block_bytes(self, n: int) -> int:
        return sum(map(self.linear_bytes, linear_keys(f"blocks.{n}")))

    def linears(self, block: str, calls: Counter[str] | None = None) -> Linears:
        """The refiner's, which have no routes, are not rounded."""

        def linear(key: str) -> Linear:
            route, where = self.routes.get(key) or plain_route(self.wide), self.device.where
            weight = self.loras.weight(self.weights, key, route, where)
            return Linear(weight, route, self.device, calls=calls, lora=self.loras.factors(key, where))

        return tuple(map(linear, linear_keys(block)))
