"""Which provider of `sage` is the fastest on a GPU for which we have no figures, found by timing them there.

They are timed on the first long call that a model really makes. That needs no memory beyond the call's own, and
planning or checking a request never starts it.
"""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from ..engine.errors import RunError, brief
from ..engine.measure.compiling import compile_clock
from ..engine.measure.record import log
from ..engine.runtime.device import Device
from ..engine.tensor_cache import SavedTimings
from .call import AttentionCall
from .providers import fault, provider_digest, provider_function, sampled_error

LEAST_FLOPS = 4e12  # H3 at 12,000 tokens. In a shorter call preparation dominates, and the first provider always runs.
MOST_TOKENS = 40_000  # a longer call is timed on its first tokens
LEAST_SAVING = 0.1  # share of the first provider's time that another must save
ROUNDS = 2
ERROR_LIMIT = 0.2  # against exact attention. Rounding stays far under it, but libraries have other kernels at length.


def pick(first: str, seconds: Mapping[str, float], flops: float = math.inf) -> str:
    """The provider for a `sage` call of so many FLOPs, given the one that runs by default and the timings."""
    if not seconds or flops < LEAST_FLOPS:
        return first
    fastest = min(seconds, key=seconds.__getitem__)
    return fastest if seconds[fastest] <= (1 - LEAST_SAVING) * seconds.get(first, math.inf) else first


def named(seconds: Mapping[str, float]) -> dict[str, float]:
    """The timings under the names that records use."""
    return {f"sage:{provider}": x for provider, x in seconds.items()}


def recall(providers: Sequence[str], device: Device, head_size: int, dtype: torch.dtype) -> dict[str, float]:
    """Read the seconds that `measure` saved for these providers, versions and GPU, less any provider that now fails."""
    saved = _saved(providers, device, head_size, dtype).read() or {}
    seconds = {name: saved[name] for name in providers if name in saved}
    return {name: x for name, x in seconds.items() if not fault("sage", name, device, head_size, dtype)}


def measure(providers: Sequence[str], call: AttentionCall, device: Device) -> dict[str, float]:
    """Time each provider that gets `call` right, and save the seconds. The time spent is booked as compiling."""
    with compile_clock.tuning():
        call = replace(call, q=call.q[:, :MOST_TOKENS], k=call.k[:, :MOST_TOKENS], v=call.v[:, :MOST_TOKENS])
        faults = {name: _why_unfit(name, call, device) for name in providers}
        seconds = {name: math.inf for name in providers if not faults[name]}
        for name in list(seconds) * ROUNDS:  # in turns, so that a GPU that heats up slows all alike
            device.synchronize()
            before = time.perf_counter()
            provider_function("sage", name)(call, device)
            device.synchronize()
            seconds[name] = min(seconds[name], time.perf_counter() - before)
    if not seconds:  # the call itself is at fault, as when it holds NaN
        return {}

    for name in providers:
        if faults[name]:
            log.warning("sage:%s cannot run on %s (%s), so it was not timed", name, device.name, faults[name])
    if (chosen := pick(providers[0], seconds)) != providers[0]:
        times = ", ".join(f"{name} {1000 * x:.0f} ms" for name, x in seconds.items())
        log.warning("long calls of sage will run on sage:%s, the fastest on %s (%s)", chosen, device.name, times)
    if providers[0] in seconds:  # or one passing failure would rule it out for good
        with suppress(OSError, RunError):  # without a cache they are timed in each process
            _saved(providers, device, call.q.shape[3], call.q.dtype).write(seconds)
    return seconds


def _why_unfit(provider: str, call: AttentionCall, device: Device) -> str | None:
    """Why the provider may not run this call, or None if it may. Trying it also warms it up."""
    if found := fault("sage", provider, device, call.q.shape[3], call.q.dtype):
        return found.reason
    try:
        error = sampled_error(call, provider_function("sage", provider)(call, device).out)
    except Exception as failure:  # each library has its own, and one may need more memory than the plan allows
        return brief(failure)
    return None if error < ERROR_LIMIT else f"a long call was wrong by {error:.2g}"


def _saved(providers: Sequence[str], device: Device, head_size: int, dtype: torch.dtype) -> SavedTimings:
    return SavedTimings("attention", [provider_digest("sage", name, device, head_size, dtype) for name in providers])
