"""The count of compiled kernels and of the time that they took, which run records show apart from run time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class CompileClock:
    """Kernels that this process has compiled or fetched from Triton's disk cache, and the time that took."""

    kernels: int = 0
    seconds: float = 0.0

    @contextmanager
    def tuning(self) -> Iterator[None]:
        """Book all the time within as compiling. Kernels that are compiled meanwhile do not count twice."""
        start, before = time.perf_counter(), self.seconds
        yield
        self.seconds = before + time.perf_counter() - start


compile_clock = CompileClock()
