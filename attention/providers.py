"""Which provider runs a method on a device. None runs until it has passed its self-test there."""

from functools import partial

import torch

from ..engine.device import Device
from ..engine.errors import InputError
from .methods import PROVIDERS
from .selftest import fault


def choose_provider(
    method: str, named: str | None, device: Device, head_size: int, dtype: torch.dtype
) -> tuple[str, list[str]]:
    """The named provider, or the fastest that works; and a notice for each installed one that was passed over."""
    test = partial(fault, method, device=device, head_size=head_size, dtype=dtype)
    if named is not None and (found := test(named)):
        working = " or ".join(f"{method}:{other}" for other in PROVIDERS[method] if not test(other))
        raise InputError(f"{method}:{named} cannot run on {device.name} ({found.reason}); use {working or 'dense'}")
    passed_over: list[str] = []
    for provider in [named] if named else _fastest_first(method, device, dtype):
        if not (found := test(provider)):
            cost = ", which is far slower than dense" if provider == "torch" else ""
            return provider, [f"{reason}, so {method}:{provider} runs instead{cost}" for reason in passed_over]
        if found.status != "not installed":
            passed_over.append(f"{method}:{provider} cannot run on {device.name} ({found.reason})")
    raise InputError(f"{passed_over[-1]}; `h3gen doctor` shows what works here")


def _fastest_first(method: str, device: Device, dtype: torch.dtype) -> list[str]:
    if method != "dense":
        others = ["triton"] * (device.capability == 90) + ["kitchen"] + ["sageattention"] * (method == "sage")
        return ["h3gen", *others, "torch"] if device.is_gpu or device.kernels else ["torch"]
    if not device.is_gpu or dtype == torch.float32:
        return ["sdpa"]
    if device.capability == 90:
        return ["fa4", "fa3", "cudnn", "sdpa"]
    # cuDNN and FA4 lead on data-centre Blackwell. On other cards SDPA is reported level with or ahead of the rest.
    return ["fa4", "cudnn", "sdpa"] if 100 <= device.capability < 120 else ["sdpa", "fa2", "xformers"]
