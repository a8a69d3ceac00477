"""The linears of H3's blocks."""

from collections import Counter
from dataclasses import replace

from ...engine.ops.linear import Linear
from ...engine.ops.precision import LinearScheme, plain_scheme
from ...engine.runtime.offload import Linears
from .. import weights
from .config import H3Config
from .lora import H3Loras


def linear_keys(block: str) -> list[str]:
    return [f"{block}.{name}.weight" for name in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")]


class H3Weights(weights.TransformerWeights):
    config: H3Config
    loras: H3Loras

    @staticmethod
    def _large_keys(config: H3Config) -> list[str]:
        return [key for n in range(config.layers) for key in linear_keys(f"blocks.{n}")]

    @staticmethod
    def _tuned(key: str, scheme: LinearScheme) -> LinearScheme:
        """At H3's widths, our bf16 GEMM and its residual epilogue are faster than cuBLAS."""
        return replace(scheme, gemm="triton") if scheme.swiglu_epilogue else scheme

    def block_bytes(self, n: int) -> int:
        return sum(map(self.linear_bytes, linear_keys(f"blocks.{n}")))

    def linears(self, block: str, calls: Counter[str] | None = None) -> Linears:
        """The refiner's, which have no routes, are not rounded."""

        def linear(key: str) -> Linear:
            scheme, device = self.schemes.get(key) or plain_scheme(self.compute_format), self.device.torch_device
            weight = self.loras.weight(self.checkpoint, key, scheme, device)
            return Linear(weight, scheme, self.device, calls=calls, lora=self.loras.factors(key, device))

        return tuple(map(linear, linear_keys(block)))
