"""The stage timer behind every figure in a run record."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch

from .device import Device


@dataclass
class CompileClock:
    """Kernels that this process has compiled or fetched from Triton's disk cache, and the time that took."""

    kernels: int = 0
    seconds: float = 0.0


compile_clock = CompileClock()


@dataclass
class StageTime:
    seconds: float = 0.0
    peak_bytes: int = 0
    parts: dict[str, "StageTime"] = field(default_factory=dict)  # its own figures include theirs

    def add(self, seconds: float, peak_bytes: int) -> None:
        self.seconds += seconds
        self.peak_bytes = max(self.peak_bytes, peak_bytes)

    def report(self) -> dict[str, Any]:
        parts = {name: part.report() for name, part in self.parts.items()}
        return {"seconds": self.seconds, "peak_bytes": self.peak_bytes} | ({"parts": parts} if parts else {})


class StageTimer:
    """Wall time and peak memory by stage. An inner stage pauses the outer one, and compiling is booked apart."""

    def __init__(self, device: Device, foreign_bytes: Callable[[], int] = int) -> None:
        """`foreign_bytes` is what other configurations keep on the device just now. Peaks leave it out."""
        self._device, self._foreign_bytes = device, foreign_bytes
        self._stages = {
            name: StageTime() for name in ("plan", "load", "compile", "encode", "denoise", "decode", "write")
        }
        self._open: list[tuple[str, str | None]] = []
        self._mark = (time.perf_counter(), compile_clock.seconds)

    @contextmanager
    def stage(self, name: str, part: str | None = None) -> Iterator[None]:
        self._book()
        self._open.append((name, part))
        try:
            with torch.profiler.record_function(part or name):
                yield
            self._book()
        finally:
            self._open.pop()

    def report(self) -> dict[str, dict[str, Any]]:
        return {name: stage.report() for name, stage in self._stages.items()}

    def _book(self) -> None:
        """Charge everything since the last mark to the innermost open stage."""
        self._device.synchronize()
        (start, compiled), self._mark = self._mark, (time.perf_counter(), compile_clock.seconds)
        peak = self._take_peak() - self._foreign_bytes()
        if self._open:
            (name, part), compiling = self._open[-1], self._mark[1] - compiled
            stage, seconds = self._stages.setdefault(name, StageTime()), self._mark[0] - start - compiling
            stage.add(seconds, peak)
            if part:
                stage.parts.setdefault(part, StageTime()).add(seconds, peak)
            self._stages["compile"].seconds += compiling

    def _take_peak(self) -> int:
        """Torch's peak allocation since the last mark on a GPU; on a CPU, the process's size now."""
        if self._device.where.type != "cuda":
            return psutil.Process().memory_info().rss
        peak = torch.cuda.max_memory_allocated(self._device.where)
        torch.cuda.reset_peak_memory_stats(self._device.where)
        return peak
