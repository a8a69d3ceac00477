"""The linears and gains of LTX-2's blocks."""

import re
from collections import Counter
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.ops.formats import MX_GROUP
from ...engine.ops.linear import FineLinear, Linear
from ...engine.ops.precision import LinearScheme, plain_scheme, weight_bytes
from ...engine.runtime.offload import Linears
from .. import weights
from .config import Ltx2Config

GATE = "to_gate_logits"
OF_AUDIO_TOKENS = r"audio_attn1|audio_ff|audio_attn2\.to_(q|out)|to_audio_attn\.to_(q|out)|to_video_attn\.to_kv"


class Ltx2Weights(weights.TransformerWeights):
    config: Ltx2Config

    @staticmethod
    def _large_keys(config: Ltx2Config) -> list[str]:
        return [key for n in range(config.layers) for key in _keys(config, n) if GATE not in key]

    @staticmethod
    def _tuned(key: str, route: LinearScheme) -> LinearScheme:
        return replace(route, few_rows=True) if re.search(OF_AUDIO_TOKENS, key) else route

    def block_bytes(self, n: int) -> int:
        return sum(self._gate_bytes(key) if GATE in key else self.linear_bytes(key) for key in _keys(self.config, n))

    def linears(self, n: int, calls: Counter[str]) -> Linears:
        """In the order of `config.block_linears`. Only the large ones are counted."""
        where, keys = self.device.where, _keys(self.config, n)

        def bias(key: str) -> Tensor | None:
            name = key.removesuffix("weight") + "bias"
            return self.read(name) if name in self.weights.shapes else None

        def large(key: str) -> Linear:
            route = self.routes[key]
            weight, lora = self.loras.weight(self.weights, key, route, where), self.loras.factors(key, where)
            return Linear(weight, route, self.device, bias=bias(key), calls=calls, lora=lora)

        def gate(key: str) -> Linear:
            route, weight = self._gate_route(key), F.pad(self.read(key), (0, built[self._queries(key)].spare))
            return (FineLinear if route.weights.is_8bit else Linear)(weight, route, self.device, bias=bias(key))

        built = {key: large(key) for key in keys if GATE not in key}
        return tuple(gate(key) if GATE in key else built[key] for key in keys)

    def gains(self, n: int) -> dict[str, Tensor]:
        """Of q and k in each attention of a block."""
        return {
            name: torch.stack([self.read(f"transformer_blocks.{n}.{name}.norm_{x}.weight") for x in "qk"])
            for name in self.config.attentions
        }

    def _gate_route(self, key: str) -> LinearScheme:
        """The heads' gates read the operand that was made for the queries, so they share its GEMM.

        Lightricks leaves their weights out when it rounds to FP8. A `FineLinear` keeps them about as exact.
        """
        queries = self.routes[self._queries(key)]
        if queries.inputs.is_8bit and self.weights.shapes[key][0] % MX_GROUP == 0:
            return replace(queries, as_stored=False)
        return plain_scheme(self.wide)

    def _gate_bytes(self, key: str) -> int:
        route = self._gate_route(key)
        return weight_bytes(self.weights, key, route) * (2 if route.weights.is_8bit else 1)

    def _queries(self, gate: str) -> str:
        """The key of the linear whose input a gate shares."""
        alone = gate.replace(GATE, "to_q")
        return alone if alone in self.routes else gate.replace(GATE, "to_qkv")


def _keys(config: Ltx2Config, n: int) -> list[str]:
    return [f"transformer_blocks.{n}.{name}.weight" for name in config.block_linears]
