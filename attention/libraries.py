"""Attention providers from torch and from optional packages, each of which is imported when it is picked."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..engine.errors import InputError
from ..engine.runtime.device import Device
from ..engine.selftest import self_test
from .call import AttentionCall, AttentionOutput, HeadTransform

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


def attend_fa2(call: AttentionCall, device: Device) -> AttentionOutput:
    from flash_attn.flash_attn_interface import flash_attn_func

    return AttentionOutput(through(flash_attn_func, call, device))


def attend_fa3(call: AttentionCall, device: Device) -> AttentionOutput:
    from flash_attn_interface import flash_attn_func

    return AttentionOutput(through(lambda *qkv: _output(flash_attn_func(*qkv)), call, device))


def attend_fa4(call: AttentionCall, device: Device) -> AttentionOutput:
    with warnings.catch_warnings(record=True):  # it prints a page of deprecation warnings, whatever the filters say
        from flash_attn.cute import flash_attn_func

        return AttentionOutput(through(lambda *qkv: _output(flash_attn_func(*qkv)), call, device))


def attend_xformers(call: AttentionCall, device: Device) -> AttentionOutput:
    from xformers.ops import memory_efficient_attention

    op = _xformers_fa3(device, call.q.shape[3], call.q.dtype)
    return AttentionOutput(through(partial(memory_efficient_attention, op=op), call, device))


def attend_sageattention(call: AttentionCall, device: Device) -> AttentionOutput:
    import sageattention

    sage = partial(sageattention.sageattn, tensor_layout="NHD")
    version_2 = hasattr(sageattention, "sageattn_qk_int8_pv_fp16_cuda")
    if version_2 and call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InputError("a CUDA Graph would leave out SageAttention 2's kernels; use sage:h3gen inside a graph")
    return AttentionOutput(through_in_groups(sage if version_2 else partial(_sage_1, sage), call, device))


def _sage_1(sage: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Version 1 centres k in place, and gives weight to the zeros that pad k and v to a multiple of 64 rows.

    Those take at most padding / rows of the weight. Where that is over 1%, a call on ones measures and undoes it.
    """
    out, rows = sage(q, k.clone(), v), k.shape[1]
    return out / sage(q, k.clone(), torch.ones_like(v)) if -rows % 64 > rows / 100 else out


def _output(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """FA4, and older builds of FA3, return the log-sum-exp too."""
    return result[0] if isinstance(result, tuple) else result


@functools.cache
def _xformers_fa3(device: Device, head_size: int, dtype: torch.dtype) -> Any:
    """xformers' FA3 operator if it gives the right answer on this GPU, else None for xformers' own choice."""
    q, k, v = torch.randn(3, 1, 2, 200, head_size, generator=torch.Generator().manual_seed(0))

    def operator() -> Any:
        from xformers.ops.fmha import flash3

        return flash3.FwOp, None

    def run() -> Tensor:
        from xformers.ops import memory_efficient_attention

        qkv = (x.transpose(1, 2).to(device.torch_device, dtype) for x in (q, k, v))
        return memory_efficient_attention(*qkv, op=operator()).transpose(1, 2)

    return None if self_test(run, F.scaled_dot_product_attention(q, k, v), 0.02) else operator()
