"""Which provider runs a method on a device. None runs until it has passed its self-test there."""

from functools import partial

import torch

from ..engine.device import Device
from ..engine.errors import InputError
from .methods import PROVIDERS
from .obstacles import Unsupported, obstacle
from .selftest import fault

CUDA_HEAD_SIZES = (64, 128)  # of our CUDA C++ kernels
# These are known to launch on torch's current stream. A CUDA Graph would leave out the kernels of one that does not.
CAPTURABLE = frozenset({"h3gen", "triton", "torch", "kitchen", "sdpa", "cudnn", "fa2", "fa3", "fa4"})


def choose_provider(
    method: str, named: str | None, device: Device, head_size: int, dtype: torch.dtype
) -> tuple[str, list[str]]:
    """The named provider, or the fastest that works; and a notice for each installed one that was passed over."""
    test = partial(_fault, method, device=device, head_size=head_size, dtype=dtype)
    if named is not None and (found := test(named)):
        working = " or ".join(f"{method}:{other}" for other in PROVIDERS[method] if not test(other))
        raise InputError(f"{method}:{named} cannot run on {device.name} ({found.reason}); use {working or 'dense'}")
    passed_over: list[str] = []
    for provider in [named] if named else _fastest_first(method, device, head_size, dtype):
        if not (found := test(provider)):
            cost = ", which is far slower than dense" if provider == "torch" else ""
            return provider, [f"{reason}, so {method}:{provider} runs instead{cost}" for reason in passed_over]
        if found.status != "not installed":
            passed_over.append(f"{method}:{provider} cannot run on {device.name} ({found.reason})")
    raise InputError(f"{passed_over[-1]}; `h3gen doctor` shows what works here")


def providers_to_time(first: str, device: Device, head_size: int, dtype: torch.dtype) -> list[str]:
    """`first` and the other installed providers of `sage` that might beat it here, or none if there is no contest."""
    if device.capability == 90 or first == "torch":  # on Hopper the order is from our benchmarks
        return []
    order = _fastest_first("sage", device, head_size, dtype)[:-1]
    others = [name for name in order[order.index(first) + 1 :] if not obstacle(name, device, head_size, dtype)]
    return [first, *others] if others else []


def _fault(method: str, provider: str, device: Device, head_size: int, dtype: torch.dtype) -> Unsupported | None:
    """The dense steps and layers of `sparse` run the provider's `sage`, which may be another kernel."""
    test = partial(fault, provider=provider, device=device, head_size=head_size, dtype=dtype)
    return test(method) or (test("sage") if method == "sparse" else None)


def _fastest_first(method: str, device: Device, head_size: int, dtype: torch.dtype) -> list[str]:
    if method != "dense":
        if not (device.is_gpu or device.kernels):
            return ["torch"]
        two_loops = device.kernels and device.capability and head_size in CUDA_HEAD_SIZES  # else `h3gen` is `triton`
        packages = ["kitchen", "sageattention"] if method == "sage" else ["kitchen"]
        return ["h3gen", "triton", *packages, "torch"] if two_loops else ["h3gen", *packages, "torch"]
    if not device.is_gpu or dtype == torch.float32:
        return ["sdpa"]
    if device.capability == 90:
        return ["fa4", "fa3", "cudnn", "sdpa"]
    # cuDNN and FA4 lead on data-centre Blackwell. On other cards SDPA is reported level with or ahead of the rest.
    if 100 <= device.capability < 120:
        return ["fa4", "cudnn", "sdpa"]
    # Without a flash kernel, as on Windows, SDPA is reported to take up to twice as long as cuDNN or FA2.
    return ["cudnn", "fa2", "sdpa", "xformers"] if device.lacks_flash else ["sdpa", "fa2", "xformers"]
