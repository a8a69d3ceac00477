"""Which attention providers and precisions work on this machine, each with the proof of a real call."""

import os
import shutil
import statistics
import sysconfig
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ...attention import selftest
from ...attention.call import Call
from ...attention.methods import PROVIDERS
from ...attention.obstacles import not_installed, obstacle
from ...engine import rates
from ...engine.device import Device, find_device
from ...engine.errors import InputError, RunError, brief
from ...engine.linear import Linear, WrongResult, tested
from ...engine.numerics import relative_error
from ...engine.record import environment
from ...engine.routes import choose_route, wide_format
from ..request import PRECISIONS
from .calibration import measure_rates

DOCTOR_FORMAT = 1
Row = dict[str, Any]


def examine(device_name: str = "auto") -> dict[str, Any]:
    device = find_device(device_name)
    shape = (1, 8192, 8, 128) if device.is_gpu else (1, 512, 2, 128)
    side = 4096 if device.is_gpu else 256
    with device.current():
        attention = [row for method in PROVIDERS for row in _providers(method, shape, device)]
        precisions = [_precision(name, side, device) for name in PRECISIONS if name != "auto"]
    return {
        "format": DOCTOR_FORMAT,
        "environment": environment(device),
        "advice": _advice(device),
        "attention_shape": list(shape),
        "attention": attention,
        "linear_side": side,
        "precisions": precisions,
    }


def calibrate(report: dict[str, Any], device_name: str = "auto") -> None:
    """Add the rates of whatever works to the report, and save them for `h3gen plan`."""
    device = find_device(device_name)
    working = (
        [row["name"] for row in report[kind] if row["status"] == "works"] for kind in ("attention", "precisions")
    )
    with device.current():
        report["rates"] = measure_rates(device, *working)
    try:
        rates.save(device, report["rates"])
    except (OSError, RunError) as error:
        report["advice"].append(f"the timings were not saved for `h3gen plan` ({brief(error)}); set H3GEN_CACHE")


def _providers(method: str, shape: tuple[int, int, int, int], device: Device) -> Iterator[Row]:
    """Each is tested afresh, on a longer call than a self-test's."""
    (_, rows, heads, size), dtype = shape, wide_format(device).dtype
    call = selftest.trial(method, rows, heads, size, device, dtype)
    for name in PROVIDERS[method]:
        if not (fault := obstacle(name, device, size, dtype)):
            expected = selftest.expected_answer(name, call)
            fault = selftest.judge(method, name, call, expected, device)
        attend = partial(_attend, method, name, call, device)
        yield {"name": f"{method}:{name}"} | (fault._asdict() if fault else _prove(attend, expected, device))


def _attend(method: str, name: str, call: Call, device: Device) -> Tensor:
    return selftest.provider_function(method, name)(call, device).out


def _precision(name: str, side: int, device: Device) -> Row:
    try:
        route = tested(choose_route(name, device, []), device)
    except InputError as error:
        status = "wrong result" if isinstance(error, WrongResult) else "unsupported"
        return {"name": name, "status": status, "reason": str(error)}
    x, weight = torch.randn(2, side, side, generator=torch.Generator().manual_seed(0)).to(device.where)
    linear, rows = Linear(weight, route, device), x.to(route.outputs.dtype)
    return {"name": name, "route": route.name} | _prove(lambda: linear(rows), (x @ weight.T).cpu(), device)


def _prove(function: Callable[[], Tensor], expected: Tensor, device: Device) -> Row:
    error, seconds = relative_error(function().cpu(), expected), []
    for _ in range(5):
        start = time.perf_counter()
        function()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    activity = ProfilerActivity.CUDA if device.is_gpu else ProfilerActivity.CPU
    with warnings.catch_warnings(action="ignore"), profile(activities=[activity]) as trace:
        function()
        device.synchronize()
    clock = "self_device_time_total" if device.is_gpu else "self_cpu_time_total"
    longest = max(trace.key_averages(), key=lambda event: getattr(event, clock), default=None)
    return {"status": "works", "error": error, "seconds": statistics.median(seconds), "kernel": longest and longest.key}


def _advice(device: Device) -> list[str]:
    """What this machine lacks. triton-windows brings its own compiler."""
    advice = []
    if device.kernel_fault:
        advice.append(f"our Triton kernels cannot run: {device.kernel_fault}")
        if os.name != "nt" and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            advice.append("Triton needs a C compiler: install gcc, or set CC")
        if not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
            advice.append(
                "Triton needs Python's headers: install python3-dev, or a Python that is not the embedded one"
            )
    if device.is_amd:
        advice.append("AMD's driver counts other programs' memory as free: if the card drives a screen, set --max-vram")
        if not not_installed("fa2") and "FLASH_ATTENTION_TRITON_AMD_ENABLE" not in os.environ:
            advice.append("on an AMD GPU, dense:fa2 may need FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE")
    if device.notice:
        advice.append(device.notice)
    return advice
