"""Who attends to whom in the Fast VAE, and an order of rows in which no layer has to move any.

A block of five latent frames is stored as its three early frames, its global tokens and its two late frames. So five
frames of a shifted layer, which begin with the late ones of the block before, are consecutive rows too. Frames are
stored in upright strips half a window wide, so that any window, shifted or not, is at most four long ranges.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.grouped import Group
from .config import BLOCK_LATENTS

WINDOW = (BLOCK_LATENTS, 16, 16)
SHIFTS = ((0, 0, 0), (2, 8, 8))  # of even and odd layers
EARLY = BLOCK_LATENTS - SHIFTS[1][0]
STRIP = SHIFTS[1][2]


class WindowPart(NamedTuple):
    """Some of a block's frames. Its global tokens come with them."""

    early: int
    late: int


class Step(NamedTuple):
    """The rows that a layer takes at once: all its windows over the same frames."""

    rows: slice
    parts: tuple[WindowPart, ...]
    finished: slice  # all of them, but for global tokens whose late frames are in the next step


def spans(length: int, window: int, shift: int) -> list[slice]:
    """The windows along one axis. Those at the borders are simply smaller."""
    return [slice(max(start, 0), min(start + window, length)) for start in range(-shift, length, window)]


def cells_in_window(shape: tuple[int, ...], shift: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    t, y, x = ((torch.arange(n) + s) % size for n, s, size in zip(shape, shift, WINDOW, strict=True))
    return t, y, x


class WindowLayout(NamedTuple):
    frames: int
    height: int
    width: int
    tokens: int  # global ones, a block

    def steps(self, shift: int) -> list[Step]:
        steps, area = [], self.height * self.width
        for span in spans(self.frames, BLOCK_LATENTS, shift):
            first, last = span.start // BLOCK_LATENTS, (span.stop - 1) // BLOCK_LATENTS
            parts = []
            for block in range(first, last + 1):
                taken = [t % BLOCK_LATENTS for t in range(span.start, span.stop) if t // BLOCK_LATENTS == block]
                parts.append(WindowPart(sum(t < EARLY for t in taken), sum(t >= EARLY for t in taken)))
            start, stop = span.start * area + first * self.tokens, span.stop * area + (last + 1) * self.tokens
            waiting = self.tokens if span.stop < self.frames and not parts[-1].late else 0
            steps.append(Step(slice(start, stop), tuple(parts), slice(start, stop - waiting)))
        return steps

    def order(self, parts: tuple[WindowPart, ...]) -> Tensor:
        """Each row's place in a block that is stored plainly: its global tokens, and then its voxels."""
        voxels = self.tokens + torch.arange(BLOCK_LATENTS * self.height * self.width).view(-1, self.height, self.width)

        def strips(frames: Tensor) -> list[Tensor]:
            return [strip.flatten() for strip in frames.transpose(0, 1).split(STRIP, 2)]

        pieces: list[Tensor] = []
        for early, late in parts:
            pieces += [*strips(voxels[:early]), torch.arange(self.tokens), *strips(voxels[EARLY : EARLY + late])]
        return torch.cat(pieces)

    def voxels(self, parts: tuple[WindowPart, ...]) -> list[Tensor]:
        """For each part, its voxels' rows by frame, line and column."""
        places = [self.order((part,)).argsort() for part in parts]
        starts = itertools.accumulate(map(len, places), initial=0)
        return [start + rows[self.tokens :] for start, rows in zip(starts, places, strict=False)]

    def groups(self, parts: tuple[WindowPart, ...], shift: tuple[int, ...]) -> list[Group]:
        """Each part's global tokens, and then the windows."""
        area, start = self.height * self.width, 0
        groups: list[Group] = []
        tokens, stacks = [], []
        for early, late in parts:
            own = range(start + early * area, start + early * area + self.tokens)
            stop = own.stop + late * area
            groups.append((_rows([own]), [range(start if early else own.stop, stop)]))  # they see themselves once
            tokens.append(own)
            stacks += [(first, frames) for first, frames in ((start, early), (own.stop, late)) if frames]
            start = stop
        for y, x in itertools.product(*map(spans, (self.height, self.width), WINDOW[1:], shift[1:])):
            window = []
            for (first, frames), left in itertools.product(stacks, range(x.start, x.stop, STRIP)):
                strip, line = first + frames * left * self.height, frames * min(STRIP, self.width - left)
                window.append(range(strip + y.start * line, strip + y.stop * line))
            groups.append((_rows(window), window + tokens))
        return groups


def _rows(ranges: list[range]) -> Tensor:
    return torch.cat([torch.arange(rows.start, rows.stop) for rows in ranges])
