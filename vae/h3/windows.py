"""The Fast VAE's attention windows, and an order of tokens in which no layer has to move any.

A block of five latent frames is stored as its three early frames, its global tokens and its two late frames. So five
frames of a shifted layer, which begin with the late ones of the block before, are consecutive tokens too. Frames are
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
    """The numbers of early and of late frames that a window takes of one block, whose global tokens come along."""

    early: int
    late: int


class Step(NamedTuple):
    """The tokens that a layer takes at once: all its windows over the same frames."""

    tokens: slice
    parts: tuple[WindowPart, ...]
    finished: slice  # all of them, but for global tokens whose late frames are in the next step


def spans(length: int, window: int, shift: int) -> list[slice]:
    """The windows along one axis. Those at the borders are smaller."""
    return [slice(max(start, 0), min(start + window, length)) for start in range(-shift, length, window)]


def cells_in_window(shape: tuple[int, ...], shift: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's coordinate within its window, along t, y and x."""
    t, y, x = ((torch.arange(n) + s) % size for n, s, size in zip(shape, shift, WINDOW, strict=True))
    return t, y, x


class WindowLayout(NamedTuple):
    """A latent's size in cells, from which the order of its tokens and their windows follow."""

    frames: int
    height: int
    width: int
    global_tokens: int  # of each block

    def steps(self, shift: int) -> list[Step]:
        """The steps of a layer whose windows are shifted in time by so many frames."""
        steps, area = [], self.height * self.width
        for span in spans(self.frames, BLOCK_LATENTS, shift):
            first, last = span.start // BLOCK_LATENTS, (span.stop - 1) // BLOCK_LATENTS
            parts = []
            for block in range(first, last + 1):
                taken = [t % BLOCK_LATENTS for t in range(span.start, span.stop) if t // BLOCK_LATENTS == block]
                parts.append(WindowPart(sum(t < EARLY for t in taken), sum(t >= EARLY for t in taken)))
            start, stop = (
                span.start * area + first * self.global_tokens,
                span.stop * area + (last + 1) * self.global_tokens,
            )
            waiting = self.global_tokens if span.stop < self.frames and not parts[-1].late else 0
            steps.append(Step(slice(start, stop), tuple(parts), slice(start, stop - waiting)))
        return steps

    def order(self, parts: tuple[WindowPart, ...]) -> Tensor:
        """For each token of these parts, its index in a plainly stored block: global tokens, then voxels."""
        voxels = self.global_tokens + torch.arange(BLOCK_LATENTS * self.height * self.width).view(
            -1, self.height, self.width
        )

        def strips(frames: Tensor) -> list[Tensor]:
            return [strip.flatten() for strip in frames.transpose(0, 1).split(STRIP, 2)]

        runs: list[Tensor] = []
        for early, late in parts:
            runs += [*strips(voxels[:early]), torch.arange(self.global_tokens), *strips(voxels[EARLY : EARLY + late])]
        return torch.cat(runs)

    def voxels(self, parts: tuple[WindowPart, ...]) -> list[Tensor]:
        """For each part, the indices of its voxels within the step, by frame, line and column."""
        inverses = [self.order((part,)).argsort() for part in parts]
        starts = itertools.accumulate(map(len, inverses), initial=0)
        return [start + inverse[self.global_tokens :] for start, inverse in zip(starts, inverses, strict=False)]

    def groups(self, parts: tuple[WindowPart, ...], shift: tuple[int, ...]) -> list[Group]:
        """The queries and keys of a step's attention: each part's global tokens, and then each window."""
        area, start = self.height * self.width, 0
        groups: list[Group] = []
        global_ranges, stacks = [], []
        for early, late in parts:
            own = range(start + early * area, start + early * area + self.global_tokens)
            stop = own.stop + late * area
            groups.append((_indices([own]), [range(start if early else own.stop, stop)]))  # they see themselves once
            global_ranges.append(own)
            stacks += [(first, frames) for first, frames in ((start, early), (own.stop, late)) if frames]
            start = stop
        for y, x in itertools.product(*map(spans, (self.height, self.width), WINDOW[1:], shift[1:])):
            window = []
            for (first, frames), left in itertools.product(stacks, range(x.start, x.stop, STRIP)):
                strip, line = first + frames * left * self.height, frames * min(STRIP, self.width - left)
                window.append(range(strip + y.start * line, strip + y.stop * line))
            groups.append((_indices(window), window + global_ranges))
        return groups


def _indices(ranges: list[range]) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop) for span in ranges])
