"""What `--precision` means on each device: how the large linears store weights, take inputs and multiply."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from ..errors import InputError
from ..runtime.device import Device
from ..weights.checkpoint import Checkpoint, Encoding, RandomWeights
from .formats import MX_GROUP, Format, Held, stored_bytes

Gemm = Literal["plain", "triton", "scaled_mm", "int_mm", "quack"]


@dataclass(frozen=True)
class LinearScheme:
    """How one linear stores its weight, rounds its inputs and multiplies them."""

    name: str  # as the run record counts it
    weights: Format  # what the weights are rounded to
    inputs: Format
    outputs: Format
    gemm: Gemm = "plain"  # "plain" decodes both operands to `outputs` first
    notice: str | None = None
    swiglu_epilogue: bool = False  # SwiGLU layers use our Triton GEMM, even if the others do not
    as_stored: bool = False  # the weights stay as a quantised file holds them
    few_rows: bool = False  # inputs have about 100 tokens, so our GEMM takes small tiles to fill the GPU
    fallback: "LinearScheme | None" = None  # what `auto` runs if this scheme fails its self-test

    @property
    def fuses_swiglu(self) -> bool:
        """Whether its GEMM applies SwiGLU in the epilogue."""
        return self.gemm in ("triton", "quack") or self.swiglu_epilogue

    @property
    def adds_in_epilogue(self) -> bool:
        """Whether its GEMM can put a gated product onto the residual stream."""
        return self.gemm == "triton"

    @property
    def decodes(self) -> bool:
        """Whether the weight has no GEMM of its own, and so is decoded at each call."""
        return self.gemm == "plain" and (self.as_stored or self.weights.is_8bit)

    def adapted(self, change: Callable[["LinearScheme"], "LinearScheme"]) -> "LinearScheme":
        """This scheme and each of its fallbacks, after the same change."""
        return replace(change(self), fallback=self.fallback and self.fallback.adapted(change))

    def noting(self, notice: str | None) -> "LinearScheme":
        """This scheme with one more thing to tell the user, ahead of its own notice."""
        return replace(self, notice="; ".join(filter(None, [notice, self.notice])) or None)


def plain_scheme(format: Format) -> LinearScheme:
    """The scheme that holds everything in one format, with no scales."""
    return LinearScheme(format.value, format, format, format)


def automatic_precisions(device: Device) -> list[str]:
    """What `auto` tries on this device, the best first.

    INT8 errs under half as much as FP8. GeForce cards also multiply it at twice FP8's rate, or at MXFP8's, and Hopper a
    little faster. So it follows only on data-centre Blackwell, and on a Hopper that must do without our GEMM.
    """
    if device.capability >= 120:
        return ["int8", "mxfp8", "bf16"]
    if device.has_mxfp8:
        return ["mxfp8", "int8", "bf16"]
    if device.has_fp8:
        return ["fp8", "int8", "bf16"] if device.capability == 90 and not device.kernels else ["int8", "fp8", "bf16"]
    if device.capability >= 80 or _is_rdna3(device):
        return ["int8", "bf16"]
    return [compute_format_for(device).value]


def best_8bit(device: Device) -> str:
    """The 8-bit precision that suits this device. INT8 has a GEMM everywhere, even where `auto` does not round."""
    best = automatic_precisions(device)[0]
    return best if Format(best).is_8bit else "int8"


def choose_scheme(precision: str, device: Device, widths: Iterable[int]) -> LinearScheme:
    """The scheme that `precision` means on this device, for linears whose sides are `widths`."""
    ragged = [width for width in widths if width % MX_GROUP]
    compute_format = compute_format_for(device)
    if precision == "auto":
        names = [compute_format.value] if ragged else automatic_precisions(device)
        schemes = [choose_scheme(name, device, ragged) for name in reversed(names)]
        return functools.reduce(lambda fallback, scheme: replace(scheme, fallback=fallback), schemes)
    hopper = device.kernels and device.capability == 90  # the one GPU on which our GEMM is known to match torch's
    if precision in ("fp32", "bf16"):
        return replace(plain_scheme(Format(precision)), swiglu_epilogue=hopper and precision == "bf16" and not ragged)
    if ragged:
        raise InputError(f"{precision} needs layer widths that are multiples of 32, not {ragged[0]}; use bf16")

    fp8_gemm = _fp8_gemm(device)
    match precision:
        case "int8":
            is_slow = not device.is_gpu and not torch.cpu._is_vnni_supported()
            notice = "this CPU has no AVX-512 VNNI, so int8 runs many times slower than fp32" if is_slow else None
            gemm: Gemm = "triton" if device.kernels else "int_mm"
            return LinearScheme("int8", Format.INT8, Format.INT8, compute_format, gemm, notice)
        case "fp8" if fp8_gemm:
            return LinearScheme("fp8", Format.FP8, Format.FP8, compute_format, fp8_gemm)
        case "fp8":
            lack = "FP8 GEMM without Triton or torch 2.12" if device.has_fp8 else "FP8 GEMM"
            notice = f"{device.name} has no {lack}: fp8 weights save memory, but multiply in {compute_format.value}"
            return LinearScheme("fp8-storage", Format.FP8, compute_format, compute_format, notice=notice)
        case "mxfp8" if device.has_mxfp8:
            return LinearScheme("mxfp8", Format.MXFP8, Format.MXFP8, compute_format, "scaled_mm")
        case "mxfp8" if fp8_gemm:
            notice = f"{device.name} has no block-scaled GEMM: mxfp8 exponents are folded into FP8 row scales"
            return LinearScheme("mxfp8-folded", Format.MXFP8, Format.FP8, compute_format, fp8_gemm, notice)
        case "mxfp8" if device.has_fp8:
            return replace(choose_scheme("fp8", device, ()), name="mxfp8-storage", weights=Format.MXFP8)
        case "mxfp8":
            raise InputError(
                f"mxfp8 needs an Ada, Hopper or Blackwell GPU, not {device.name}; "
                "use --precision mxfp8-emulated for the same rounding"
            )
        case "nvfp4" if device.has_mxfp8:
            return LinearScheme("nvfp4", Format.NVFP4, Format.NVFP4, compute_format, "scaled_mm")
        case "nvfp4":
            raise InputError(
                f"nvfp4 needs a Blackwell GPU, not {device.name}; --precision auto runs an NVFP4 file on any device, "
                "and --precision nvfp4-emulated gives the same rounding"
            )
        case "mxfp8-emulated" | "nvfp4-emulated":
            format = Format(precision.removesuffix("-emulated"))
            return LinearScheme(precision, format, format, compute_format)
    raise InputError(f"unknown precision {precision!r}")


def choose_schemes(
    precision: str, device: Device, checkpoint: Checkpoint, keys: Collection[str]
) -> dict[str, LinearScheme]:
    """Choose a scheme for each of these linears, from headers alone. A quantised file's formats may differ by layer."""
    ragged = {key for key in keys if is_ragged(checkpoint.shapes[key])}
    if precision not in ("auto", "fp32", "bf16") and 0 < len(ragged) < len(keys):
        notice = ragged_notice(len(ragged), len(keys))
        kept = choose_schemes(compute_format_for(device).value, device, checkpoint, ragged)
        schemes = choose_schemes(precision, device, checkpoint, [key for key in keys if key not in ragged])
        return {key: replace(kept[key], notice=notice) if key in ragged else schemes[key] for key in keys}
    four_bit = [key for key in keys if _offers_4_bits(checkpoint.encodings.get(key))]
    if precision.startswith("nvfp4") and 0 < len(four_bit) < len(keys):  # its maker chose the layers that bear 4 bits
        notice = f"{len(keys) - len(four_bit)} of {len(keys)} large linears keep the format that the file gives them"
        schemes = {
            key: scheme.noting(notice) for key, scheme in choose_schemes("auto", device, checkpoint, keys).items()
        }
        return schemes | choose_schemes(precision, device, checkpoint, four_bit)
    widths = {width for key in keys for width in checkpoint.shapes[key]}
    quantised = any(key in checkpoint.encodings for key in keys)
    asked = choose_scheme(
        compute_format_for(device).value if quantised and precision == "auto" else precision, device, widths
    )
    if precision == "auto" and not isinstance(checkpoint, RandomWeights):
        asked = asked.noting(_rounding_notice(asked, device))

    def scheme(key: str) -> LinearScheme:
        encoding = checkpoint.encodings.get(key)
        if encoding is None or precision == "fp32":
            return asked
        if precision == "auto":
            return _native_scheme(encoding, device, checkpoint.shapes[key])
        if precision == "bf16":
            return _storage_scheme(encoding, Format.BF16)
        if encoding.format is asked.weights:
            return replace(asked, as_stored=True)
        again = (
            f"--precision {precision} rounds the {encoding.name} weights of {checkpoint.name} a second time; "
            "--precision auto keeps them as they are"
        )
        return asked.noting(again)

    return {key: scheme(key) for key in keys}


def is_ragged(shape: Iterable[int]) -> bool:
    """Whether a weight has a side that is no multiple of 32, which no 8-bit GEMM takes."""
    return any(side % MX_GROUP for side in shape)


def ragged_notice(ragged: int, linears: int) -> str:
    return f"{ragged} of {linears} large linears are not rounded to 8 bits, which needs sides that are multiples of 32"


def beside_lora(scheme: LinearScheme, device: Device) -> LinearScheme:
    """The scheme of a linear with a LoRA. Torch's row-scaled GEMMs cannot add a side product, so ours stands in."""
    if scheme.inputs not in (Format.FP8, Format.INT8) or scheme.gemm == "plain":
        return scheme
    if device.kernels:
        return replace(scheme, gemm="triton")
    slower = f"without our Triton kernels, {scheme.name} linears with a LoRA multiply in {scheme.outputs.value}"
    return replace(scheme, name=f"{scheme.name}-emulated", gemm="plain", notice=slower)


def merging_scheme(scheme: LinearScheme, encoding: Encoding | None) -> LinearScheme:
    """The scheme of a weight that a LoKr, LoHa or DoRA is merged into. A second rounding would lose the change."""
    if encoding is None or (scheme.weights is Format.FP32 and not scheme.as_stored):
        return scheme
    notice = (
        f"a LoKr, LoHa or DoRA is added to {encoding.name} weights as they are decoded at each call, "
        f"so those linears multiply in {scheme.outputs.value}"
    )
    return replace(_storage_scheme(encoding, scheme.outputs), notice=notice)


def read_weight(checkpoint: Checkpoint, key: str, scheme: LinearScheme, device: torch.device) -> Held:
    """Read a weight in the form that a `Linear` with this scheme takes."""
    return checkpoint.stored(key, device) if scheme.as_stored else checkpoint.read(key, device)


def weight_bytes(checkpoint: Checkpoint, key: str, scheme: LinearScheme) -> int:
    """The bytes that a `Linear` with this scheme keeps on the device for a weight."""
    if scheme.as_stored:
        return checkpoint.encodings[key].size
    return stored_bytes(scheme.weights, *checkpoint.shapes[key])


def _is_rdna3(device: Device) -> bool:
    return device.arch.startswith("gfx11")


def _fp8_gemm(device: Device) -> Gemm | None:
    """The GEMM for FP8 with row scales, if the device has one.

    Before 2.12, torch's kernel for Ada sets up its workspace on the default stream. On any other stream, as in a CUDA
    Graph, it can hang or give wrong numbers.
    """
    unsafe = device.capability == 89 and torch.__version__ < "2.12"
    if device.kernels and (unsafe or device.capability == 90):
        return "triton"
    return "scaled_mm" if device.has_fp8 and not unsafe else None


def _rounding_notice(scheme: LinearScheme, device: Device) -> str | None:
    """What `auto` gives up when it rounds a 16-bit file, and the flag that is more exact."""
    if scheme.weights in (Format.FP8, Format.MXFP8):
        advice = "--precision int8 is more exact, with under half the error"
    elif scheme.weights is Format.INT8 and _is_rdna3(device):
        advice = f"that halves their memory, but --precision bf16 is more exact and as fast on {device.name}"
    elif scheme.weights is Format.INT8 and not device.has_fp8:
        advice = "--precision bf16 is more exact, but slower and twice as large"
    else:
        return None
    return f"--precision auto rounds the transformer's weights to {scheme.weights.name}; {advice}"


def _offers_4_bits(encoding: Encoding | None) -> bool:
    return encoding is not None and encoding.format is Format.NVFP4 and not encoding.full_precision


def _native_scheme(encoding: Encoding, device: Device, widths: Iterable[int]) -> LinearScheme:
    """The scheme that `auto` gives a quantised weight: its format's own GEMM if there is one, or else decoding."""
    format, compute_format = encoding.format, compute_format_for(device)
    if encoding.full_precision:
        notice = (
            f"the file marks some {encoding.name} layers as full precision, so they multiply in {compute_format.value}"
        )
        return replace(_storage_scheme(encoding, compute_format), notice=notice)
    storage = _storage_scheme(encoding, compute_format)
    if format is Format.NVFP4:  # 4-bit activations are never a default
        faster = "; --precision nvfp4 is faster, but rounds activations to 4 bits too" if device.has_mxfp8 else ""
        return replace(storage, notice=f"{storage.notice}{faster}")
    if format and (format is Format.INT8 or _fp8_gemm(device)) and not is_ragged(widths):
        return replace(choose_scheme(format.value, device, ()), as_stored=True, fallback=storage)
    return storage


def _storage_scheme(encoding: Encoding, compute_format: Format) -> LinearScheme:
    """The scheme that keeps a weight as its file holds it, and decodes it at each call."""
    notice = f"{encoding.name} weights stay packed, and are decoded to multiply in {compute_format.value} at each call"
    return LinearScheme(
        f"{encoding.name}-storage",
        encoding.format or compute_format,
        compute_format,
        compute_format,
        notice=notice,
        as_stored=True,
    )


def compute_format_for(device: Device) -> Format:
    """The format of the residual stream and of linears' results on this device."""
    return Format.BF16 if device.has_bf16 else Format.FP32
