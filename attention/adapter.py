"""What every library's attention needs from us: q and k transformed, and offsets that fit in 32 bits."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..engine.device import Device
from .call import AttentionCall
from .heads import HeadTransform

MAX_OFFSET = 2**31 - 1  # torch's memory-efficient kernel and SageAttention multiply row by stride in 32 bits
HEAD_GROUPS = 3
Library = Callable[[Tensor, Tensor, Tensor], Tensor]


def through(library: Library, call: AttentionCall, device: Device) -> Tensor:
    """`library` takes and gives [batch, rows, heads, size]."""
    parts = call.q_transform.applied(call.q, device), call.k_transform.applied(call.k, device), call.v
    rows, size = max(x.shape[1] for x in parts), call.q.shape[3]
    if all(x.shape[1] * x.stride(1) <= MAX_OFFSET for x in parts):
        return library(*parts)
    # A view into H3's fused projection gets this far at 99,865 rows. Compact copies of enough heads stay in range.
    groups = zip(*(x.split(MAX_OFFSET // (rows * size), 2) for x in parts), strict=True)
    return torch.cat([library(*(x.contiguous() for x in group)) for group in groups], 2)


def through_in_groups(library: Library, call: AttentionCall, device: Device) -> Tensor:
    """`through` for a library that makes 8-bit copies of its inputs.

    The memory plan allows a call three tensors of q's size. Transformed q and k, the copies and the output would take
    nearly five, so the heads go a group at a time.
    """
    if not (_copies(call.q_transform) or _copies(call.k_transform)):
        return through(library, call, device)
    out = call.q.new_empty(call.q.shape)
    for place, q, k, v in zip(*(x.chunk(HEAD_GROUPS, 2) for x in (out, call.q, call.k, call.v)), strict=True):
        place.copy_(through(library, replace(call, q=q, k=k, v=v), device))
    return out


def _copies(transform: HeadTransform) -> bool:
    return any(part is not None for part in vars(transform).values())
