"""How the full decoder cuts a picture into tiles and blends them. It is part of the model: other tiles give seams."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

TILE_PIXELS = 256
MIN_OVERLAP_PIXELS = 64


@dataclass(frozen=True)
class Axis:
    """The tiles along one side, in latent cells."""

    starts: tuple[int, ...]
    size: int

    @classmethod
    def of(cls, cells: int, patch: int) -> "Axis":
        """The fewest tiles that overlap enough. What is left over widens the overlaps in turn, first to last."""
        size, overlap = TILE_PIXELS // patch, MIN_OVERLAP_PIXELS // patch
        if cells <= size:
            return cls((0,), cells)
        gaps = -(-(cells - size) // (size - overlap))
        extra, first_few = divmod(gaps * (size - overlap) - (cells - size), gaps)
        return cls(tuple(n * (size - overlap - extra) - min(n, first_few) for n in range(gaps + 1)), size)

    def steps(self) -> list[int]:
        """How far each tile reaches before the next one starts."""
        return [after - start for start, after in pairwise(self.starts)] + [self.size]

    def unblended(self) -> list[tuple[int, range]]:
        """The start of each tile that has cells to itself, and those cells."""
        reached = [0, *(start + self.size for start in self.starts)]
        tiles = zip(self.starts, reached, self.steps(), strict=False)
        return [(start, range(first, start + step)) for start, first, step in tiles if first < start + step]


def fade_in(later: Tensor, earlier: Tensor, dim: int) -> None:
    """Cross-fade the start of `later`, in place, from all of `earlier`."""
    length = earlier.shape[dim]
    share = 1 - torch.arange(length, device=later.device) / length
    later.narrow(dim, 0, length).lerp_(earlier.float(), share.view(-1, *[1] * (later.ndim - 1 - dim)))


def stitch(tiles: list[Tensor], down: Axis, across: Axis, patch: int) -> Tensor:
    """Tiles [frames, y, x, 3], row by row, as one fp32 picture. Each fades in from its unblended neighbours."""
    heights, widths = ([step * patch for step in axis.steps()] for axis in (down, across))
    picture = tiles[0].new_empty((len(tiles[0]), sum(heights), sum(widths), 3), dtype=torch.float32)
    for n, raw in enumerate(tiles):
        i, j = divmod(n, len(widths))
        tile = raw.to(torch.float32, copy=True)
        if i:
            fade_in(tile, tiles[n - len(widths)][:, heights[i - 1] :], 1)
        if j:
            fade_in(tile, tiles[n - 1][:, :, widths[j - 1] :], 2)
        y, x = down.starts[i] * patch, across.starts[j] * patch
        picture[:, y : y + heights[i], x : x + widths[j]] = tile[:, : heights[i], : widths[j]]
    return picture
