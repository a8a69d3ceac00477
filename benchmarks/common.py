"""Timing and reporting for the benchmarks."""

import argparse
import functools
import gc
import json
import os
import statistics
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from h3gen.engine.measure.record import environment
from h3gen.engine.measure.timing import StageTimer
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime import device as engine_device


def pose_as(arch):
    """From here on, this process gives its GPU that card's kernels and defaults, on `mma.sync`."""
    os.environ["DISABLE_MMA_V3"] = "1"  # Triton then emits no `wgmma`, and keeps those kernels apart in its cache
    real = engine_device._gpu
    engine_device._gpu = functools.cache(lambda index: replace(real(index), arch=arch))


class _Pose(argparse.Action):
    def __call__(self, parser, namespace, arch, option=None):
        pose_as(arch)


def argument_parser(description):
    """A parser with the flags that every GPU benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    choices = ["sm_80", "sm_86", "sm_89"]
    parser.add_argument("--as", action=_Pose, choices=choices, help="run that card's kernels on this GPU")
    parser.add_argument("--json")
    return parser


def measure(function, repeat, warm=False):
    """The result of a call that warms up (none if already `warm`), and the median seconds of `repeat` more."""
    result, seconds = None if warm else function(), []
    for _ in range(repeat):
        torch.get_device_module().synchronize()
        start = time.perf_counter()
        function()
        torch.get_device_module().synchronize()
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds) if seconds else None


def timed(forward, repeat, device):
    gc.collect()
    timer = StageTimer(device)
    with timer.stage("forward"):
        out, seconds = measure(forward, repeat)
    return out, {"seconds": seconds, "peak_gib": timer.report()["forward"]["peak_bytes"] / 2**30}


def errors(out, reference):
    return {
        f"{name}_error": relative_error(x, y) for name, x, y in zip(("video", "audio"), out, reference, strict=True)
    }


def kernel_times(function, most=12):
    """Milliseconds by GPU kernel for one call, longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    times = Counter()
    for event in profile.key_averages():
        times[event.key[:60]] += event.self_device_time_total / 1000
    return dict((+times).most_common(most))


class Report:
    """Prints each row as it is measured, and rewrites the JSON file so that a run cut short keeps its rows."""

    def __init__(self, path, device, **workload):
        self._path = path
        self._content = {"environment": environment(device), "workload": workload, "rows": []}

    def add(self, name, **figures):
        row = {"name": name, **_rounded(figures)}
        print(json.dumps(row), flush=True)
        self._content["rows"].append(row)
        if self._path:
            Path(self._path).write_text(json.dumps(self._content, indent=1) + "\n")


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items() if item is not None}
    return float(f"{value:.4g}") if isinstance(value, float) else value
