"""The `sdpa` and `cudnn` providers of `dense`: torch's exact attention."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..engine.device import Device
from .call import Answer, Call
from .heads import HeadTransform

MAX_OFFSET = 2**31 - 1  # torch's memory-efficient kernel multiplies row by stride in 32 bits
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def attend(call: Call, device: Device) -> Answer:
    # Never the math backend: at video lengths its score matrix takes hundreds of gigabytes.
    return Answer(_attend(call, device, _FUSED))


def attend_cudnn(call: Call, device: Device) -> Answer:
    return Answer(_attend(call, device, [SDPBackend.CUDNN_ATTENTION]))


def attend_short(
    q: Tensor, k: Tensor, v: Tensor, *, q_transform: HeadTransform, k_transform: HeadTransform, device: Device
) -> Tensor:
    """For a prompt's few rows, which any backend can take, so that this runs wherever torch does."""
    return _attend(Call(q, k, v, q_transform, k_transform), device, [*_FUSED, SDPBackend.MATH])


def _attend(call: Call, device: Device, backends: list[SDPBackend]) -> Tensor:
    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backends):
            return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(
                1, 2
            )

    parts = call.q_transform.applied(call.q, device), call.k_transform.applied(call.k, device), call.v
    _, rows, _, size = call.q.shape
    if all(rows * x.stride(1) <= MAX_OFFSET for x in parts):
        return exact(*parts)
    # A view into H3's fused projection gets this far at 99,865 rows. Compact copies of enough heads stay in range.
    groups = zip(*(x.split(MAX_OFFSET // (rows * size), 2) for x in parts), strict=True)
    return torch.cat([exact(*(x.contiguous() for x in group)) for group in groups], 2)
