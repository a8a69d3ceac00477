"""The timer of a run's phases, which its record calls stages, and labelled traces from torch's profiler."""

import json
import math
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.profiler import ProfilerActivity

from ..runtime.device import Device
from .compiling import compile_clock

Event = dict[str, Any]  # in Chrome's trace format, which counts microseconds

_PHASES = "plan", "load", "compile", "encode", "denoise", "decode", "write"  # a run record's `stages`
ATTENTION = "attention"  # the label of all that a provider does, preparation included
# The first match decides. CUTLASS and cuDNN name attention kernels much as they do GEMMs.
_KINDS = {
    ATTENTION: r"(?i)attend|attention|attn|flash|fmha|sdpa|^_(survey|route|list_exact|round_\w+|transform_heads)$",
    "gemm": r"(?i)matmul|gemm|nvjet|^Cijk_|^_persistent_sum$|^aten::(linear|_int_mm|_scaled_mm)$",
    "copies": r"^Mem(cpy|set)",
    "rows": r"",
}
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")


@dataclass
class StageTime:
    """The wall time and peak memory of one phase, or of a part of one."""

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
    """Measures wall time and peak memory by phase.

    An inner phase pauses the outer one, and compiling is booked apart.
    """

    def __init__(self, device: Device, foreign_bytes: Callable[[], int] = int) -> None:
        """`foreign_bytes` is what other configurations keep on the device just now. Peaks leave it out."""
        self._device, self._foreign_bytes = device, foreign_bytes
        self._stages = {name: StageTime() for name in _PHASES}
        self._open: list[tuple[str, str | None]] = []
        self._mark = (time.perf_counter(), compile_clock.seconds)

    @contextmanager
    def stage(self, name: str, part: str | None = None) -> Iterator[None]:
        """Charge the block to the phase `name`, and also to that phase's `part` if one is given."""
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
        """Charge everything since the last mark to the innermost open phase."""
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
        if self._device.torch_device.type != "cuda":
            return psutil.Process().memory_info().rss
        peak = torch.cuda.max_memory_allocated(self._device.torch_device)
        torch.cuda.reset_peak_memory_stats(self._device.torch_device)
        return peak


def label(name: str) -> AbstractContextManager[object]:
    """A named range in a trace, and nothing while no profiler runs."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else nullcontext()


@contextmanager
def traced(name: str, device: Device, events: list[Event]) -> Iterator[None]:
    """Profile the block under the label `name`, and add what it ran to `events`."""
    activities = [ProfilerActivity.CPU]
    if device.torch_device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    device.synchronize()
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler, label(name):
        yield
        device.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events += json.loads(path.read_text("utf-8", "replace"), strict=False)["traceEvents"]


def seconds_by_kind(events: list[Event], *, on_gpu: bool) -> dict[str, Counter[str]]:
    """The seconds of each kernel, by kind and by name. On a CPU, torch's outermost operations stand for kernels.

    One that was launched under the attention label is attention, whatever its name.
    """
    spans = [event for event in events if event.get("ph") == "X"]
    labels = [
        (x["ts"], x["ts"] + x["dur"]) for x in spans if (x.get("cat"), x["name"]) == ("user_annotation", ATTENTION)
    ]
    kinds: dict[str, Counter[str]] = {kind: Counter() for kind in _KINDS}
    for event, launched in _kernels(spans) if on_gpu else _operations(spans):
        named = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, event["name"]))
        kind = ATTENTION if any(start <= launched < end for start, end in labels) else named
        kinds[kind][event["name"]] += event["dur"] / 1e6
    return kinds


def _kernels(spans: list[Event]) -> Iterator[tuple[Event, float]]:
    """Yield each GPU event with the time of its launch, which is NaN where the profiler did not record that."""
    launches = {x["args"].get("correlation"): x["ts"] for x in spans if x.get("cat") in _LAUNCHES}
    return ((x, launches.get(x["args"].get("correlation"), math.nan)) for x in spans if x.get("cat") in _ON_GPU)


def _operations(spans: list[Event]) -> Iterator[tuple[Event, float]]:
    """Yield each of torch's outermost CPU operations with the time of its start."""
    end = -math.inf
    for event in sorted((x for x in spans if x.get("cat") == "cpu_op"), key=lambda x: (x["ts"], -x["dur"])):
        if event["ts"] >= end:
            end = event["ts"] + event["dur"]
            yield event, event["ts"]
