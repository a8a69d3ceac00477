"""Exact attention inside groups of rows (tiles, windows), for q and k that are RMS-normalised with no gain.

Such scores cannot pass sqrt(head size), so the kernel needs no running maximum. No group is padded or masked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.device import Device
from .heads import HeadTransform

QUERY_TILE = 64
RUN = 64  # consecutive keys that the kernel copies as one piece

Group = tuple[Tensor, Sequence[range]]  # query rows, and the ranges of key rows that they see


@dataclass(frozen=True)
class Groups:
    """Every query row belongs to exactly one group."""

    groups: Sequence[Group]
    indices: Tensor  # int32: each group's query rows, and those of its keys that are in no run
    tiles: Tensor  # int32 [tiles, 8]: four (start, count) pairs, for queries, loose keys and two stretches of runs

    @classmethod
    def of(cls, groups: Sequence[Group], where: torch.device) -> "Groups":
        """A group's two longest ranges are cut into runs: a window lies in at most two blocks."""
        indices: list[int] = []
        tiles, placed = [], []
        for queries, keys in sorted(groups, key=lambda group: -sum(map(len, group[1]))):  # the longest start first
            first, second, *short = [*sorted(keys, key=len, reverse=True), range(0)]
            runs = first.start, len(first) // RUN, second.start, len(second) // RUN
            loose = [row for span in (first[runs[1] * RUN :], second[runs[3] * RUN :], *short) for row in span]
            start, count = len(indices), len(queries)
            indices += queries.tolist() + loose
            tiles += [
                (start + n, min(QUERY_TILE, count - n), start + count, len(loose), *runs)
                for n in range(0, count, QUERY_TILE)
            ]
            placed.append((slice(start, start + count), keys))
        on_device, table = (torch.tensor(x, dtype=torch.int32, device=where) for x in (indices, tiles))
        return cls([(on_device[rows], keys) for rows, keys in placed], on_device, table)


def provider(device: Device, head_size: int, dtype: torch.dtype) -> str:
    """At head size 128 a weight could pass fp16's range."""
    return "h3gen" if device.kernels and head_size in (32, 64) and dtype != torch.float32 else "sdpa"


def attend(q: Tensor, q_transform: HeadTransform, k: Tensor, v: Tensor, groups: Groups, device: Device) -> Tensor:
    """Each is [rows, heads, size]. k is already transformed; it and v may have other rows than q."""
    if provider(device, q.shape[2], q.dtype) == "h3gen":
        from .kernels.grouped import attend as kernel

        return kernel(q, q_transform, k, v, groups, device)
    return twin(q, q_transform, k, v, groups)


def twin(q: Tensor, q_transform: HeadTransform, k: Tensor, v: Tensor, groups: Groups) -> Tensor:
    q = q_transform(q[None])[0].to(k.dtype)
    out = torch.empty_like(q)
    for queries, spans in groups.groups:
        keys, values = (torch.cat([x[span.start : span.stop] for span in spans]).transpose(0, 1) for x in (k, v))
        mixed = F.scaled_dot_product_attention(q[queries].transpose(0, 1)[None], keys[None], values[None])
        out[queries] = mixed[0].transpose(0, 1)
    return out
