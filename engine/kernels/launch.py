"""The one place kernels are launched from, so that compile time can be told from run time."""

import time
from typing import Any

import triton

from ..timing import compile_clock


def _compiled(**_: object) -> None:
    compile_clock.kernels += 1


triton.knobs.runtime.jit_post_compile_hook = _compiled


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    before, start = compile_clock.kernels, time.perf_counter()
    kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # newer Tritons no longer assume it
    if compile_clock.kernels != before:
        compile_clock.seconds += time.perf_counter() - start
