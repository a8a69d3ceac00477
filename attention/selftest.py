"""Whether a provider works on a device: it is installed, takes these inputs, and gives the right numbers."""

import functools
import hashlib
import os
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.device import Device
from ..engine.errors import brief
from ..engine.files import cache_folder
from ..engine.numerics import relative_error
from ..engine.record import environment, version
from .call import Call, Provider
from .heads import HeadTransform, Rope
from .methods import PACKAGES, PROVIDERS

KERNEL_HEAD_SIZES = (32, 64, 128)
# On AMD these switch on torch's fused SDPA and FA2's Triton backend.
ROCM_VARIABLES = {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1", "FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE"}
# Relative L2 on the test's input: bf16 gives 0.003, 8 bits 0.04, and Sol on its Gaussian noise about 0.1.
_ERROR_LIMITS = {"dense": 0.02, "sage": 0.08, "sparse": 0.2}


class Fault(NamedTuple):
    status: Literal["not installed", "unsupported", "wrong result"]
    reason: str


def provider_function(method: str, provider: str) -> Provider:
    module, _, function = PROVIDERS[method][provider].partition(":")
    return getattr(import_module(f".{module}", __package__), function)


def trial(method: str, shape: tuple[int, ...], device: Device, dtype: torch.dtype) -> tuple[Call, Tensor]:
    """A seeded call of that [batch, rows, heads, size], with a norm and RoPE, and its answer in fp32 on the CPU."""
    generator, (_, rows, _, size) = torch.Generator().manual_seed(0), shape
    q, k, v = torch.randn(3, *shape, generator=generator).to(device.where, dtype)
    rope = Rope.from_angles(torch.randn(rows, size // 4, generator=generator).to(device.where), size, dtype)
    # A gain of a half keeps the scores flat enough for the pooled tail to be a fair estimate.
    transform = HeadTransform(1e-5, torch.full((size,), 0.5, device=device.where), rope)
    queries, keys, values = (x.cpu().transpose(1, 2) for x in (transform(q), transform(k), v.float()))
    call = Call(q, k, v, transform, transform, tau=0.0 if method == "sparse" else None, prefix=1)
    return call, F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


@functools.cache
def fault(method: str, provider: str, device: Device, head_size: int, dtype: torch.dtype) -> Fault | None:
    """A pass is remembered on disk for this device and these versions. A failure may be mended, so it is not."""
    if known := _obstacle(provider, device, head_size, dtype):
        return known
    package = PACKAGES.get(provider)
    setting = [os.environ.get(name) for name in ROCM_VARIABLES], package and version(package.distribution)
    key = repr((method, provider, head_size, dtype, environment(device), setting))
    passed = cache_folder() / "self-tests" / hashlib.sha256(key.encode()).hexdigest()
    if os.path.exists(passed):  # noqa: PTH110 (pathlib's raises if the cache cannot be read)
        return None

    call, expected = trial(method, (1, 330, 2, head_size), device, dtype)
    try:
        with device.current():
            error = relative_error(provider_function(method, provider)(call, device).out.cpu(), expected)
    except Exception as failure:
        return Fault("unsupported", brief(failure))
    if not error < _ERROR_LIMITS[method]:
        return Fault("wrong result", f"its self-test was wrong by {error:.2g}")
    with suppress(OSError):  # without a cache the test just runs each time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return None


def _obstacle(provider: str, device: Device, head_size: int, dtype: torch.dtype) -> Fault | None:
    """What can be told without running it."""
    package = PACKAGES.get(provider)
    if provider in ("cudnn", "fa3", "fa4") and not device.capability:
        return Fault("unsupported", "it needs an NVIDIA GPU")
    if provider == "fa3" and device.capability != 90:
        return Fault("unsupported", "it needs a Hopper GPU")
    if package and not device.is_gpu:
        return Fault("unsupported", "it needs a GPU")
    if package and not _is_installed(package.module):
        return Fault("not installed", f"it is not installed: {package.install}")
    if (package or provider == "cudnn") and dtype == torch.float32:
        return Fault("unsupported", "it takes 16-bit inputs, not fp32")
    if provider in ("h3gen", "triton") and not device.kernels:
        return Fault("unsupported", f"our Triton kernels are unavailable: {device.kernel_fault or 'they need a GPU'}")
    if provider in ("h3gen", "triton") and head_size not in KERNEL_HEAD_SIZES:
        return Fault("unsupported", f"it takes head sizes {KERNEL_HEAD_SIZES}, not {head_size}")
    return None


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
    except Exception:  # its parent package is there but broken, which the test will put into words
        return True
