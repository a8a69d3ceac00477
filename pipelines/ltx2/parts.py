"""The linears and gains of LTX-2's blocks."""

import re
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from ...engine.formats import MX_GROUP
from ...engine.linear import Linear
from ...engine.residency import Linears
from ...engine.routes import Route, plain_route, read_weight, weight_bytes
from .. import parts
from .config import TransformerConfig

GATE = "to_gate_logits"
OF_AUDIO_ROWS = r"audio_attn1|audio_ff|audio_attn2\.to_(q|out)|to_audio_attn\.to_(q|out)|to_video_attn\.to_kv"


class Parts(parts.Parts):
    config: TransformerConfig

    @staticmethod
    def _large_keys(config: TransformerConfig) -> list[str]:
        return [key for n in range(config.layers) for key in _keys(config, n) if GATE not in key]

    @staticmethod
    def _tuned(key: str, route: Route) -> Route:
        return replace(route, few_rows=True) if re.search(OF_AUDIO_ROWS, key) else route

    def block_bytes(self, n: int) -> int:
        return sum(
            weight_bytes(self.weights, key, self._gate_route(key)) if GATE in key else self.linear_bytes(key)
            for key in _keys(self.config, n)
        )

    def linears(self, n: int, calls: Counter[str]) -> Linears:
        """In the order of `config.block_linears`. Only the large ones are counted."""
        where = self.device.where

        def linear(key: str) -> Linear:
            name = key.removesuffix("weight") + "bias"
            bias = self.read(name) if name in self.weights.shapes else None
            if GATE in key:
                return Linear(self.read(key), self._gate_route(key), self.device, bias=bias)
            weight, lora = read_weight(self.weights, key, self.routes[key], where), self.loras.factors(key, where)
            return Linear(weight, self.routes[key], self.device, bias=bias, calls=calls, lora=lora)

        return tuple(map(linear, _keys(self.config, n)))

    def gains(self, n: int) -> dict[str, Tensor]:
        """Of q and k in each attention of a block."""
        return {
            name: torch.stack([self.read(f"transformer_blocks.{n}.{name}.norm_{x}.weight") for x in "qk"])
            for name in self.config.attentions
        }

    def _gate_route(self, key: str) -> Route:
        """The heads' gates read the operand that was made for the queries, so they share its format."""
        queries = self.routes.get(key.replace(GATE, "to_q")) or self.routes[key.replace(GATE, "to_qkv")]
        if queries.inputs.is_8bit and self.weights.shapes[key][0] % MX_GROUP == 0:
            return replace(queries, as_stored=False)
        return plain_route(self.wide)


def _keys(config: TransformerConfig, n: int) -> list[str]:
    return [f"transformer_blocks.{n}.{name}.weight" for name in config.block_linears]
