"""The `sdpa` and `cudnn` providers of `dense`: torch's exact attention."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..engine.device import Device
from .adapter import through
from .call import AttentionCall, AttentionOutput
from .heads import HeadTransform

_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
ANY_BACKEND = [*_FUSED, SDPBackend.MATH]


def attend_sdpa(call: AttentionCall, device: Device) -> AttentionOutput:
    # Never the math backend: at video lengths its score matrix takes hundreds of gigabytes.
    return AttentionOutput(attend_by(call, device, _FUSED))


def attend_cudnn(call: AttentionCall, device: Device) -> AttentionOutput:
    return AttentionOutput(attend_by(call, device, [SDPBackend.CUDNN_ATTENTION]))


def attend_short(
    q: Tensor, k: Tensor, v: Tensor, *, q_transform: HeadTransform, k_transform: HeadTransform, device: Device
) -> Tensor:
    """For a prompt's few rows, which any backend can take, so that this runs wherever torch does."""
    return attend_by(AttentionCall(q, k, v, q_transform, k_transform), device, ANY_BACKEND)


def attend_by(call: AttentionCall, device: Device, backends: list[SDPBackend]) -> Tensor:
    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backends):
            mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return mixed.transpose(1, 2)

    return through(exact, call, device)
