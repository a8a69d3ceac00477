"""Who attends to whom in the Fast VAE, one block of five latent frames at a time.

A block's rows are its global tokens and then its voxels. Its keys and values are stored window by window, so that
attention reads long runs. A shifted window reaches into the next block, so they go into a ring of three blocks.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.grouped import Group
from .config import BLOCK_LATENTS

WINDOW = (BLOCK_LATENTS, 16, 16)
SHIFTS = ((0, 0, 0), (2, 8, 8))  # of even and odd layers
RING = 3


class BlockWindows(NamedTuple):
    places: Tensor  # where each row's key and value go in the ring
    groups: list[Group]


def spans(length: int, window: int, shift: int) -> list[slice]:
    """The windows along one axis. Those at the borders are simply smaller."""
    return [slice(max(start, 0), min(start + window, length)) for start in range(-shift, length, window)]


def cells_in_window(shape: tuple[int, ...], shift: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    t, y, x = ((torch.arange(n) + s) % size for n, s, size in zip(shape, shift, WINDOW, strict=True))
    return t, y, x


def block_windows(shape: tuple[int, ...], shift: tuple[int, ...], global_tokens: int) -> list[BlockWindows]:
    """For a latent of [T, h, w]. A window's list of keys is shared by its parts, and grows as each is placed."""
    frames, height, width = shape
    slot_rows = global_tokens + BLOCK_LATENTS * height * width
    voxels = torch.arange(global_tokens, slot_rows).view(BLOCK_LATENTS, height, width)
    windows = list(itertools.product(*(spans(*axis) for axis in zip(shape, WINDOW, shift, strict=True))))
    keys: dict[int, list[range]] = defaultdict(list)
    blocks = []
    for block, first in enumerate(range(0, frames, BLOCK_LATENTS)):
        slot = block % RING * slot_rows
        tokens, cursor = range(slot, slot + global_tokens), slot + global_tokens
        groups: list[Group] = []
        for n, (t, y, x) in enumerate(windows):
            if t.start < first + BLOCK_LATENTS and t.stop > first:
                rows = voxels[max(t.start - first, 0) : t.stop - first, y, x].flatten()
                keys[n] += [range(cursor, cursor + len(rows)), tokens]
                groups.append((rows, keys[n]))
                cursor += len(rows)
        groups.insert(0, (torch.arange(global_tokens), [range(slot, cursor)]))
        blocks.append(BlockWindows(slot + torch.cat([rows for rows, _ in groups]).argsort(), groups))
    return blocks
