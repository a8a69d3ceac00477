"""The `sdpa` and `cudnn` providers of `dense`: torch's exact attention."""

import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..engine.device import Device
from .call import Answer, Call


def attend(call: Call, device: Device) -> Answer:
    # Never the math backend: at video lengths its score matrix takes hundreds of gigabytes.
    return _attend(call, device, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])


def attend_cudnn(call: Call, device: Device) -> Answer:
    return _attend(call, device, [SDPBackend.CUDNN_ATTENTION])


def _attend(call: Call, device: Device, backends: list[SDPBackend]) -> Answer:
    q, k = call.q_transform.applied(call.q, device), call.k_transform.applied(call.k, device)
    with sdpa_kernel(backends):
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), call.v.transpose(1, 2))
    return Answer(out.transpose(1, 2))
