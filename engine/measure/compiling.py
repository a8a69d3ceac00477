"""The count of compiled kernels and of the time that they took, which run records show apart from run time."""

from dataclasses import dataclass


@dataclass
class CompileClock:
    """Kernels that this process has compiled or fetched from Triton's disk cache, and the time that took."""

    kernels: int = 0
    seconds: float = 0.0


compile_clock = CompileClock()
