"""Times, errors and rates at a video's length, from calls that run back to back as a model runs them."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ...attention import cost, selftest
from ...attention.call import AttentionCall
from ...attention.heads import HeadTransform, Rope
from ...engine.device import Device
from ...engine.errors import brief
from ...engine.formats import quantize
from ...engine.linear import Linear, tested
from ...engine.memory import GIB
from ...engine.numerics import relative_error
from ...engine.rates import arithmetic
from ...engine.routes import LinearScheme, choose_scheme, compute_format_for
from ...engine.rows import Norm
from ...engine.stream import ResidualStream

# H3's default clip.
TOKENS, PREFIX, HEADS, HEAD_SIZE = 38_222, 926, 56, 128
TAU = 1.0
DRIFT_TOKENS = 48  # tokens this far apart have unrelated content
Figures = dict[str, Any]


class Calibration(NamedTuple):
    figures: dict[str, Figures]  # by name: `shape`, `seconds` and `error`, or the `reason` that there are none
    rates: dict[str, float]


def calibrate(device: Device, attention: Iterable[str], precisions: Iterable[str]) -> Calibration:
    """For those `METHOD:PROVIDER`s and precisions, which must have passed their self-tests here."""
    figures: dict[str, Figures] = {}
    rates: dict[str, float] = {}
    for name in precisions:
        route = tested(choose_scheme(name, device, []), device)
        figures[name], rate = _linear(route, device)
        if not route.decodes:
            rates[arithmetic(route)] = rate
    for name in attention:
        try:
            figures[name], rates[name] = _attention(name, device)
        except RuntimeError as error:  # where SDPA is not fused, it holds every score; `plan` names the gap
            figures[name] = {"reason": brief(error)}
    rows, width = _sides(device)
    rates["row_bytes"] = (
        4 * rows * width * compute_format_for(device).dtype.itemsize / _norm_seconds(rows, width, device)
    )
    rates |= {"launches": 1 / _norm_seconds(1, width, device), "host_bytes": _copy(rows * width, device)}
    return Calibration(figures, rates)


def video_call(method: str, device: Device, *, short: bool = False) -> AttentionCall:
    """A seeded call whose neighbouring tokens are alike, as a video's are. A small GPU gets a quarter of the heads."""
    tokens, heads = TOKENS, HEADS if device.memory > 10 * GIB and device.has_bf16 else HEADS // 4
    if short or not device.is_gpu:
        tokens, heads = (8192, 8) if device.is_gpu else (2048, 1)
    where, dtype = device.where, compute_format_for(device).dtype
    generator = torch.Generator(where).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=where, dtype=dtype)

    places, content = torch.arange(tokens, device=where), noise(tokens // DRIFT_TOKENS + 2, heads, HEAD_SIZE)
    between = (places % DRIFT_TOKENS / DRIFT_TOKENS).to(dtype)[:, None, None]
    drift = content[places // DRIFT_TOKENS].lerp_(content[places // DRIFT_TOKENS + 1], between)
    q, k, v = noise(3, 1, tokens, heads, HEAD_SIZE).mul_(0.5).add_(drift)
    rope = Rope.from_angles(places[:, None] * torch.logspace(-2, -6, HEAD_SIZE // 4, device=where), HEAD_SIZE, dtype)
    transform = HeadTransform(1e-5, torch.ones(HEAD_SIZE, device=where), rope)
    return AttentionCall(q, k, v, transform, transform, TAU if method == "sparse" else None, PREFIX * tokens // TOKENS)


def _linear(route: LinearScheme, device: Device) -> tuple[Figures, float]:
    """The figures and FLOPs a second of a GEMM alone, whose input is already rounded. The error is against fp32."""
    rows, width = _sides(device) if device.is_gpu else (256, 1024)
    x, weight = torch.randn(rows, width, device=device.where), torch.randn(width, width, device=device.where)
    linear, operand = Linear(weight, route, device), quantize(x, route.inputs)
    error, seconds = (
        relative_error(linear(operand)[-256:], x[-256:] @ weight.T),
        _seconds(lambda: linear(operand), device),
    )
    return {"shape": [rows, width, width], "seconds": seconds, "error": error}, 2 * rows * width**2 / seconds


def _attention(name: str, device: Device) -> tuple[Figures, float]:
    """The figures and FLOPs a second of a call with all its preparation. The error is against exact attention."""
    method, provider = name.split(":")
    call, attend = video_call(method, device, short=provider == "torch"), selftest.provider_function(method, provider)
    out, share = attend(call, device)
    error, density = selftest.sampled_error(call, out), None if share is None else float(share)
    del out
    seconds, (_, tokens, heads, size) = _seconds(lambda: attend(call, device), device), call.q.shape
    figures = {"shape": list(call.q.shape), "seconds": seconds, "error": error, "density": density}
    return figures, cost.flops(tokens, heads * size, density) / seconds


def _norm_seconds(rows: int, width: int, device: Device) -> float:
    """A residual and a norm, which read two rows and write two."""
    x, update = torch.randn(2, rows, width, device=device.where, dtype=compute_format_for(device).dtype)
    stream, norm = ResidualStream(x, device), Norm(torch.ones(1, width, device=device.where), 1e-5)

    def step() -> None:
        stream.add(update)
        stream.norm(norm, compute_format_for(device))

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
