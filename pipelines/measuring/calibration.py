"""A device's rates, from calls that are large enough to hide their launch, run back to back as a model runs them."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch

from ...attention import cost, selftest
from ...attention.call import Call
from ...attention.heads import HeadTransform, Rope
from ...engine.device import Device
from ...engine.formats import quantize
from ...engine.linear import Linear, tested
from ...engine.rates import arithmetic
from ...engine.routes import Route, choose_route, wide_format
from ...engine.rows import Norm
from ...engine.stream import Stream

HEAD_SIZE = 128


def measure_rates(device: Device, attention: Iterable[str], precisions: Iterable[str]) -> dict[str, float]:
    """For those `METHOD:PROVIDER`s and precisions, which must work here."""
    routes = [tested(choose_route(name, device, []), device) for name in precisions]
    distinct = {arithmetic(route): route for route in routes if not route.decodes}
    rates = {name: _gemm(route, device) for name, route in distinct.items()}
    for name in attention:
        with suppress(torch.OutOfMemoryError):  # where SDPA is not fused, it holds every score; `plan` names the gap
            rates[name] = _attention(name, device)
    rows, width = _sides(device)
    return rates | {
        "row_bytes": 4 * rows * width * wide_format(device).dtype.itemsize / _norm_seconds(rows, width, device),
        "launches": 1 / _norm_seconds(1, width, device),
        "host_bytes": _copy(rows * width, device),
    }


def _gemm(route: Route, device: Device) -> float:
    rows, width = _sides(device) if device.is_gpu else (256, 1024)
    linear = Linear(torch.randn(width, width, device=device.where), route, device)
    x = quantize(torch.randn(rows, width, device=device.where), route.inputs)
    return 2 * rows * width**2 / _seconds(lambda: linear(x), device)


def _attention(name: str, device: Device) -> float:
    method, provider = name.split(":")
    rows, heads = (32768, 16) if device.is_gpu and provider != "torch" else (8192, 8) if device.is_gpu else (2048, 1)
    where, dtype, attend = device.where, wide_format(device).dtype, selftest.provider_function(method, provider)
    q, k, v = torch.randn(3, 1, rows, heads, HEAD_SIZE, device=where, dtype=dtype)
    rope = Rope.from_angles(torch.randn(rows, HEAD_SIZE // 4, device=where), HEAD_SIZE, dtype)
    transform = HeadTransform(1e-5, torch.ones(HEAD_SIZE, device=where), rope)
    call = Call(q, k, v, transform, transform, tau=0.0 if method == "sparse" else None, prefix=1)
    density = cost.expected_density(rows, 1, 0.0, trained=False) if method == "sparse" else None
    return cost.flops(rows, heads * HEAD_SIZE, density) / _seconds(lambda: attend(call, device), device)


def _norm_seconds(rows: int, width: int, device: Device) -> float:
    """A residual and a norm, which read two rows and write two."""
    x, update = torch.randn(2, rows, width, device=device.where, dtype=wide_format(device).dtype)
    stream, norm = Stream(x, device), Norm(torch.ones(1, width, device=device.where), 1e-5)

    def step() -> None:
        stream.add(update)
        stream.norm(norm, wide_format(device))

    return _seconds(step, device)


def _copy(size: int, device: Device) -> float:
    source = torch.zeros(size, dtype=torch.uint8, pin_memory=device.where.type == "cuda")
    target = torch.empty_like(source, device=device.where)
    return size / _seconds(lambda: target.copy_(source, non_blocking=True), device)


def _sides(device: Device) -> tuple[int, int]:
    return (32768, 4096) if device.is_gpu else (2048, 1024)


def _seconds(function: Callable[[], object], device: Device) -> float:
    """A GPU runs for long enough to reach its power limit."""

    def mean(calls: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        device.synchronize()
        return (time.perf_counter() - start) / calls

    function()
    once, enough = mean(1), 0.25 if device.is_gpu else 0.02
    return mean(math.ceil(enough / once)) if once < enough else once
