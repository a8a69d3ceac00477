"""Exact attention inside groups of rows (tiles, windows), for q and k that are RMS-normalised with no gain.

Such scores cannot pass sqrt(head size), so the kernel needs no running maximum. No group is padded or masked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.runtime.device import Device
from .call import HeadTransform

QUERY_TILE = 64
RUN = 64  # consecutive keys that the kernel copies as one piece
STRETCHES = 4  # of such runs, in a group

Group = tuple[Tensor, Sequence[range]]  # query rows, and the ranges of key rows that they see


@dataclass(frozen=True)
class Groups:
    """Every query row belongs to exactly one group."""

    groups: Sequence[Group]
    indices: Tensor  # int32: each group's query rows, and then each one's keys that are in no run
    tiles: Tensor  # int32 [tiles, 12]: (start, count) of queries and of loose keys, and the pairs of `_stretches`

    @classmethod
    def of(cls, groups: Sequence[Group], device: torch.device) -> "Groups":
        """A group's longest ranges are cut into runs."""
        indices = torch.cat([queries for queries, _ in groups]).tolist()
        tiles, placed, start = [], [], 0
        for queries, keys in groups:
            stretches, loose = _stretches(keys)
            tiles += [
                (start + n, min(QUERY_TILE, len(queries) - n), len(indices), len(loose), *stretches)
                for n in range(0, len(queries), QUERY_TILE)
            ]
            placed.append((slice(start, start := start + len(queries)), keys))
            indices += loose
        tiles.sort(key=lambda tile: -(tile[-1] * RUN + tile[3]))  # the longest start first
        on_device, table = (torch.tensor(x, dtype=torch.int32, device=device) for x in (indices, tiles))
        return cls([(on_device[rows], keys) for rows, keys in placed], on_device, table)


def _stretches(keys: Sequence[range]) -> tuple[list[int], list[int]]:
    """Pairs (origin, end), where run n starts at the first origin + n x RUN with n < end; and the keys left over."""
    spans, pairs, end = sorted(keys, key=len, reverse=True) + [range(0)] * STRETCHES, [], 0
    loose = [row for span in spans[STRETCHES:] for row in span]
    for span in spans[:STRETCHES]:
        runs = len(span) // RUN
        pairs += [span.start - end * RUN, end := end + runs]
        loose += span[runs * RUN :]
    return pairs, loose


def provider(device: Device, head_size: int, dtype: torch.dtype) -> str:
    """At head size 128 a weight could pass fp16's range."""
    return "h3gen" if device.kernels and head_size in (32, 64) and dtype != torch.float32 else "sdpa"


def attend(
    q: Tensor,
    q_transform: HeadTransform,
    k: Tensor,
    v: Tensor,
    groups: Groups,
    device: Device,
    totals: Tensor | None = None,
) -> Tensor:
    """Each is [rows, heads, size]. k is already transformed; it and v may have other rows than q.

    `totals`, fp32 [n, heads], is filled with the softmax's denominators for the first groups, which have n queries.
    """
    if provider(device, q.shape[2], q.dtype) == "h3gen":
        from .kernels.grouped import attend as kernel

        return kernel(
            q, q_transform, k, v, groups.indices, groups.tiles, device, totals, query_tile=QUERY_TILE, run=RUN
        )
    return reference(q, q_transform, k, v, groups, totals)


def reference(
    q: Tensor, q_transform: HeadTransform, k: Tensor, v: Tensor, groups: Groups, totals: Tensor | None = None
) -> Tensor:
    q = q_transform(q[None])[0].to(k.dtype)
    out = torch.empty_like(q)
    for rows, spans in groups.groups:
        queries = q[rows].transpose(0, 1)
        keys, values = (torch.cat([x[span.start : span.stop] for span in spans]).transpose(0, 1) for x in (k, v))
        out[rows] = F.scaled_dot_product_attention(queries[None], keys[None], values[None])[0].transpose(0, 1)
        if totals is not None and len(totals):
            totals[: len(rows)] = (queries.float() @ keys.float().mT / q.shape[2] ** 0.5).exp().sum(2).T
            totals = totals[len(rows) :]
    return out
