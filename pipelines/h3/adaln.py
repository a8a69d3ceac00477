"""AdaLN as tables. It depends on the time alone, so its 13 B parameters pass through once a schedule, in fp32."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.rows import Norm
from .config import TransformerConfig


class Modulation(NamedTuple):
    """One sub-layer at one step: how each kind of row is normalised going in, and gated coming out."""

    norm: Norm
    gate: Tensor | None = None


class StepTable(NamedTuple):
    blocks: list[tuple[Modulation, Modulation]]  # attention, then feed-forward
    final: Norm


@dataclass(frozen=True)
class Tables:
    """In host memory, at 19 MB a step. A gain is the norm's weight times (1 + scale)."""

    config: TransformerConfig
    blocks: Tensor  # [steps, layers, 2 sub-layers, (shift, gain, gate), kinds, width]
    final: Tensor  # [steps, (shift, gain), kinds, width]

    def step(self, index: int, where: torch.device) -> StepTable:
        def modulation(shift: Tensor, gain: Tensor, gate: Tensor) -> Modulation:
            return Modulation(Norm(gain, self.config.eps, shift), gate)

        blocks = [(modulation(*first), modulation(*second)) for first, second in self.blocks[index].to(where)]
        shift, gain = self.final[index].to(where)
        return StepTable(blocks, Norm(gain, self.config.final_eps, shift))


def tabulate(config: TransformerConfig, weights: Checkpoint, times: Tensor, where: torch.device) -> Tables:
    """`times` is [steps, kinds]: the time that each kind of row sees at each step."""

    def read(name: str) -> Tensor:
        return weights.read(name, where).float()

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, read(f"{name}.weight"), read(f"{name}.bias"))

    (steps, kinds), half = times.shape, config.time_features // 2
    angles = times.to(where)[..., None] * torch.exp(-math.log(10000) * torch.arange(half, device=where) / half)
    hidden = F.silu(linear("time_embedder.proj_in", torch.cat([angles.cos(), angles.sin()], -1)))
    features = F.silu(linear("time_embedder.proj_out", hidden))

    blocks = torch.empty(steps, config.layers, 2, 3, kinds, config.width)
    for n in range(config.layers):
        weight, bias = (weights.read(f"blocks.{n}.adaln_proj.linear.{part}", where) for part in ("weight", "bias"))
        shares = zip(features.unbind(1), weight.chunk(kinds), bias.chunk(kinds), strict=True)
        table = torch.stack([F.linear(x, w.float(), b.float()).view(steps, 2, 3, -1) for x, w, b in shares], 3)
        norms = torch.stack([read(f"blocks.{n}.norm{i}.weight") for i in (1, 2)])
        table[:, :, 1] = (1 + table[:, :, 1]) * norms[:, None]
        blocks[:, n] = table

    shift, scale = linear("final_layer.adaln_proj.linear", features).chunk(2, -1)
    return Tables(config, blocks, torch.stack([shift, (1 + scale) * read("final_layer.norm.weight")], 1).cpu())
