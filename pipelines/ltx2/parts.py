"""What a transformer is built from: its weights, the route of each linear of its blocks, and the request's LoRAs."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ...engine.formats import MX_GROUP, Format
from ...engine.linear import Linear, tested
from ...engine.residency import Linears
from ...engine.routes import Route, beside_lora, choose_routes, plain_route, read_weight, weight_bytes
from ..models.loras import Loras
from .config import TransformerConfig

GATE = "to_gate_logits"
OF_AUDIO_ROWS = r"audio_attn1|audio_ff|audio_attn2\.to_(q|out)|to_audio_attn\.to_(q|out)|to_video_attn\.to_kv"


@dataclass(frozen=True)
class Parts:
    config: TransformerConfig
    weights: Checkpoint
    routes: dict[str, Route]  # of the large linears, by their weights' names
    loras: Loras
    device: Device

    @classmethod
    def planned(
        cls, config: TransformerConfig, weights: Checkpoint, precision: str, loras: Loras, device: Device
    ) -> Self:
        keys = [key for n in range(config.layers) for key in _keys(config, n) if GATE not in key]
        routes = choose_routes(precision, device, weights, keys)
        routes |= {key: beside_lora(routes[key], device) for key in keys if loras.branch_bytes(key, routes[key])}
        routes |= {key: replace(routes[key], few_rows=True) for key in keys if re.search(OF_AUDIO_ROWS, key)}
        routes = {key: tested(route, device, with_lora=bool(loras.identity)) for key, route in routes.items()}
        return cls(config, weights, routes, loras, device)

    @property
    def wide(self) -> Format:
        """The format of the residual streams, and of every linear's result."""
        return next(iter(self.routes.values())).outputs

    def block_bytes(self, n: int) -> int:
        return sum(
            weight_bytes(self.weights, key, self._gate_route(key))
            if GATE in key
            else weight_bytes(self.weights, key, self.routes[key]) + self.loras.branch_bytes(key, self.routes[key])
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

    def affine(self, name: str, dtype: torch.dtype = torch.float32) -> Callable[[Tensor], Tensor]:
        """A linear outside the blocks."""
        return partial(F.linear, weight=self.read(f"{name}.weight").to(dtype), bias=self.read(f"{name}.bias").to(dtype))

    def read(self, key: str) -> Tensor:
        """Any tensor but a large linear's weight, in fp32."""
        return self.loras.read(self.weights, key, self.device.where)

    def _gate_route(self, key: str) -> Route:
        """The heads' gates read the operand that was made for the queries, so they share its format."""
        queries = self.routes.get(key.replace(GATE, "to_q")) or self.routes[key.replace(GATE, "to_qkv")]
        if queries.inputs.is_8bit and self.weights.shapes[key][0] % MX_GROUP == 0:
            return replace(queries, as_stored=False)
        return plain_route(self.wide)


def _keys(config: TransformerConfig, n: int) -> list[str]:
    return [f"transformer_blocks.{n}.{name}.weight" for name in config.block_linears]
