from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error
from h3gen.engine.ops import gemm, linear
from h3gen.engine.ops.formats import Format, Operand, dequantize, quantize
from h3gen.engine.ops.linear import FineLinear, Linear
from h3gen.engine.ops.precision import choose_scheme, plain_scheme
from h3gen.engine.runtime.device import Device, find_device


def posing_as(arch):
    return Device(torch.device("meta"), arch, arch, 2**35, kernels=arch != "cpu")


@pytest.mark.parametrize(
    ("arch", "auto", "fp8", "mxfp8"),
    [
        ("sm_121", "int8", "fp8", "mxfp8"),
        ("sm_120", "int8", "fp8", "mxfp8"),
        ("sm_100", "mxfp8", "fp8", "mxfp8"),
        ("sm_90", "int8", "fp8", "mxfp8-folded"),
        ("sm_89", "int8", "fp8", "mxfp8-folded"),
        ("sm_86", "int8", "fp8-storage", None),
        ("sm_80", "int8", "fp8-storage", None),
        ("gfx1100", "int8", "fp8-storage", None),
        ("gfx942", "bf16", "fp8-storage", None),
        ("sm_75", "fp32", "fp8-storage", None),
        ("cpu", "fp32", "fp8-storage", None),
    ],
)
def test_the_precision_table(arch, auto, fp8, mxfp8):
    def scheme(precision):
        return choose_scheme(precision, posing_as(arch), [64])

    assert (scheme("auto").name, scheme("fp8").name) == (auto, fp8)
    assert (scheme("int8").name, scheme("mxfp8-emulated").name) == ("int8", "mxfp8-emulated")
    assert bool(scheme("fp8").notice) == (fp8 != "fp8")
    if mxfp8:
        assert scheme("mxfp8").name == mxfp8
    else:
        with pytest.raises(InputError, match="mxfp8-emulated"):
            scheme("mxfp8")


def test_hopper_without_our_gemm_takes_torchs_fp8():
    scheme = choose_scheme("auto", replace(posing_as("sm_90"), kernels=False), [64])
    assert (scheme.name, scheme.gemm) == ("fp8", "scaled_mm")


def test_ragged_widths_are_refused_in_8_bits_and_avoided_by_auto():
    assert choose_scheme("auto", posing_as("sm_90"), [64, 40]).name == "bf16"
    with pytest.raises(InputError, match="not 40"):
        choose_scheme("fp8", posing_as("sm_90"), [64, 40])


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [
        ("fp32", 0, 1e-6),
        ("bf16", 1e-3, 6e-3),
        ("int8", 5e-3, 0.016),
        ("fp8", 0.02, 0.04),
        ("mxfp8-emulated", 0.03, 0.04),
        ("nvfp4-emulated", 0.12, 0.145),
    ],
)
@pytest.mark.parametrize("rows", [3, 200])
def test_each_precision_errs_as_its_format_should(precision, least, most, rows):
    device, calls = replace(find_device("auto"), kernels=False), Counter()
    x, weight, bias = (torch.randn(shape, device=device.torch_device) for shape in [(rows, 512), (384, 512), 384])
    scheme = choose_scheme(precision, device, [])
    y = Linear(weight, scheme, device, bias=bias, calls=calls)(x)
    assert least <= relative_error(y, F.linear(x, weight, bias)) < most
    assert calls == {scheme.name: 1}


@pytest.mark.parametrize("precision", ["fp8", "mxfp8", "int8", "mxfp8-emulated"])
def test_a_feed_forward_errs_no_more_fused_than_unfused(fp8_device, without_kernels, precision):
    """With sink rows in the millions, which no per-tensor scale or fp16 output would survive."""
    x = torch.randn(70, 256, device=fp8_device.torch_device).bfloat16()
    x[:3, 5] *= 3e3
    up, down = (
        torch.randn(1024, 256, device=fp8_device.torch_device) / 4,
        torch.randn(256, 512, device=fp8_device.torch_device),
    )
    gate, value = F.linear(x.float(), up).chunk(2, 1)
    want = F.linear(F.silu(gate) * value, down)
    assert want.abs().max() > 1e6

    def error(device):
        scheme = choose_scheme(precision, device, [])
        y = Linear(down, scheme, device)(Linear(up, scheme, device).swiglu(quantize(x, scheme.inputs), scheme.inputs))
        return ((y - want).norm(dim=1) / want.norm(dim=1)).mean()

    assert error(fp8_device) < 1.02 * error(without_kernels(precision)) < 0.075


@pytest.mark.parametrize(("precision", "most"), [("fp8", 0.004), ("int8", 0.004), ("nvfp4-emulated", 0.012)])
def test_a_fine_linear_keeps_its_weight(precision, most):
    """Rounded once, the weight alone would err by 0.008 in INT8, 0.027 in FP8 and 0.095 in NVFP4."""
    device = find_device("auto")
    x, weight, bias = (torch.randn(shape, device=device.torch_device) for shape in [(40, 512), (32, 512), 32])
    scheme = choose_scheme(precision if device.has_fp8 or precision != "fp8" else "mxfp8-emulated", device, [])
    rounded = quantize(x, scheme.inputs)
    y = FineLinear(weight, scheme, device, bias=bias)(rounded)
    assert relative_error(y, F.linear(dequantize(rounded), weight, bias)) < most


@pytest.mark.parametrize("rows", [1, 38222])
def test_torch_accepts_our_block_scaled_call(rows):
    """The meta device checks the scales' types and padded sizes as Blackwell would."""
    x, weight = (quantize(torch.empty(n, 5376, device="meta"), Format.MXFP8) for n in (rows, 21504))
    assert gemm.scaled_mm(x, weight, None, torch.bfloat16).shape == (rows, 21504)
    unpadded = Operand(x.values, Format.MXFP8, torch.empty(rows, 168, dtype=torch.uint8, device="meta"))
    with pytest.raises(RuntimeError):
        gemm.scaled_mm(unpadded, weight, None, torch.bfloat16)


@pytest.mark.parametrize(
    ("broken", "cause"), [(lambda *_: 1 / 0, "do not run"), (lambda *_: torch.ones(200, 512), "wrong")]
)
def test_a_scheme_that_fails_its_self_test_is_refused(cpu, monkeypatch, broken, cause):
    monkeypatch.setitem(linear._TORCH_GEMMS, "int_mm", broken)
    with pytest.raises(InputError, match=cause):
        linear.tested.__wrapped__(choose_scheme("int8", cpu, []), cpu)


@pytest.mark.parametrize("format", [Format.BF16, Format.FP16])
def test_torchs_gemm_stands_in_where_our_16_bit_one_fails(fp8_device, monkeypatch, format):
    monkeypatch.setattr("h3gen.engine.kernels.gemm.matmul", lambda *_, **__: 1 / 0)
    device = replace(fp8_device, name="a card whose Triton cannot build our GEMM")
    scheme = linear.tested(replace(plain_scheme(format), swiglu_epilogue=True), device)
    assert scheme.name == format.value and not scheme.fuses_swiglu and "so torch's runs instead" in scheme.notice


def test_our_fp8_gemm_stands_in_where_torch_has_none(fp8_device, monkeypatch):
    monkeypatch.setitem(linear._TORCH_GEMMS, "scaled_mm", lambda *_: 1 / 0)
    ada = replace(fp8_device, arch="sm_89", name="an Ada card under Windows")
    scheme = linear.tested(replace(choose_scheme("fp8", ada, []), gemm="scaled_mm"), ada)
    assert (scheme.name, scheme.gemm) == ("fp8", "triton") and "instead" in scheme.notice
