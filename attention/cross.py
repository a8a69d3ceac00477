"""Exact attention where one side is short: a prompt, or a sound. No method or policy applies to it."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..engine.device import Device
from .call import AttentionCall
from .sdpa import ANY_BACKEND, attend_by
from .selftest import fault

LEAST_CUDNN_QUERIES = 2048  # cuDNN never shares out the keys, so fewer leave most of a GPU idle


class CrossAttention:
    def __init__(self, device: Device, head_size: int, dtype: torch.dtype) -> None:
        self._device = device
        leads = (90 <= device.capability < 120 or device.lacks_flash) and dtype != torch.float32
        self._has_cudnn = leads and not fault("dense", "cudnn", device, head_size, dtype)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Over [batch, rows, heads, size]."""
        cudnn = self._has_cudnn and q.shape[1] >= LEAST_CUDNN_QUERIES and k.shape[1] > 1
        backends = [SDPBackend.CUDNN_ATTENTION] if cudnn else ANY_BACKEND
        return attend_by(AttentionCall(q, k, v), self._device, backends)
