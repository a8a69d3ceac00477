"""What `--precision` means on each device: how the large linears store weights, take inputs and multiply."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from .device import Device
from .errors import InputError
from .formats import MX_GROUP, Format

Gemm = Literal["plain", "triton", "scaled_mm", "int_mm", "quack"]


@dataclass(frozen=True)
class Route:
    name: str  # as the run record counts it
    weights: Format  # what the weights are rounded to
    inputs: Format
    outputs: Format
    gemm: Gemm = "plain"  # "plain" decodes both operands to `outputs` first
    notice: str | None = None
    swiglu_epilogue: bool = False  # SwiGLU layers use our Triton GEMM, even if the others do not


def plain_route(format: Format) -> Route:
    return Route(format.value, format, format, format)


def choose_route(precision: str, device: Device, widths: Iterable[int]) -> Route:
    """The route for linears whose sides are `widths`."""
    ragged = [width for width in widths if width % MX_GROUP]
    wide = Format.BF16 if device.has_bf16 else Format.FP32
    if precision == "auto":
        precision = wide.value if ragged or not device.has_fp8 else "mxfp8" if device.has_mxfp8 else "fp8"
    hopper = device.kernels and device.capability == 90  # the one GPU on which our GEMM is known to match torch's
    if precision in ("fp32", "bf16"):
        return replace(plain_route(Format(precision)), swiglu_epilogue=hopper and precision == "bf16" and not ragged)
    if ragged:
        raise InputError(f"{precision} needs layer widths that are multiples of 32, not {ragged[0]}; use bf16")

    fp8_gemm: Gemm = "triton" if hopper else "scaled_mm"
    match precision:
        case "int8":
            return Route("int8", Format.INT8, Format.INT8, wide, "triton" if device.kernels else "int_mm")
        case "fp8" if device.has_fp8:
            return Route("fp8", Format.FP8, Format.FP8, wide, fp8_gemm)
        case "fp8":
            notice = f"{device.name} has no FP8 GEMM: fp8 weights save memory, but multiply in {wide.value}"
            return Route("fp8-storage", Format.FP8, wide, wide, notice=notice)
        case "mxfp8" if device.has_mxfp8:
            return Route("mxfp8", Format.MXFP8, Format.MXFP8, wide, "scaled_mm")
        case "mxfp8" if device.has_fp8:
            notice = f"{device.name} has no block-scaled GEMM: mxfp8 exponents are folded into FP8 row scales"
            return Route("mxfp8-folded", Format.MXFP8, Format.FP8, wide, fp8_gemm, notice)
        case "mxfp8":
            raise InputError(
                f"mxfp8 needs an Ada, Hopper or Blackwell GPU, not {device.name}; "
                "use --precision mxfp8-emulated for the same rounding"
            )
        case "mxfp8-emulated":
            return Route("mxfp8-emulated", Format.MXFP8, Format.MXFP8, wide)
    raise InputError(f"unknown precision {precision!r}")
