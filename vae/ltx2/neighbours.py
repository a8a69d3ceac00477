"""Attention to a box of neighbouring cells, which moves inward at a border. Tensors are [T, H, W, heads, size]."""

import functools
from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.runtime.device import Device
from ..decoder import require_agreement

BOX = 8  # queries that the torch reference takes at once, each way


def reference(q: Tensor, k: Tensor, v: Tensor, window: Sequence[int]) -> Tensor:
    """The torch reference: masked SDPA on one box of queries at a time. q is already scaled."""
    out = torch.empty_like(q)
    axes = [_boxes(cells, side, q.device) for cells, side in zip(q.shape[:3], window, strict=True)]
    for boxes in product(*axes):
        queries, keys, (t, y, x) = zip(*boxes, strict=True)
        box_q, box_k, box_v = (part.flatten(0, 2).transpose(0, 1)[None] for part in (q[queries], k[keys], v[keys]))
        mask = t[:, None, None, :, None, None] & y[:, None, None, :, None] & x[:, None, None, :]
        attended = F.scaled_dot_product_attention(box_q, box_k, box_v, mask.flatten(0, 2).flatten(1), scale=1.0)
        out[queries] = attended[0].transpose(0, 1).unflatten(0, mask.shape[:3])
    return out


def _boxes(cells: int, side: int, device: torch.device) -> list[tuple[slice, slice, Tensor]]:
    """The boxes along one axis, each as its queries, the keys that any of them sees, and the mask between the two."""
    starts, boxes = (torch.arange(cells) - side // 2).clamp(0, cells - side), []
    for first in range(0, cells, BOX):
        own = starts[first : first + BOX]
        keys = slice(int(own[0]), int(own[-1]) + side)
        offset = torch.arange(keys.start, keys.stop) - own[:, None]
        boxes.append((slice(first, first + BOX), keys, ((offset >= 0) & (offset < side)).to(device)))
    return boxes


def provider(device: Device, head_size: int, dtype: torch.dtype) -> str:
    """Whose code runs `attend`."""
    return "h3gen" if device.kernels and head_size in (16, 32, 64) and dtype != torch.float32 else "sdpa"


def attend(q: Tensor, k: Tensor, v: Tensor, window: Sequence[int], device: Device) -> Tensor:
    """Compute `reference`, with the kernel where there is one."""
    if provider(device, q.shape[4], q.dtype) == "sdpa":
        return reference(q, k, v, window)
    from .kernels.neighbours import attend as kernel

    return kernel(q, k, v, window)


@functools.cache
def self_test(device: Device, head_size: int, dtype: torch.dtype) -> None:
    """Check the kernel against its torch reference, once, if this device uses it."""
    if provider(device, head_size, dtype) == "h3gen":
        generator = torch.Generator().manual_seed(0)
        q, k, v = torch.randn(3, 5, 6, 9, 1, head_size, generator=generator).to(device.torch_device, dtype)
        q, window = q / head_size**0.5, (3, 5, 5)
        expected = reference(q.float(), k.float(), v.float(), window)
        require_agreement(lambda: attend(q, k, v, window, device), expected, device)
