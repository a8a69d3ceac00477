"""The large linear layer, on whichever route was chosen for it."""

import functools
from collections import Counter
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from . import gemm, rows
from .device import Device
from .errors import InputError, brief
from .formats import Format, Operand, fold_exponents, quantize
from .numerics import relative_error
from .routes import Route
from .stream import row_ops

_TORCH_GEMMS = {"plain": gemm.plain, "scaled_mm": gemm.scaled_mm, "int_mm": gemm.int_mm}


class WrongResult(InputError):
    """A route ran its self-test, and gave other numbers."""


class Linear:
    """Rounds `weight` [N, K] once, and counts each call in `calls` under its route's name."""

    def __init__(
        self,
        weight: Tensor,
        route: Route,
        device: Device,
        *,
        bias: Tensor | None = None,
        calls: Counter[str] | None = None,
    ) -> None:
        self.route, self._device = route, device
        self._calls: Counter[str] = Counter() if calls is None else calls
        self._bias = None if bias is None else bias.to(device.where, torch.float32)
        self._weight = quantize(weight.to(device.where), route.weights)
        if (route.weights, route.inputs) == (Format.MXFP8, Format.FP8):
            self._weight = fold_exponents(self._weight)

    @property
    def takes(self) -> Format:
        return self.route.inputs

    def __call__(self, x: Operand | Tensor) -> Tensor:
        return self._multiply(x if isinstance(x, Operand) else self._quantize(x, self.takes))

    def swiglu(self, x: Operand, into: Format) -> Operand:
        """SwiGLU of the product, for a weight whose first half of rows is the gate."""
        if self.route.gemm in ("triton", "quack") or self.route.swiglu_epilogue:
            return self._quantize(self._multiply(x, swiglu=True), into)
        return row_ops(self._device, into).swiglu(self._multiply(x), into)

    def _quantize(self, x: Tensor, into: Format) -> Operand:
        return Operand(x, into) if x.dtype == into.dtype else row_ops(self._device, into).quantize(x, into)

    def _multiply(self, x: Operand, swiglu: bool = False) -> Tensor:
        self._calls[self.route.name] += 1
        dtype = self.route.outputs.dtype
        if self.route.gemm == "quack":
            return gemm.quack(x, self._weight, self._bias, dtype, swiglu=swiglu)
        if swiglu or self.route.gemm == "triton":
            from .kernels.gemm import matmul

            return matmul(x, self._weight, self._bias, dtype, self._device, swiglu=swiglu)
        return _TORCH_GEMMS[self.route.gemm](x, self._weight, self._bias, dtype)


@functools.cache
def tested(route: Route, device: Device) -> Route:
    """The route, once it has passed a test here. Torch's Windows builds lack a row-wise FP8 GEMM: ours stands in."""
    try:
        _self_test(route, device)
    except InputError:
        if (route.gemm, route.inputs) != ("scaled_mm", Format.FP8) or not device.kernels:
            raise
        notice = f"torch's FP8 GEMM does not work on {device.name}, so h3gen's own runs instead"
        return tested(replace(route, gemm="triton", notice="; ".join(filter(None, [route.notice, notice]))), device)
    return route


def _self_test(route: Route, device: Device) -> None:
    """Refuse a route that raises or gives noise on this device, before a model is loaded onto it."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in [(200, 256), (512, 256), (512,)])
    product, advice = F.linear(x, weight / 16, bias), "choose another precision"
    expected = torch.cat([product, rows.swiglu(product, Format.FP32).values], 1)
    try:
        linear, operand = Linear(weight / 16, route, device, bias=bias), quantize(x.to(device.where), route.inputs)
        actual = torch.cat([linear(operand), linear.swiglu(operand, route.outputs).values], 1)
        error = relative_error(actual.cpu(), expected)
    except Exception as fault:
        raise InputError(f"{route.name} linears do not run on {device.name} ({brief(fault)}); {advice}") from fault
    if not error < 0.06:  # FP8 rounding of both operands gives 0.03
        raise WrongResult(f"{route.name} linears give wrong results on {device.name} (error {error:.2g}); {advice}")
