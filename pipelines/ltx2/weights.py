"""The weights of LTX-2's blocks, and how they are read from a checkpoint."""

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
from ..weights import TransformerWeights
from .config import Ltx2Config

GATE = "to_gate_logits"
# The linears that take audio tokens, of which a clip has few.
OF_AUDIO_TOKENS = r"audio_attn1|audio_ff|audio_attn2\.to_(q|out)|to_audio_attn\.to_(q|out)|to_video_attn\.to_kv"


class Ltx2Weights(TransformerWeights):
    """LTX-2's checkpoint with its schemes and LoRAs. All linears of a block are large, but for the heads' gates."""

    config: Ltx2Config

    @staticmethod
    def _large_keys(config: Ltx2Config) -> list[str]:
        return [key for n in range(config.layers) for key in _keys(config, n) if GATE not in key]

    @staticmethod
    def _tuned(key: str, scheme: LinearScheme) -> LinearScheme:
        return replace(scheme, few_rows=True) if re.search(OF_AUDIO_TOKENS, key) else scheme

    def block_bytes(self, n: int) -> int:
        """The memory that block `n` takes once it is loaded."""
        return sum(self._gate_bytes(key) if GATE in key else self.linear_bytes(key) for key in _keys(self.config, n))

    def linears(self, n: int, calls: Counter[str]) -> Linears:
        """Read block `n`'s linears, in the order of `config.block_linears`. The large ones count their `calls`."""
        device, keys = self.device.torch_device, _keys(self.config, n)

        def bias(key: str) -> Tensor | None:
            name = key.removesuffix("weight") + "bias"
            return self.read(name) if name in self.checkpoint.shapes else None

        def large(key: str) -> Linear:
            scheme = self.schemes[key]
            weight, lora = self.loras.weight(self.checkpoint, key, scheme, device), self.loras.factors(key, device)
            return Linear(weight, scheme, self.device, bias=bias(key), calls=calls, lora=lora)

        def gate(key: str) -> Linear:
            scheme, weight = self._gate_scheme(key), F.pad(self.read(key), (0, built[self._query_key(key)].spare))
            return (FineLinear if scheme.weights.is_8bit else Linear)(weight, scheme, self.device, bias=bias(key))

        built = {key: large(key) for key in keys if GATE not in key}
        return tuple(gate(key) if GATE in key else built[key] for key in keys)

    def qk_norms(self, n: int) -> dict[str, Tensor]:
        """Read the weights [2, width] of the query and key norms, for each attention of block `n`."""
        return {
            name: torch.stack([self.read(f"transformer_blocks.{n}.{name}.norm_{x}.weight") for x in "qk"])
            for name in self.config.attentions
        }

    def _gate_scheme(self, key: str) -> LinearScheme:
        """The scheme of an attention's head gates. They read the queries' operand, so they take the same GEMM.

        Lightricks leaves their weights out when it rounds to FP8. A `FineLinear` keeps them about as exact.
        """
        queries = self.schemes[self._query_key(key)]
        if queries.inputs.is_8bit and self.checkpoint.shapes[key][0] % MX_GROUP == 0:
            return replace(queries, as_stored=False)
        return plain_scheme(self.compute_format)

    def _gate_bytes(self, key: str) -> int:
        scheme = self._gate_scheme(key)
        return weight_bytes(self.checkpoint, key, scheme) * (2 if scheme.weights.is_8bit else 1)

    def _query_key(self, gate: str) -> str:
        """The key of the linear whose input a gate shares."""
        unstacked = gate.replace(GATE, "to_q")
        return unstacked if unstacked in self.schemes else gate.replace(GATE, "to_qkv")


def _keys(config: Ltx2Config, n: int) -> list[str]:
    return [f"transformer_blocks.{n}.{name}.weight" for name in config.block_linears]
