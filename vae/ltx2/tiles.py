"""The conv decoder's memory, and the tiles that it falls back on. A tile carries all the border that its pixels see."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from ...engine.memory import LEAST_HEADROOM, Footprint
from ..decoder import Grid
from .config import ConvConfig

RUN = 8  # frames that a stage takes at once
SMALLEST_TILE = 8  # latent cells a side; under that, the border is nearly all of it
MOST_VALUES = 2**31 - 1  # in one tensor that cuDNN sees


class Tile(NamedTuple):
    """The cells that it needs of the latent, and then of each stage's output."""

    rows: list[range]
    columns: list[range]


def choose_tile(config: ConvConfig, grid: Grid, itemsize: int, budget: float) -> tuple[list[Tile], Footprint]:
    """The fewest tiles that fit, or else the smallest."""
    sizes = list(map(math.prod, config.shapes().values()))
    loading = 2 * 4 * max(sizes)
    for tiles in _cuts(config, grid):
        working, largest = map(max, zip(*(_needs(config, grid, tile, itemsize) for tile in tiles), strict=True))
        footprint = Footprint(fixed=itemsize * sum(sizes), working=max(working, loading))
        if largest <= MOST_VALUES and (footprint.reserved(LEAST_HEADROOM) <= budget or working <= loading):
            break
    return tiles, footprint


def cut_tiles(config: ConvConfig, grid: Grid, down: int, across: int) -> list[Tile]:
    def along(axis: int, count: int) -> list[list[range]]:
        edges = [grid[axis] * n // count for n in range(count + 1)]
        return [_reach(config, grid, axis, range(*ends)) for ends in pairwise(edges)]

    return [Tile(*sides) for sides in product(along(1, down), along(2, across))]


def _cuts(config: ConvConfig, grid: Grid) -> Iterator[list[Tile]]:
    counts = [1, 1]
    while True:
        yield cut_tiles(config, grid, *counts)
        sides = [cells / count for cells, count in zip(grid[1:], counts, strict=True)]
        if max(sides) <= SMALLEST_TILE:
            return
        counts[sides.index(max(sides))] += 1


def _reach(config: ConvConfig, grid: Grid, axis: int, part: range) -> list[range]:
    """Backwards from the pixels: each convolution sees one cell further."""
    sizes, scale = [cells[axis] for cells in config.grids(grid)], config.patch // config.pixels
    strides = [1, *(stage.stride[axis] for stage in config.stages[:-1])]
    needed = [range(part.start * scale, part.stop * scale)]
    for stage, size, stride in reversed(list(zip(config.stages, sizes, strides, strict=True))):
        start, stop = max(needed[0].start - len(stage.names), 0), min(needed[0].stop + len(stage.names), size)
        needed.insert(0, range(start // stride, math.ceil(stop / stride)))
    return needed


def _needs(config: ConvConfig, grid: Grid, tile: Tile, itemsize: int) -> tuple[int, int]:
    """Its working bytes, and the values of its largest tensor."""
    held, passing, largest, spread = 0, 0, 0, 1
    for stage, (frames, _, _), rows, columns in zip(config.stages, config.grids(grid), *tile, strict=False):
        cells, depth = len(rows) * len(columns) * spread, len(stage.names)
        run, last_run = min(RUN, frames), min(RUN + depth, frames)  # the last brings out the frames that lag
        held += cells * max((2 * depth + last_run) * stage.width + run * stage.out, last_run * stage.out)
        passing = max(passing, cells * (run + last_run + 2) * stage.width)
        largest = max(largest, cells * (last_run + 2) * max(stage.width, stage.out))
        spread = math.prod(stage.stride[1:])
    levels = cells * run * stage.out * 10  # fp32 twice, and two runs of bytes
    return itemsize * held + max(itemsize * passing, levels), largest
