"""The one place kernels are launched from, so that compile time can be told from run time."""

import time
from typing import Any

import torch
import triton

from ..measure.compiling import compile_clock
from .casts import INTERPRETED

_starts: list[float] = []  # of the compile that this launch needs, if any


def _compiling(**_: object) -> None:
    """Triton's hook before a compile. It waits for queued GPU work, whose time would be booked as compiling."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    _starts[:] = [time.perf_counter()]


triton.knobs.runtime.jit_cache_hook = _compiling


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    *arguments: Any,
    amd_warps: int = 0,
    sm_12x_warps: int = 0,
    **constants: Any,
) -> None:
    """Launch a Triton kernel, and book any compile that this causes.

    `amd_warps` and `sm_12x_warps` spread a kernel that would spill registers on those GPUs. RDNA3 holds an MMA's
    operands twice, so it also loads nothing ahead.
    """
    if (amd_warps or sm_12x_warps) and not INTERPRETED:
        target = triton.runtime.driver.active.get_current_target()
        if amd_warps and target.backend == "hip":
            constants |= {"num_warps": amd_warps, "num_stages": 1}
        elif sm_12x_warps and target.arch in (120, 121):
            constants |= {"num_warps": sm_12x_warps}
    _starts.clear()
    kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # newer Tritons no longer assume it
    for start in _starts:  # the launch also builds the kernel's launcher and loads it
        compile_clock.kernels += 1
        compile_clock.seconds += time.perf_counter() - start
