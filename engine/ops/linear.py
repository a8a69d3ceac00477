"""The large linear layer at every precision, and the self-test of the scheme that it runs on."""

import functools
from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Self

from ..errors import InputError, brief
from ..runtime.device import Device
from ..runtime.graphs import NO_CAPTURE
from ..selftest import self_test
from . import gemm, rowwise
from .formats import (
    SCALE_TILE,
    Format,
    Held,
    Operand,
    Packed,
    Padded,
    Target,
    combine_rows,
    dequantize,
    derived,
    fill_spare,
    fold_exponents,
    quantize,
    widened,
)
from .lora import Factors, side_branch, with_headroom
from .precision import LinearScheme, beside_lora
from .residual import ResidualStream, row_ops
from .rowwise import Residual

_TORCH_GEMMS = {"plain": gemm.plain, "scaled_mm": gemm.scaled_mm, "int_mm": gemm.int_mm}
_ADVICE = "; choose another precision"
_ERROR_LIMIT = 0.06  # the self-test's operands are exact in their formats, but a LoRA's rounding gives up to 0.03


class WrongResult(InputError):
    """A scheme ran its self-test, but got the result wrong."""


class BaseLinear:
    """What a block asks of a linear layer, whoever holds its weight. A subclass multiplies, in `_apply`."""

    def __init__(self, scheme: LinearScheme, device: Device, calls: Counter[str] | None, spare: int = 0) -> None:
        self.scheme, self.spare, self._device = scheme, spare, device
        self._calls: Counter[str] = Counter() if calls is None else calls

    @property
    def takes(self) -> Target:
        """The format in which the kernel before this linear should leave its input."""
        return Padded(self.spare) if self.spare else self.scheme.inputs

    @property
    def can_add(self) -> bool:
        """Whether the GEMM's epilogue can add the product to a residual stream."""
        return self.scheme.adds_in_epilogue

    def __call__(self, x: Operand | Tensor, onto: Residual | None = None) -> Tensor:
        """Multiply x [tokens, K] by the weight.

        If it `can_add`, the product may go `onto` a residual stream. Then only the first tokens' product, which has not
        been added, is returned.
        """
        return self._apply(x if isinstance(x, Operand) else self.operand(x), onto=onto)

    def operand(self, x: Tensor) -> Operand:
        """Round x to what this linear `takes`."""
        return self._quantize(x, self.takes)

    def swiglu(self, x: Operand, into: Target) -> Operand:
        """SwiGLU of the product, for a weight whose first half of rows is the gate."""
        if self.scheme.fuses_swiglu:
            return self._quantize(self._apply(x, swiglu=True), into)
        return row_ops(self._device, into).swiglu(self._apply(x), into)

    def gelu(self, x: Operand, into: Target) -> Operand:
        return row_ops(self._device, into).gelu(self._apply(x), into)

    def _quantize(self, x: Tensor, into: Target) -> Operand:
        if isinstance(into, Format) and x.dtype == into.dtype:
            return Operand(x, into)
        return row_ops(self._device, into).quantize(x, into)

    def _apply(self, x: Operand, swiglu: bool = False, onto: Residual | None = None) -> Tensor:
        raise NotImplementedError


class Linear(BaseLinear):
    """A linear layer that multiplies as its `scheme` says, and counts each call in `calls` under the scheme's name.

    It rounds a plain `weight` [N, K] once, and takes a quantised one as it is stored.

    A `lora` is never merged, which would round most of it away. It runs as a side branch, and its product joins the
    weight's before the result is rounded. In MXFP8 it is `spare` further columns of the one GEMM: the weight holds `up`
    there, and the linear `takes` inputs with room for the branch's activations, so no call copies an operand.
    """

    def __init__(
        self,
        weight: Held,
        scheme: LinearScheme,
        device: Device,
        *,
        bias: Tensor | None = None,
        calls: Counter[str] | None = None,
        lora: Factors | None = None,
    ) -> None:
        if isinstance(weight, Tensor):
            weight = quantize(weight.to(device.torch_device), scheme.weights)
        if isinstance(weight, Operand) and (weight.format, scheme.inputs) == (Format.MXFP8, Format.FP8):
            weight = fold_exponents(weight)
        self._down: Operand | None
        self._up: Operand | None
        self._down, self._up = side_branch(lora, scheme) if lora else (None, None)
        spare = 0
        if self._down and self._up and scheme.inputs is Format.MXFP8:
            assert isinstance(weight, Operand)
            spare = -weight.width % SCALE_TILE + self._up.width
            weight, self._down = widened(weight, spare), widened(self._down, spare)
            fill_spare(weight, self._up)
            self._up = None
        if lora and scheme.inputs in (Format.FP8, Format.INT8):
            assert isinstance(weight, Operand)
            weight = with_headroom(weight, lora)
            scheme = beside_lora(scheme, device)
        super().__init__(scheme, device, calls, spare)
        self._weight = weight
        self._bias = None if bias is None else bias.to(device.torch_device, torch.float32)

    @property
    def columns(self) -> int:
        """N, the width of the result."""
        return self._weight.shape[0] if isinstance(self._weight, Packed) else len(self._weight.values)

    def map(self, move: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `move(tensor)` for each of its tensors, which always come in the same order."""
        other, weight = copy(self), self._weight
        if isinstance(weight, Packed):
            other._weight = replace(weight, tensors=tuple(move(tensor) for tensor in weight.tensors))
        else:
            other._weight = weight.map(move)
        other._bias = None if self._bias is None else move(self._bias)
        other._down, other._up = (factor and factor.map(move) for factor in (self._down, self._up))
        return other

    def select(self, columns: Tensor) -> Self:
        """A copy that computes only these columns of the result."""

        def taken(x: Operand) -> Operand:
            return combine_rows([x], lambda part: part[columns])

        other, weight = copy(self), self._weight
        if isinstance(weight, Packed):
            other._weight = derived([weight], (len(columns), weight.shape[1]), lambda whole: whole[columns])
        else:
            other._weight = taken(weight)
        other._bias = None if self._bias is None else self._bias[columns]
        other._up = self._up and taken(self._up)
        return other

    def _apply(self, x: Operand, swiglu: bool = False, onto: Residual | None = None) -> Tensor:
        self._calls[self.scheme.name] += 1
        weight, side = self._weight, None
        if isinstance(weight, Packed):
            weight = Operand(weight.decode(self.scheme.outputs.dtype), self.scheme.outputs)
        if self._down and self._up:
            side = self._quantize(self._multiply(x, self._down), self._up.format), self._up
        elif self._down:
            x = x if x.width == weight.width else widened(x, self.spare)  # the caller did not ask what this `takes`
            fill_spare(x, self._quantize(self._multiply(x, self._down), x.format))
        return self._multiply(x, weight, self._bias, side, swiglu, onto)

    def _multiply(
        self,
        x: Operand,
        weight: Operand,
        bias: Tensor | None = None,
        side: tuple[Operand, Operand] | None = None,
        swiglu: bool = False,
        onto: Residual | None = None,
    ) -> Tensor:
        dtype = self.scheme.outputs.dtype
        if self.scheme.gemm == "quack" and not side:
            return gemm.quack(x, weight, bias, dtype, swiglu=swiglu)
        if swiglu or self.scheme.gemm == "triton":
            from ..kernels.gemm import matmul

            few_rows = self.scheme.few_rows
            return matmul(x, weight, bias, dtype, self._device, side=side, swiglu=swiglu, few_rows=few_rows, onto=onto)
        if self.scheme.gemm == "scaled_mm" and x.format is Format.NVFP4:
            if not self._device.kernels:
                return gemm.rescale(gemm.fp4_sums(x, weight), x, weight, bias, side)
            from ..kernels.rescale import rescale

            return rescale(gemm.fp4_sums(x, weight), x, weight, bias, side)
        if side:
            return gemm.plain(x, weight, bias, dtype, side)
        return _TORCH_GEMMS[self.scheme.gemm](x, weight, bias, dtype)


class FineLinear(Linear):
    """A narrow linear that reads another's rounded inputs, but keeps about twice the format's bits of its own weight.

    What rounding takes from the weight becomes further rows of it, and the two halves of the product are summed.
    """

    def __init__(self, weight: Tensor, scheme: LinearScheme, device: Device, *, bias: Tensor | None = None) -> None:
        rest = weight - dequantize(quantize(weight, scheme.weights))
        bias = None if bias is None else F.pad(bias, (0, len(bias)))
        super().__init__(torch.cat([weight, rest]), scheme, device, bias=bias)

    def __call__(self, x: Operand | Tensor, onto: Residual | None = None) -> Tensor:
        assert onto is None
        return torch.add(*super().__call__(x).chunk(2, 1))


@functools.cache
def tested(scheme: LinearScheme, device: Device, with_lora: bool = False) -> LinearScheme:
    """Return the scheme if it passes its self-test on this device, or else the first stand-in that does, with a notice.

    Torch's Windows builds lack a row-wise FP8 GEMM, so ours stands in for that. Torch's stands in for our 16-bit GEMM.
    After those comes the scheme's fallback.
    """
    try:
        with NO_CAPTURE:  # the server checks a request, which may need a new scheme, while a job runs
            _self_test(scheme, device, with_lora)
    except InputError as error:
        if (scheme.gemm, scheme.inputs) == ("scaled_mm", Format.FP8) and device.kernels:
            notice = f"torch's FP8 GEMM does not work on {device.name}, so h3gen's own runs instead"
            return tested(replace(scheme, gemm="triton").noting(notice), device, with_lora)
        cause = str(error).removesuffix(_ADVICE)
        if scheme.gemm == "plain" and scheme.swiglu_epilogue:
            unfused = tested(replace(scheme, swiglu_epilogue=False), device, with_lora)
            return unfused.noting(f"with h3gen's GEMM, {cause}, so torch's runs instead")
        if scheme.fallback is None:
            raise
        other = tested(scheme.fallback, device, with_lora)
        return other.noting(f"{cause}, so {other.name} runs instead")
    return scheme


def _self_test(scheme: LinearScheme, device: Device, with_lora: bool) -> None:
    """Refuse a scheme that raises or gives noise on this device, before a model is loaded onto it."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(200, 256), (512, 256), (512,), (16, 256), (512, 16)]
    x, weight, bias, down, up = (torch.randn(shape, generator=generator) for shape in shapes)
    x, weight = dequantize(quantize(x, scheme.inputs)), dequantize(quantize(weight / 16, scheme.weights))
    up = up / 200
    product = F.linear(x, weight + up @ down if with_lora else weight, bias)
    expected = torch.cat([product, rowwise.swiglu(product, Format.FP32).values, product * bias], 1)

    def run() -> Tensor:
        torch_device = device.torch_device
        lora = Factors(down.to(torch_device), up.to(torch_device)) if with_lora else None
        linear = Linear(weight, scheme, device, bias=bias, lora=lora)
        operand = row_ops(device, linear.takes).quantize(x.to(torch_device), linear.takes)
        zeros = torch.zeros(product.shape, dtype=scheme.outputs.dtype, device=torch_device)
        token_types = zeros.new_zeros(len(x), dtype=torch.int32)
        stream = ResidualStream(zeros, device, token_types, mixed=1)  # so that both ends of the epilogue run
        stream.add_product(linear, operand, bias[None].to(torch_device))
        return torch.cat([linear(operand), linear.swiglu(operand, scheme.outputs).values, stream.flush()], 1)

    if not (failure := self_test(run, expected, _ERROR_LIMIT)):
        return
    error, cause = failure
    if cause is not None:
        raise InputError(f"{scheme.name} linears do not run on {device.name} ({brief(cause)}){_ADVICE}") from cause
    raise WrongResult(f"{scheme.name} linears give wrong results on {device.name} (error {error:.2g}){_ADVICE}")
