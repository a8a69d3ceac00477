"""Low-rank changes to a weight, and the side branch that carries them beside a linear that is already rounded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .checkpoint import Checkpoint
from .formats import TINY, Format, Operand, quantize, stored_bytes
from .routes import LinearScheme

RANK_STEP = 128  # a branch is padded to whole steps of a GEMM's loop


class Factors(NamedTuple):
    """The change `up @ down` to a weight [N, K], in fp32."""

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]


@dataclass(frozen=True)
class Delta:
    """What one module of an adapter file adds to a tensor, or to one of several equal runs of its rows."""

    source: Checkpoint
    up: str
    down: str | None  # without it, `up` is the whole change
    scale: float
    part: int = 0
    parts: int = 1
    reorder: Callable[[Tensor], Tensor] | None = None

    @property
    def rank(self) -> int:
        return self.source.shapes[self.up][1]

    @property
    def sides(self) -> tuple[int, int]:
        """N and K of the weight."""
        return self.source.shapes[self.up][0] * self.parts, self.source.shapes[self.down or self.up][1]

    def factors(self, where: torch.device) -> Factors:
        down = self.source.read(self.down, where).float() if self.down else torch.eye(self.rank, device=where)
        up = self._scaled_up(where)
        return Factors(down, F.pad(up, (0, 0, len(up) * self.part, len(up) * (self.parts - 1 - self.part))))

    def add_to(self, weight: Tensor) -> None:
        rows, up = weight.chunk(self.parts)[self.part], self._scaled_up(weight.device)
        if self.down:
            rows.addmm_(up, self.source.read(self.down, weight.device).float())
        else:
            rows.add_(up)

    def _scaled_up(self, where: torch.device) -> Tensor:
        up = self.source.read(self.up, where).float() * self.scale
        return self.reorder(up) if self.reorder else up


def summed(changes: Sequence[Factors]) -> Factors:
    return Factors(torch.cat([change.down for change in changes]), torch.cat([change.up for change in changes], 1))


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_STEP


def side_branch(change: Factors, route: LinearScheme) -> tuple[Operand, Operand]:
    """`down` and `up` as the weights of two GEMMs.

    Each rank's size is shared equally between them, so that ranks from any mix of files fit under one scale a row.
    """
    down_size, up_size = (size.clamp_min(TINY).sqrt() for size in (change.down.norm(dim=1), change.up.norm(dim=0)))
    down, up = change.down / down_size[:, None] * up_size[:, None], change.up / up_size * down_size
    padding = padded_rank(len(down)) - len(down)
    return quantize(F.pad(down, (0, 0, 0, padding)), route.inputs), quantize(F.pad(up, (0, padding)), _up_format(route))


def branch_bytes(rank: int, sides: tuple[int, int], route: LinearScheme) -> int:
    """The size of `side_branch` for a weight [N, K]."""
    rank, (n, k) = padded_rank(rank), sides
    return stored_bytes(route.inputs, rank, k) + stored_bytes(_up_format(route), n, rank)


def _up_format(route: LinearScheme) -> Format:
    """NVFP4's side product is added by the pass that follows its GEMM, in 16 bits."""
    return route.outputs if route.inputs is Format.NVFP4 else route.inputs


def with_headroom(weight: Operand, change: Factors) -> Operand:
    """A row-scaled weight, in whose units the branch's sum stays under 2^30 and so fits the accumulator.

    This touches only dead rows, a thousandth of their own change or less. They get a coarser scale.
    """
    assert weight.scales is not None
    squares = (change.up @ (change.down @ change.down.T) * change.up).sum(1)
    least = (squares * change.down.shape[1]).clamp_min(0).sqrt() / 2**23
    scales = torch.maximum(weight.scales, least.clamp_min(TINY))
    values = weight.values.float().mul_((weight.scales / scales)[:, None])
    values = values.round_() if weight.format is Format.INT8 else values
    return Operand(values.to(weight.values.dtype), weight.format, scales)
