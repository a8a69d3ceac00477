"""The weights of H3's blocks, by name, and how they are read from a checkpoint."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from ...engine.ops.formats import Held, Operand, quantize, stack_rows
from ...engine.ops.linear import Linear
from ...engine.ops.lora import Factors, summed
from ...engine.ops.precision import LinearScheme, plain_scheme
from ...engine.runtime.device import Device
from ...engine.weights.checkpoint import Checkpoint
from ..models.lora import Loras
from ..weights import TransformerWeights
from .block import BlockWeights
from .config import H3Config
from .lora import H3Loras


def linear_keys(block: str, gated: bool = False) -> list[str]:
    """The checkpoint keys of a block's linears: two around attention, the feed-forward's two, and any VSA gate's."""
    keys = [f"{block}.{name}.weight" for name in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")]
    return [*keys, f"{block}.attn.to_gate_compress.weight"] if gated else keys


@dataclass(frozen=True)
class H3Weights(TransformerWeights):
    """H3's checkpoint with its schemes and LoRAs. A block is named by the prefix of its keys, such as `blocks.7`."""

    config: H3Config
    loras: H3Loras
    base: Checkpoint | None = None  # the checkpoint as it was given, without the gates that a LoRA brings

    @classmethod
    def planned(cls, config: H3Config, checkpoint: Checkpoint, precision: str, loras: Loras, device: Device) -> Self:
        assert isinstance(loras, H3Loras)
        return replace(
            super().planned(*loras.with_gates(config, checkpoint), precision, loras, device), base=checkpoint
        )

    @staticmethod
    def _large_keys(config: H3Config) -> list[str]:
        return [key for n in range(config.layers) for key in linear_keys(f"blocks.{n}", config.gated)]

    @staticmethod
    def _tuned(key: str, scheme: LinearScheme) -> LinearScheme:
        """Move a scheme to our GEMM where it can: at H3's widths, that and its residual epilogue beat cuBLAS."""
        return replace(scheme, gemm="triton") if scheme.swiglu_epilogue else scheme

    def are_of(self, checkpoint: Checkpoint, loras: Loras) -> bool:
        return self.base is checkpoint and self.loras.identity == loras.identity

    def block_bytes(self, n: int) -> int:
        """The memory that block `n` takes once it is loaded."""
        keys = linear_keys(f"blocks.{n}", self.config.gated)
        size = sum(map(self.linear_bytes, keys))
        if self.gate_in_qkv(f"blocks.{n}"):  # a LoRA's branch then has rows for the gate too
            size += self.loras.branch_bytes(keys[0], self.schemes[keys[0]]) // 3
        return size

    def gate_in_qkv(self, block: str) -> bool:
        """Whether a block has a VSA gate that shares the GEMM of q, k and v. A file may hold the two in two formats."""
        qkv, *_, gate = (self.schemes.get(key) for key in linear_keys(block, gated=True))
        return gate is not None and gate == qkv and not gate.decodes

    def block(self, block: str) -> BlockWeights:
        """Read a whole block onto the device."""
        return BlockWeights(self.linears(block), *self.qk_norms(block), self.config.qk_eps, self.gate_in_qkv(block))

    def qk_norms(self, block: str) -> tuple[Tensor, Tensor]:
        """Read the weights of the RMSNorms that a block applies to each head's query and key."""
        return self.read(f"{block}.attn.q_norm.weight"), self.read(f"{block}.attn.k_norm.weight")

    def linears(self, block: str, calls: Counter[str] | None = None) -> tuple[Linear, ...]:
        """Read a block's linears, which count their calls in `calls`. The text refiner's are never quantised."""
        qkv, *others, gate = linear_keys(block, gated=True)
        if self.gate_in_qkv(block):
            return self._stacked([qkv, gate], calls), *(self._linear(key, calls) for key in others)
        keys = [qkv, *others, gate] if gate in self.schemes else [qkv, *others]
        return tuple(self._linear(key, calls) for key in keys)

    def _linear(self, key: str, calls: Counter[str] | None) -> Linear:
        scheme, device = self.schemes.get(key) or plain_scheme(self.compute_format), self.device.torch_device
        weight = self.loras.weight(self.checkpoint, key, scheme, device)
        return Linear(weight, scheme, self.device, calls=calls, lora=self.loras.factors(key, device))

    def _stacked(self, keys: list[str], calls: Counter[str] | None) -> Linear:
        """One linear with the rows of several that have the same scheme. Scales go by row, so each is rounded alone."""
        scheme, device = self.schemes[keys[0]], self.device.torch_device
        parts = [_rounded(self.loras.weight(self.checkpoint, key, scheme, device), scheme) for key in keys]
        weight = stack_rows(parts)
        changes, start = [], 0
        for key, part in zip(keys, parts, strict=True):
            stop = start + len(part.values)
            if lora := self.loras.factors(key, device):
                changes.append(Factors(lora.down, F.pad(lora.up, (0, 0, start, len(weight.values) - stop))))
            start = stop
        return Linear(weight, scheme, self.device, calls=calls, lora=summed(changes) if changes else None)


def _rounded(weight: Held, scheme: LinearScheme) -> Operand:
    """A weight that has a GEMM of its own, in that GEMM's format."""
    if isinstance(weight, Tensor):
        return quantize(weight, scheme.weights)
    assert isinstance(weight, Operand)
    return weight
