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

MAX_OFFSET = 2**31 - 1  # torch's memory-efficient kernel and SageAttention multiply index by stride in 32 bits
HEAD_GROUPS = 3
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
ANY_BACKEND = [*_FUSED, SDPBackend.MATH]

Library = Callable[[Tensor, Tensor, Tensor], Tensor]


def run_library(library: Library, call: AttentionCall, device: Device) -> Tensor:
    """Transform q and k, and call `library`, which takes and gives [batch, tokens, heads, size]."""
    qkv = call.q_transform.applied(call.q, device), call.k_transform.applied(call.k, device), call.v
    tokens, size = max(x.shape[1] for x in qkv), call.q.shape[3]
    if all(x.shape[1] * x.stride(1) <= MAX_OFFSET for x in qkv):
        return library(*qkv)
    # A view into H3's fused projection gets this far at 99,865 tokens. Compact copies of enough heads stay in range.
    groups = zip(*(x.split(MAX_OFFSET // (tokens * size), 2) for x in qkv), strict=True)
    return torch.cat([library(*(x.contiguous() for x in group)) for group in groups], 2)


def run_library_in_groups(library: Library, call: AttentionCall, device: Device) -> Tensor:
    """Do as `run_library`, for a library that makes 8-bit copies of its inputs.

    The memory plan allows a call three tensors of q's size. Transformed q and k, the copies and the output would take
    nearly five, so the heads go a group at a time.
    """
    if call.q_transform.is_identity and call.k_transform.is_identity:
        return run_library(library, call, device)
    out = call.q.new_empty(call.q.shape)
    for group_out, q, k, v in zip(*(x.chunk(HEAD_GROUPS, 2) for x in (out, call.q, call.k, call.v)), strict=True):
        group_out.copy_(run_library(library, replace(call, q=q, k=k, v=v), device))
    return out


def attend_sdpa(call: AttentionCall, device: Device) -> AttentionOutput:
    # Never the math backend: at video lengths its score matrix takes hundreds of gigabytes.
    return AttentionOutput(attend_with_backends(call, device, _FUSED))


def attend_cudnn(call: AttentionCall, device: Device) -> AttentionOutput:
    return AttentionOutput(attend_with_backends(call, device, [SDPBackend.CUDNN_ATTENTION]))


def attend_short(
    q: Tensor, k: Tensor, v: Tensor, *, q_transform: HeadTransform, k_transform: HeadTransform, device: Device
) -> Tensor:
    """Exact attention over a prompt's few tokens. Any SDPA backend can take those, so it runs wherever torch does."""
    return attend_with_backends(AttentionCall(q, k, v, q_transform, k_transform), device, ANY_BACKEND)


def attend_with_backends(call: AttentionCall, device: Device, backends: list[SDPBackend]) -> Tensor:
    """Exact attention by torch's SDPA, on one of these backends."""

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backends):
            out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return out.transpose(1, 2)

    return run_library(exact, call, device)


def attend_fa2(call: AttentionCall, device: Device) -> AttentionOutput:
    from flash_attn.flash_attn_interface import flash_attn_func

    return AttentionOutput(run_library(flash_attn_func, call, device))


def attend_fa3(call: AttentionCall, device: Device) -> AttentionOutput:
    from flash_attn_interface import flash_attn_func

    return AttentionOutput(run_library(lambda *qkv: _without_lse(flash_attn_func(*qkv)), call, device))


def attend_fa4(call: AttentionCall, device: Device) -> AttentionOutput:
    with warnings.catch_warnings(record=True):  # it prints a page of deprecation warnings, whatever the filters say
        from flash_attn.cute import flash_attn_func

        return AttentionOutput(run_library(lambda *qkv: _without_lse(flash_attn_func(*qkv)), call, device))


def attend_xformers(call: AttentionCall, device: Device) -> AttentionOutput:
    from xformers.ops import memory_efficient_attention

    op = _xformers_fa3(device, call.q.shape[3], call.q.dtype)
    return AttentionOutput(run_library(partial(memory_efficient_attention, op=op), call, device))


def attend_sageattention(call: AttentionCall, device: Device) -> AttentionOutput:
    import sageattention

    sage = partial(sageattention.sageattn, tensor_layout="NHD")
    version_2 = hasattr(sageattention, "sageattn_qk_int8_pv_fp16_cuda")
    if version_2 and call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InputError("a CUDA Graph would leave out SageAttention 2's kernels; use sage:h3gen inside a graph")
    return AttentionOutput(run_library_in_groups(sage if version_2 else partial(_sage_1, sage), call, device))


def _sage_1(sage: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Run SageAttention 1. It centres k in place, and gives weight to the zeros that pad k and v to whole blocks of 64.

    Those take at most padding / tokens of the weight. Where that is over 1%, a call on ones measures and undoes it.
    """
    out, tokens = sage(q, k.clone(), v), k.shape[1]
    return out / sage(q, k.clone(), torch.ones_like(v)) if -tokens % 64 > tokens / 100 else out


def _without_lse(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Drop the log-sum-exp that FA4, and older builds of FA3, return beside the output."""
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
