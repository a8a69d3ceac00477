"""The Fast VAE from fused kernels, as one CUDA Graph a shape. `fast_ref.py` is the same function in plain torch."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.grouped import Groups
from ...attention.heads import HeadTransform
from ...engine.formats import Format
from ...engine.graphs import Program
from ...engine.stream import Stream
from ..decoder import Chunk, Grid
from . import windows
from .config import BLOCK_LATENTS, DROPPED, VideoConfig
from .fused import FusedDecoder
from .network import Layer


class _Parity(NamedTuple):
    """What all even, or all odd, layers share."""

    transform: HeadTransform
    places: list[Tensor]  # block by block
    groups: list[Groups]


class FastDecoder(FusedDecoder[list[Chunk]]):
    """Each layer sweeps the clip block by block, so only the residual stream and the frames grow with its length."""

    name = "fast"
    wide = Format.BF16

    @staticmethod
    def _working_bytes(config: VideoConfig, grid: Grid, row: int, itemsize: int) -> int:
        streams = math.prod(grid) * config.width * (4 + itemsize)  # each with its pending update
        block = min(BLOCK_LATENTS, grid[0]) * math.prod(grid[1:])
        return streams + block * (row + (2 * windows.RING + 2) * config.width * itemsize)

    def chunks(self, latent: Tensor) -> Iterator[Chunk]:
        self.reset_counts()
        yield from self.graphs.run(latent, lambda: self._program(latent.shape))

    def levels(self, latent: Tensor) -> Tensor:
        """The whole clip before it is rounded to bytes, without a graph."""
        return torch.cat(list(self._decode(latent, self._plan(latent.shape), self.network.layers())))

    def _program(self, shape: torch.Size) -> Program[list[Chunk]]:
        plan = self._plan(shape)

        def decode(x: Tensor, rehearsal: bool) -> list[Chunk]:
            layers = islice(self.network.layers(), 2 if rehearsal else None)
            return [Chunk.from_levels(levels) for levels in self._decode(x, plan, layers)]

        return decode

    def _plan(self, shape: torch.Size) -> list[_Parity]:
        grid, where = shape[1:], self.device.where
        plan = []
        for shift in windows.SHIFTS:
            cells = windows.cells_in_window((BLOCK_LATENTS, *grid[1:]), shift)
            blocks = windows.block_windows(grid, shift, self.network.config.global_tokens)
            places, groups = [b.places.to(where) for b in blocks], [Groups.of(b.groups, where) for b in blocks]
            plan.append(_Parity(self.network.transform(cells, windows.WINDOW), places, groups))
        return plan

    def _decode(self, latent: Tensor, plan: list[_Parity], layers: Iterator[Layer]) -> Iterator[Tensor]:
        network, config = self.network, self.network.config
        blocks = latent[None].split(BLOCK_LATENTS, dim=2)
        streams = [network.embed(block) for block in blocks]
        ring_rows = windows.RING * len(plan[0].places[0])
        ring = latent.new_empty((2, 1, ring_rows, config.heads, config.head_size), dtype=network.route.outputs.dtype)
        for n, layer in enumerate(layers):
            self._sweep(layer, streams, ring[0], ring[1], plan[n % 2])
        for block in blocks:
            yield network.levels(streams.pop(0), block.shape)[0, DROPPED:]

    def _sweep(self, layer: Layer, streams: list[Stream], keys: Tensor, values: Tensor, parity: _Parity) -> None:
        """One layer. Projection runs a block ahead of the update, so every key comes from the layer's input."""

        def project(b: int) -> Tensor:
            q, k, v = layer.project(streams[b])
            parity.transform.applied(k, self.device, keys, parity.places[b])
            HeadTransform().applied(v, self.device, values, parity.places[b])
            return q

        queries = [project(0)]
        for b, stream in enumerate(streams):
            if b + 1 < len(streams):
                queries.append(project(b + 1))
            layer.finish(stream, queries.pop(0), parity.transform, keys, values, parity.groups[b])
