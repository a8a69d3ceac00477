"""What a transformer is built from: its checkpoint, the scheme of each large linear, and the request's LoRAs."""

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
    """A transformer's weights as they will be loaded. Making one reads headers, and no tensor."""

    config: Any  # the family's own
    checkpoint: Checkpoint
    schemes: dict[str, LinearScheme]  # of the large linears, by their weights' names
    loras: Loras
    device: Device

    @classmethod
    def planned(cls, config: Any, checkpoint: Checkpoint, precision: str, loras: Loras, device: Device) -> Self:
        """The weights with a self-tested scheme for each large linear, as `--precision` and the LoRAs call for."""
        schemes = {}
        for key, scheme in choose_schemes(precision, device, checkpoint, cls._large_keys(config)).items():
            if loras.merges_into(key):
                scheme = merging_scheme(scheme, checkpoint.encodings.get(key))
            if loras.branch_bytes(key, scheme):
                scheme = scheme.adapted(partial(beside_lora, device=device))
            schemes[key] = tested(scheme.adapted(partial(cls._tuned, key)), device, with_lora=bool(loras.identity))
        return cls(config, checkpoint, schemes, loras, device)

    @staticmethod
    def _large_keys(config: Any) -> list[str]:
        """The names of the weights that `--precision` applies to."""
        raise NotImplementedError

    @staticmethod
    def _tuned(key: str, scheme: LinearScheme) -> LinearScheme:
        """The scheme, with whatever a family knows about that linear's shape."""
        return scheme

    @property
    def compute_format(self) -> Format:
        """The format of the residual stream, and of every linear's result."""
        return next(iter(self.schemes.values())).outputs

    @property
    def loads_in_fp32(self) -> bool:
        """Whether loading makes fp32 copies of a large weight, to round it or to merge a change into it."""
        changed = (
            scheme for key, scheme in self.schemes.items() if scheme.weights.is_8bit or self.loras.merges_into(key)
        )
        return any(not scheme.as_stored for scheme in changed)

    def are_of(self, checkpoint: Checkpoint, loras: Loras) -> bool:
        return self.checkpoint is checkpoint and self.loras.identity == loras.identity

    def linear_bytes(self, key: str) -> int:
        """The bytes of a large linear, with its LoRAs' side branch and whatever they merge at each call."""
        scheme, loras = self.schemes[key], self.loras
        return (
            weight_bytes(self.checkpoint, key, scheme)
            + loras.branch_bytes(key, scheme)
            + loras.merge_bytes(key, scheme)
        )

    def read(self, key: str) -> Tensor:
        """Any tensor but a large linear's weight, in fp32."""
        return self.loras.read(self.checkpoint, key, self.device.torch_device)

    def affine(self, name: str, dtype: torch.dtype = torch.float32) -> Callable[[Tensor], Tensor]:
        """A linear outside the blocks."""
        return partial(F.linear, weight=self.read(f"{name}.weight").to(dtype), bias=self.read(f"{name}.bias").to(dtype))

    def attention(self, spec: str = "dense", policy: SparsePolicy | None = None) -> Attention:
        return Attention(
            spec, device=self.device, head_size=self.config.head_size, dtype=self.compute_format.dtype, policy=policy
        )
