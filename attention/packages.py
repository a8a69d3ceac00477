"""Providers from optional packages, each imported when it is picked. They agree only on q, k and v coming first."""

import functools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.device import Device
from ..engine.errors import InputError
from ..engine.numerics import relative_error
from .adapter import through, through_in_groups
from .call import AttentionCall, AttentionOutput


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
    try:
        from xformers.ops import memory_efficient_attention
        from xformers.ops.fmha import flash3

        op = flash3.FwOp, None
        out = memory_efficient_attention(*(x.transpose(1, 2).to(device.where, dtype) for x in (q, k, v)), op=op)
    except Exception:  # not built, or not for this GPU
        return None
    return op if relative_error(out.cpu().transpose(1, 2), F.scaled_dot_product_attention(q, k, v)) < 0.02 else None
