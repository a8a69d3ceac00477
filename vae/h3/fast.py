"""The Fast VAE from fused kernels, as CUDA Graphs. `fast_ref.py` is the same function in plain torch."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.call import HeadTransform
from ...attention.grouped import Groups
from ...engine.ops.formats import Format, Operand
from ...engine.ops.precision import LinearScheme
from ...engine.ops.residual import ResidualStream
from ...engine.runtime.graphs import Stages
from ..decoder import Chunk, Grid
from . import windows
from .config import BLOCK_LATENTS, DROPPED, FRAMES_A_LATENT, VideoConfig
from .network import FusedDecoder, Layer, Network
from .windows import Step, WindowLayout, WindowPart


class _Tables(NamedTuple):
    """What steps with the same parts share."""

    order: Tensor
    voxels: list[Tensor]
    transform: HeadTransform
    groups: Groups


Plan = list[list[tuple[Step, _Tables]]]  # of even and of odd layers


class FastDecoder(FusedDecoder[Chunk]):
    """A shifted layer reaches into the next block, so each pair of layers runs one block behind the pair before.

    Frames then come as early as they can, and the encoder starts while later blocks decode.
    """

    name = "fast"
    half_format = Format.BF16

    @staticmethod
    def _working_bytes(config: VideoConfig, grid: Grid, row: int, scheme: LinearScheme) -> int:
        voxel = config.width * (4 + scheme.inputs.dtype.itemsize) + 3 * FRAMES_A_LATENT * config.patch**2
        block = min(BLOCK_LATENTS, grid[0]) * math.prod(grid[1:])
        return math.prod(grid) * voxel + block * row

    def chunks(self, latent: Tensor) -> Iterator[Chunk]:
        self.reset_counts()
        return self.graphs.stream(latent, lambda: self._program(latent.shape))

    def levels(self, latent: Tensor) -> Tensor:
        """The whole clip before it is rounded to bytes, without a graph."""
        return torch.cat(list(_decode(self.network, latent, self._plan(latent.shape), self.network.config.layers)))

    def _program(self, shape: torch.Size) -> Stages[Chunk]:
        network, plan, layers = self.network, self._plan(shape), self.network.config.layers

        def decode(x: Tensor, rehearsal: bool) -> Iterator[Chunk]:
            count = min(layers, 2 + layers % 2) if rehearsal else layers  # the last layer's steps give the runs
            return map(Chunk.from_levels, _decode(network, x, plan, count))

        return decode

    def _plan(self, shape: torch.Size) -> Plan:
        layout = WindowLayout(shape[1], shape[2], shape[3], self.network.config.global_tokens)
        plan = []
        for shift in windows.SHIFTS:
            steps = layout.steps(shift[0])
            tables = {parts: self._tables(layout, parts, shift) for parts in {step.parts for step in steps}}
            plan.append([(step, tables[step.parts]) for step in steps])
        return plan

    def _tables(self, layout: WindowLayout, parts: tuple[WindowPart, ...], shift: tuple[int, ...]) -> _Tables:
        device, order = self.device.torch_device, layout.order(parts)
        cells = windows.cells_in_window((BLOCK_LATENTS, layout.height, layout.width), shift)
        transform = self.network.transform(cells, windows.WINDOW, order)
        voxels = [rows.to(device) for rows in layout.voxels(parts)]
        return _Tables(order.to(device), voxels, transform, Groups.of(layout.groups(parts, shift), device))


def _decode(network: Network, latent: Tensor, plan: Plan, count: int) -> Iterator[Tensor]:
    """Runs of levels, after `count` layers."""
    clip = _Clip(network, latent, plan[0])
    for n, layer, turn in _schedule(network, plan, count):
        if n + 1 < count:
            clip.advance(n, layer, *plan[n % 2][turn])
        else:
            yield clip.levels(n, layer, *plan[n % 2][turn])


def _schedule(network: Network, plan: Plan, count: int) -> Iterable[tuple[int, Layer, int]]:
    """Layers' numbers, with their steps'. Streamed weights pass through once, so each then takes the whole clip."""
    layers = enumerate(islice(network.layers(), count))
    turns = ((n, layer, turn) for n, layer in layers for turn in range(len(plan[n % 2])))
    return turns if network.offloaded else sorted(turns, key=lambda entry: entry[0] // 2 + entry[2])


class _Clip:
    """The residual stream, whose rows are at different layers, and each row as its next layer's norm leaves it."""

    def __init__(self, network: Network, latent: Tensor, blocks: list[tuple[Step, _Tables]]) -> None:
        self._network, self._cells = network, latent.shape[2:]
        self._x, takes = latent.new_empty(blocks[-1][0].rows.stop, network.config.width), network.scheme.inputs
        scales = latent.new_empty(len(self._x)) if takes.is_8bit else None
        self._normed = Operand(torch.empty_like(self._x, dtype=takes.dtype), takes, scales)
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: global tokens' attention so far
        for block, (step, tables) in zip(latent[None].split(BLOCK_LATENTS, dim=2), blocks, strict=True):
            x = torch.index_select(network.embed(block).flush(), 0, tables.order, out=self._x[step.rows])
            self._hand_on(0, ResidualStream(x, network.device), step.rows)

    def advance(self, n: int, layer: Layer, step: Step, tables: _Tables) -> None:
        self._hand_on(n + 1, self._updated(n, layer, step, tables), step.finished)

    def levels(self, n: int, layer: Layer, step: Step, tables: _Tables) -> Tensor:
        """A step of the last layer, and its frames."""
        rows = self._network.head(self._updated(n, layer, step, tables))
        runs = (self._network.frames(rows.index_select(0, voxels)[None], *self._cells)[0] for voxels in tables.voxels)
        return torch.cat([run[DROPPED if part.early else 0 :] for run, part in zip(runs, step.parts, strict=True)])

    def _updated(self, n: int, layer: Layer, step: Step, tables: _Tables) -> ResidualStream:
        x = self._x[step.finished]
        stream = ResidualStream(x, self._network.device)
        layer.finish(stream, self._attend(n, layer, step, tables)[: len(x)])
        return stream

    def _attend(self, n: int, layer: Layer, step: Step, tables: _Tables) -> Tensor:
        """In a shifted layer, global tokens meet their block's frames in two steps. Each counts by its total weight."""
        config, normed = self._network.config, self._normed
        scales = None if normed.scales is None else normed.scales[step.rows].clone()  # cuBLAS needs them aligned
        tokens, totals = config.global_tokens, self._x.new_empty(len(step.parts), config.global_tokens, config.heads, 1)
        operand = replace(normed, values=normed.values[step.rows], scales=scales)
        mixed = layer.attend(operand, tables.transform, tables.groups, totals.view(-1, config.heads))
        if n in self._waiting:
            earlier, total = self._waiting.pop(n)
            mixed[:tokens] = earlier.lerp(mixed[:tokens].float(), totals[0] / (totals[0] + total))
        if step.finished != step.rows:
            self._waiting[n] = mixed[-tokens:].to(torch.float32, copy=True), totals[-1]
        return mixed

    def _hand_on(self, n: int, stream: ResidualStream, rows: slice) -> None:
        """To layer n, whose steps are cut elsewhere, so no update may be left pending."""
        normed = stream.norm(self._network.first_norms[n], self._normed.format, self._normed.values[rows])
        if self._normed.scales is not None and normed.scales is not None:
            self._normed.scales[rows] = normed.scales
