"""What every library's attention needs from us: q and k transformed, and offsets that fit in 32 bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..engine.device import Device
from .call import Call

MAX_OFFSET = 2**31 - 1  # torch's memory-efficient kernel and SageAttention multiply row by stride in 32 bits


def through(library: Callable[[Tensor, Tensor, Tensor], Tensor], call: Call, device: Device) -> Tensor:
    """`library` takes and gives [batch, rows, heads, size]."""
    parts = call.q_transform.applied(call.q, device), call.k_transform.applied(call.k, device), call.v
    rows, size = max(x.shape[1] for x in parts), call.q.shape[3]
    if all(x.shape[1] * x.stride(1) <= MAX_OFFSET for x in parts):
        return library(*parts)
    # A view into H3's fused projection gets this far at 99,865 rows. Compact copies of enough heads stay in range.
    groups = zip(*(x.split(MAX_OFFSET // (rows * size), 2) for x in parts), strict=True)
    return torch.cat([library(*(x.contiguous() for x in group)) for group in groups], 2)
