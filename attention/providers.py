"""Which provider runs a method on a device. None runs until it has passed a numerical test there."""

import functools
import importlib

import torch
import torch.nn.functional as F

from ..engine.device import Device
from ..engine.errors import InputError, brief
from ..engine.numerics import relative_error
from .call import Call, Provider
from .heads import HeadTransform, Rope
from .methods import PROVIDERS

KERNEL_HEAD_SIZES = (32, 64, 128)
# Relative L2 on the test's input: bf16 gives 0.003, 8 bits 0.04, and Sol on its Gaussian noise about 0.1.
_ERROR_LIMITS = {"dense": 0.02, "sage": 0.08, "sparse": 0.2}


def provider_function(method: str, provider: str) -> Provider:
    module, _, function = PROVIDERS[method][provider].partition(":")
    return getattr(importlib.import_module(f".{module}", __package__), function)


def choose_provider(
    method: str, named: str | None, device: Device, head_size: int, dtype: torch.dtype
) -> tuple[str, list[str]]:
    """The named provider, or the fastest that works; and a notice for each faster one that was passed over."""

    def fault(provider: str) -> str | None:
        return _fault(method, provider, device, head_size, dtype)

    if named is not None and fault(named):
        working = [f"{method}:{other}" for other in PROVIDERS[method] if not fault(other)]
        raise InputError(
            f"{method}:{named} cannot run on {device.name}: {fault(named)}; use {' or '.join(working) or 'dense'}"
        )
    passed_over: list[str] = []
    for provider in [named] if named else _fastest_first(method, device, dtype):
        if not fault(provider):
            cost = ", which is far slower than dense" if provider == "torch" else ""
            return provider, [f"{reason}, so {method}:{provider} runs instead{cost}" for reason in passed_over]
        passed_over.append(f"{method}:{provider} cannot run on {device.name} ({fault(provider)})")
    amd = "set TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1, or " if device.arch.startswith("gfx") else ""
    raise InputError(f"{passed_over[-1]}; {amd}try another --attention or --precision")


def _fastest_first(method: str, device: Device, dtype: torch.dtype) -> list[str]:
    if method != "dense":
        return ["h3gen", "torch"] if device.is_gpu or device.kernels else ["torch"]
    # cuDNN leads on data-centre Hopper and Blackwell. It is reported level on Ada and slower on sm_120.
    return ["cudnn", "sdpa"] if 90 <= device.capability < 120 and dtype != torch.float32 else ["sdpa"]


@functools.cache
def _fault(method: str, provider: str, device: Device, head_size: int, dtype: torch.dtype) -> str | None:
    if provider == "cudnn" and not device.capability:
        return "it needs an NVIDIA GPU"
    if provider == "cudnn" and dtype == torch.float32:
        return "it takes 16-bit inputs, not fp32"
    if provider == "h3gen" and not device.kernels:
        return f"our Triton kernels are unavailable: {device.kernel_fault or 'they need a GPU'}"
    if provider == "h3gen" and head_size not in KERNEL_HEAD_SIZES:
        return f"it takes head sizes {KERNEL_HEAD_SIZES}, not {head_size}"

    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(3, 1, 330, 2, head_size, generator=generator).to(device.where, dtype)
    rope = Rope.from_angles(torch.randn(330, head_size // 4, generator=generator).to(device.where), head_size, dtype)
    # A gain of a half keeps the scores flat enough for the pooled tail to be a fair estimate.
    transform = HeadTransform(1e-5, torch.full((head_size,), 0.5, device=device.where), rope)
    q, k, v = (x.cpu().transpose(1, 2) for x in (transform(qkv[0]), transform(qkv[1]), qkv[2].float()))
    expected = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    call = Call(qkv[0], qkv[1], qkv[2], transform, transform, tau=0.0 if method == "sparse" else None, prefix=1)
    try:
        with device.current():
            error = relative_error(provider_function(method, provider)(call, device).out.cpu(), expected)
    except Exception as failure:
        return brief(failure)
    return None if error < _ERROR_LIMITS[method] else f"its self-test was wrong by {error:.2g}"
