"""Why a provider cannot run on a device, as far as can be told without running it."""

from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch

from ..engine.device import Device
from .methods import PACKAGES

KERNEL_HEAD_SIZES = (32, 64, 128)


class Unsupported(NamedTuple):
    status: Literal["not installed", "unsupported", "wrong result"]
    reason: str


def obstacle(provider: str, device: Device, head_size: int, dtype: torch.dtype) -> Unsupported | None:
    package = PACKAGES.get(provider)
    if provider in ("cudnn", "fa3", "fa4") and not device.capability:
        return Unsupported("unsupported", "it needs an NVIDIA GPU")
    if provider == "fa3" and device.capability != 90:
        return Unsupported("unsupported", "it needs a Hopper GPU")
    if package and not device.is_gpu:
        return Unsupported("unsupported", "it needs a GPU")
    if absent := not_installed(provider):
        return absent
    if provider == "kitchen" and 0 < device.capability < 75:
        return Unsupported("unsupported", "it needs sm_75 or newer")
    on_turing = provider == "kitchen" and device.capability == 75  # which has no bf16, so its models run in fp32
    if (package or provider == "cudnn") and dtype == torch.float32 and not on_turing:
        return Unsupported("unsupported", "it takes 16-bit inputs, not fp32")
    if provider in ("h3gen", "triton") and not device.kernels:
        return Unsupported(
            "unsupported", f"our Triton kernels are unavailable: {device.kernel_fault or 'they need a GPU'}"
        )
    if provider in ("h3gen", "triton") and head_size not in KERNEL_HEAD_SIZES:
        return Unsupported("unsupported", f"it takes head sizes {KERNEL_HEAD_SIZES}, not {head_size}")
    return None


def not_installed(provider: str) -> Unsupported | None:
    package = PACKAGES.get(provider)
    if package and not _is_installed(package.module):
        return Unsupported("not installed", f"it is not installed: {package.install}")
    return None


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
    except Exception:  # its parent package is there but broken, which the test will put into words
        return True
