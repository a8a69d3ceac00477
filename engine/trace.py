"""Labelled traces from torch's profiler, and a forward's time by kind of kernel."""

import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from .device import Device

Event = dict[str, Any]  # in Chrome's trace format, which counts microseconds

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


def label(name: str) -> AbstractContextManager[object]:
    """A named range in a trace, and nothing while no profiler runs."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else nullcontext()


@contextmanager
def traced(name: str, device: Device, events: list[Event]) -> Iterator[None]:
    """Adds what the block ran to `events`, under that label."""
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.where.type == "cuda")
    device.synchronize()
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler, label(name):
        yield
        device.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events += json.loads(path.read_text("utf-8", "replace"), strict=False)["traceEvents"]


def seconds_by_kind(events: list[Event], *, on_gpu: bool) -> dict[str, Counter[str]]:
    """Each kernel once, by name; on a CPU, each of torch's outermost operations.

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
    """With the time of its launch. The profiler does not record every way of launching one."""
    launches = {x["args"].get("correlation"): x["ts"] for x in spans if x.get("cat") in _LAUNCHES}
    return ((x, launches.get(x["args"].get("correlation"), math.nan)) for x in spans if x.get("cat") in _ON_GPU)


def _operations(spans: list[Event]) -> Iterator[tuple[Event, float]]:
    end = -math.inf
    for event in sorted((x for x in spans if x.get("cat") == "cpu_op"), key=lambda x: (x["ts"], -x["dur"])):
        if event["ts"] >= end:
            end = event["ts"] + event["dur"]
            yield event, event["ts"]
