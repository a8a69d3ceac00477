"""LoRA arithmetic: low-rank side branches beside a quantised linear, and LoKr, LoHa and DoRA merged into a weight."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.checkpoint import Checkpoint
from .formats import TINY, Format, Held, Operand, Packed, as_packed, quantize, stored_bytes
from .precision import LinearScheme

RANK_STEP = 128  # a branch is padded to whole steps of a GEMM's loop
SLICE = 1 << 23  # values changed at once, which bounds the fp32 temporaries

Kind = Literal["lora", "loha", "lokr"]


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
    part: int = 0  # which run of rows, such as k's in a fused qkv
    parts: int = 1
    reorder: Callable[[Tensor], Tensor] | None = None  # from the file's order of rows to ours

    @property
    def rank(self) -> int:
        return self.source.shapes[self.up][1]

    @property
    def sides(self) -> tuple[int, int]:
        """N and K of the weight."""
        return self.source.shapes[self.up][0] * self.parts, self.source.shapes[self.down or self.up][1]

    def factors(self, device: torch.device) -> Factors:
        """Read the change as factors of the whole weight, with zeros in the other runs' rows."""
        down = self.source.read(self.down, device).float() if self.down else torch.eye(self.rank, device=device)
        up = self._scaled_up(device)
        return Factors(down, F.pad(up, (0, 0, len(up) * self.part, len(up) * (self.parts - 1 - self.part))))

    def add_to(self, weight: Tensor) -> None:
        """Add the change to an fp32 weight, in place."""
        rows, up = weight.chunk(self.parts)[self.part], self._scaled_up(weight.device)
        if self.down:
            rows.addmm_(up, self.source.read(self.down, weight.device).float())
        else:
            rows.add_(up)

    def _scaled_up(self, device: torch.device) -> Tensor:
        up = self.source.read(self.up, device).float() * self.scale
        return self.reorder(up) if self.reorder else up


def summed(changes: Sequence[Factors]) -> Factors:
    """The sum of several changes, as one whose rank is the sum of theirs."""
    return Factors(torch.cat([change.down for change in changes]), torch.cat([change.up for change in changes], 1))


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_STEP


def side_branch(change: Factors, scheme: LinearScheme) -> tuple[Operand, Operand]:
    """Round a change's `down` and `up` to be the weights of two GEMMs.

    Each rank's size is shared equally between them, so that ranks from any mix of files fit under one scale a row.
    """
    down_size, up_size = (size.clamp_min(TINY).sqrt() for size in (change.down.norm(dim=1), change.up.norm(dim=0)))
    down, up = change.down / down_size[:, None] * up_size[:, None], change.up / up_size * down_size
    padding = padded_rank(len(down)) - len(down)
    down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding))
    return quantize(down, scheme.inputs), quantize(up, _up_format(scheme))


def branch_bytes(rank: int, sides: tuple[int, int], scheme: LinearScheme) -> int:
    """The size of `side_branch` for a weight [N, K]."""
    rank, (n, k) = padded_rank(rank), sides
    return stored_bytes(scheme.inputs, rank, k) + stored_bytes(_up_format(scheme), n, rank)


def _up_format(scheme: LinearScheme) -> Format:
    """The format of a branch's `up`. NVFP4's side product is added by the pass that follows its GEMM, in 16 bits."""
    return scheme.outputs if scheme.inputs is Format.NVFP4 else scheme.inputs


def with_headroom(weight: Operand, change: Factors) -> Operand:
    """Rescale a row-scaled weight so that, in its units, the branch's sum stays under 2^30 and fits the accumulator.

    This touches only dead rows, a thousandth of their own change or less. They get a coarser scale.
    """
    assert weight.scales is not None
    squares = (change.up @ (change.down @ change.down.T) * change.up).sum(1)
    least = (squares * change.down.shape[1]).clamp_min(0).sqrt() / 2**23
    scales = torch.maximum(weight.scales, least.clamp_min(TINY))
    values = weight.values.float().mul_((weight.scales / scales)[:, None])
    values = values.round_() if weight.format is Format.INT8 else values
    return Operand(values.to(weight.values.dtype), weight.format, scales)


class LoadedMerge(NamedTuple):
    """The tensors of a `Merge`, on a device."""

    order: Tensor  # for each row of the weight, its row in the adapter's file
    dora_scale: Tensor  # [N, 1] or [1, K]; without DoRA, a single 1
    factors: Sequence[Tensor]


@dataclass(frozen=True)
class Merge:
    """What one module of an adapter file does to a weight W [N, K], or to one of several equal runs of its rows.

    The change D is `scale` times one matrix (LoRA), or times the elementwise (LoHa) or Kronecker (LoKr) product of two.
    With a `magnitude` (DoRA), each row or column of W + D is then scaled to that length. The weight moves from W
    towards the result by `strength`.
    """

    source: Checkpoint
    kind: Kind
    matrices: tuple[tuple[str, ...], ...]  # each is stored whole, or as two factors
    magnitude: str | None
    scale: float
    strength: float
    part: int = 0  # which run of rows, such as k's in a fused qkv
    parts: int = 1
    reorder: Callable[[Tensor], Tensor] | None = None  # from the file's order of rows to ours

    @property
    def size(self) -> int:
        """The most bytes that `load` keeps on the device."""
        shapes = self.source.shapes
        rows = [shapes[matrix[0]][0] for matrix in self.matrices]
        order = math.prod(rows) if self.kind == "lokr" else rows[0]
        dora_scale = math.prod(shapes[self.magnitude]) if self.magnitude else 1
        return 8 * order + 4 * (dora_scale + sum(math.prod(shapes[key]) for matrix in self.matrices for key in matrix))

    def load(self, weight: Tensor) -> LoadedMerge:
        """Read the factors onto the weight's device, and work out DoRA's scales."""
        device = weight.device
        order = torch.arange(len(weight) // self.parts, device=device)
        order = self.reorder(order) if self.reorder else order
        factors = [self.source.read(key, device) for matrix in self.matrices for key in matrix]
        factors = [x.bfloat16() if x.itemsize == 1 else x for x in factors]  # torch cannot index FP8 everywhere
        loaded = LoadedMerge(order, torch.ones(1, 1, device=device), factors)
        if self.magnitude is None:
            return loaded
        magnitude = self.source.read(self.magnitude, device).float()
        changed = (weight[rows] + change for rows, _, change in self._changes(weight, loaded))
        if magnitude.shape == (1, weight.shape[1]):
            lengths = torch.stack([x.square().sum(0) for x in changed]).sum(0).sqrt()
        else:
            magnitude = magnitude.view(-1, 1)[order]
            lengths = torch.cat([x.norm(dim=1, keepdim=True) for x in changed])
        return loaded._replace(dora_scale=magnitude / lengths.clamp_min(TINY))

    def add_to(self, out: Tensor, weight: Tensor, loaded: LoadedMerge) -> None:
        """Add to `out` the difference that this module makes to `weight`."""
        for rows, own, change in self._changes(weight, loaded):
            if self.magnitude is not None:
                dora_scale = loaded.dora_scale.expand(len(loaded.order), -1)[own]
                change = change.mul_(dora_scale).addcmul_(dora_scale - 1, weight[rows])
            total = change.mul_(self.strength).add_(out[rows])
            out[rows] = _dithered(total, rows.start) if out.dtype == torch.bfloat16 else total

    def _changes(self, weight: Tensor, loaded: LoadedMerge) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield the change D in slices, each after its rows in the weight and its rows in the module."""
        count, step = len(loaded.order), max(1, SLICE // weight.shape[1])
        first, second = loaded.factors[: len(self.matrices[0])], loaded.factors[len(self.matrices[0]) :]
        for start in range(0, count, step):
            own = slice(start, min(start + step, count))
            index = loaded.order[own]
            if self.kind == "lokr":
                outer, inner = _rows(first, index // len(second[0])), _rows(second, index % len(second[0]))
                change = (outer[:, :, None] * inner[:, None]).flatten(1)
            elif self.kind == "loha":
                change = _rows(first, index) * _rows(second, index)
            else:
                change = _rows(first, index)
            yield slice(self.part * count + own.start, self.part * count + own.stop), own, change.mul_(self.scale)


def merged(weight: Tensor, merges: Sequence[Merge], dtype: torch.dtype) -> Tensor:
    """A copy of the weight with the changes added. Each is worked out from the weight alone, so order is no matter."""
    out = weight.to(dtype, copy=True)
    for merge in merges:
        merge.add_to(out, weight, merge.load(weight))
    return out


def merged_at_each_use(weight: Held, merges: Sequence[Merge]) -> Packed:
    """A quantised weight that is changed as it is decoded. Rounding it again would undo most of a small change."""
    base = as_packed(weight)
    plain = base.decode()
    groups = [
        base.tensors,
        *((order, dora_scale, *factors) for order, dora_scale, factors in (x.load(plain) for x in merges)),
    ]
    counts, shape, decode = [len(group) for group in groups], base.shape, base.decoder

    def decoder(dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        codes, *modules = (list(itertools.islice(remaining, count)) for count in counts)
        decoded = decode(dtype, *codes).view(shape)
        out = decoded.clone()
        for merge, (order, dora_scale, *factors) in zip(merges, modules, strict=True):
            merge.add_to(out, decoded, LoadedMerge(order, dora_scale, factors))
        return out

    return Packed(tuple(itertools.chain(*groups)), shape, decoder)


def _rows(factors: Sequence[Tensor], index: Tensor) -> Tensor:
    """Some rows of a matrix that is stored whole or as two factors, in fp32."""
    rows = factors[0][index].float()
    return rows @ factors[1].float() if len(factors) == 2 else rows


def _dithered(x: Tensor, first_row: int) -> Tensor:
    """Round fp32 rows to bf16's grid, right on average. Rounding to the nearest would drop changes under half a step.

    The 16 bits that are cut off first get a threshold from the R2 sequence, which is even and the same on any device.
    """
    rows = torch.arange(first_row, first_row + len(x), device=x.device) * 49471 % 65536
    columns = torch.arange(x.shape[1], device=x.device) * 37345 % 65536
    thresholds = (rows.int()[:, None] + columns.int()).bitwise_and_(0xFFFF)
    return thresholds.add_(x.view(torch.int32)).bitwise_and_(-0x10000).view(torch.float32)
