"""Exact attention inside groups of tokens (tiles, windows), for q and k that are RMS-normalised with no weight.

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

Group = tuple[Tensor, Sequence[range]]  # the indices of its queries, and the ranges of keys that they attend to


@dataclass(frozen=True)
class Groups:
    """Groups of queries, and the same as tables for the kernel. Every query belongs to exactly one group."""

    groups: Sequence[Group]
    indices: Tensor  # int32: each group's query tokens, and then each one's keys that are in no run
    tiles: Tensor  # int32 [tiles, 12]: (start, count) of queries and of loose keys, and the pairs of `_stretches`

    @classmethod
    def of(cls, groups: Sequence[Group], device: torch.device) -> "Groups":
        """Build the tables. A group's longest ranges of keys are cut into runs, and its other keys are loose."""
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
        return cls([(on_device[span], keys) for span, keys in placed], on_device, table)


def _stretches(keys: Sequence[range]) -> tuple[list[int], list[int]]:
    """Split a group's keys into stretches of whole runs, and the loose keys that are left over.

    A stretch is a pair (origin, end). Run n starts at origin + n x RUN, for the first pair with n < end.
    """
    spans, pairs, end = sorted(keys, key=len, reverse=True) + [range(0)] * STRETCHES, [], 0
    loose = [key for span in spans[STRETCHES:] for key in span]
    for span in spans[:STRETCHES]:
        runs = len(span) // RUN
        pairs += [span.start - end * RUN, end := end + runs]
        loose += span[runs * RUN :]
    return pairs, loose


def provider(device: Device, head_size: int, dtype: torch.dtype) -> str:
    """The name of what runs `attend`. The kernel stops at head size 64: at 128 a softmax weight could overflow fp16."""
    return "h3gen" if device.kernels and head_size in (32, 64) and dtype != torch.float32 else "sdpa"


def attend(
    q: Tensor,
    q_transform: HeadTransform,
    k: Tensor,
    v: Tensor,
    groups: Groups,
    device: Device,
    denominators: Tensor | None = None,
) -> Tensor:
    """Attend within each group, over [tokens, heads, size]. k is already transformed, and may differ from q in length.

    `denominators`, fp32 [n, heads], is filled with the softmax's sums for the first groups, which have n queries.
    """
    if provider(device, q.shape[2], q.dtype) == "h3gen":
        from .kernels.grouped import attend as kernel

        return kernel(
            q, q_transform, k, v, groups.indices, groups.tiles, device, denominators, query_tile=QUERY_TILE, run=RUN
        )
    return reference(q, q_transform, k, v, groups, denominators)


def reference(
    q: Tensor, q_transform: HeadTransform, k: Tensor, v: Tensor, groups: Groups, denominators: Tensor | None = None
) -> Tensor:
    """The torch reference of `attend`: one SDPA call for each group."""
    q = q_transform(q[None])[0].to(k.dtype)
    out = torch.empty_like(q)
    for members, spans in groups.groups:
        queries = q[members].transpose(0, 1)
        keys, values = (torch.cat([x[span.start : span.stop] for span in spans]).transpose(0, 1) for x in (k, v))
        out[members] = F.scaled_dot_product_attention(queries[None], keys[None], values[None])[0].transpose(0, 1)
        if denominators is not None and len(denominators):
            denominators[: len(members)] = (queries.float() @ keys.float().mT / q.shape[2] ** 0.5).exp().sum(2).T
            denominators = denominators[len(members) :]
    return out
