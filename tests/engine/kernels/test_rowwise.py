import pytest
import torch

from h3gen.engine.numerics import relative_error
from h3gen.engine.ops import rowwise as reference
from h3gen.engine.ops.formats import Format, Padded, dequantize
from h3gen.engine.ops.rowwise import Norm, Update

kernels = pytest.importorskip("h3gen.engine.kernels.rowwise")

FORMATS = [Format.FP32, Format.BF16, Format.FP8, Format.INT8, Format.MXFP8, Padded(160)]


def activations(rows, width, device):
    """A strided view with H3's outliers: a few channels of a few rows in the millions."""
    x = torch.randn(rows, width + 64, device=device.torch_device)[:, 32:-32]
    x[1::5, [3, width - 7]] *= 4e6
    x[2] = 0
    return x._base.bfloat16()[:, 32:-32]


def assert_same_rounding(got, want):
    """Row by row, so that the outlier rows hide nothing. A tie may fall the other way, but only rarely."""
    assert got.format is want.format and got.values.dtype == want.values.dtype
    got, want = dequantize(got), dequantize(want)
    errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp_min(1e-20)
    assert errors.max() < 0.01
    assert errors.median() < 1e-5


@pytest.mark.parametrize("into", FORMATS)
@pytest.mark.parametrize("width", [192, 5376])
def test_residual_norm_modulate_quantize(fp8_device, into, width):
    x, update = activations(13, width, fp8_device), activations(13, width, fp8_device)
    gate, weight, shift = torch.randn(3, 3, width, device=fp8_device.torch_device)
    token_types = torch.randint(3, (13,), dtype=torch.int32, device=fp8_device.torch_device)
    arguments = (token_types, Update(update, gate), Norm(weight, 1e-5, shift), into)
    reference_x = x.clone()
    assert_same_rounding(kernels.norm(x, *arguments), reference.norm(reference_x, *arguments))
    assert (x != reference_x).float().mean() < 1e-3


@pytest.mark.parametrize("centred", [False, True])
def test_norm_with_no_update_or_table(fp8_device, centred):
    x = torch.randn(7, 96, device=fp8_device.torch_device) + 3
    arguments = (
        None,
        None,
        Norm(torch.randn(1, 96, device=fp8_device.torch_device), 1e-5, centred=centred),
        Format.FP32,
    )
    assert_same_rounding(kernels.norm(x, *arguments), reference.norm(x, *arguments))


@pytest.mark.parametrize("gated", [False, True])
def test_gated_residual(fp8_device, gated):
    x, values = torch.randn(2, 9, 320, device=fp8_device.torch_device)
    update = Update(values.bfloat16(), torch.randn(2, 320, device=fp8_device.torch_device) if gated else None)
    token_types = torch.randint(2, (9,), dtype=torch.int32, device=fp8_device.torch_device)
    reference_x = x.clone()
    kernels.add(x, token_types, update)
    reference.add(reference_x, token_types, update)
    assert relative_error(x, reference_x) < 1e-6


@pytest.mark.parametrize("into", FORMATS)
@pytest.mark.parametrize("width", [96, 14336])
def test_swiglu_quantize(fp8_device, into, width):
    x = activations(11, 2 * width, fp8_device)
    assert_same_rounding(kernels.swiglu(x, into), reference.swiglu(x, into))


@pytest.mark.parametrize("into", FORMATS)
def test_gelu_and_head_gates(fp8_device, into):
    x, logits = activations(11, 384, fp8_device), 3 * torch.randn(11, 3, device=fp8_device.torch_device).bfloat16()
    assert_same_rounding(kernels.gelu(x, into), reference.gelu(x, into))
    assert_same_rounding(kernels.gate_heads(x, logits, into), reference.gate_heads(x, logits, into))


def test_mxfp8_exponents_land_in_swizzled_order(fp8_device):
    x = activations(131, 160, fp8_device) * torch.logspace(-6, 6, 160, device=fp8_device.torch_device).bfloat16()
    assert torch.equal(kernels.quantize(x, Format.MXFP8).scales, reference.quantize(x, Format.MXFP8).scales)


def test_each_fused_pass_rounds_its_own_result_to_nvfp4(fp8_device):
    """The references' results differ in the last bit, which would move a tie by a whole step of 4 bits."""
    x, logits = activations(11, 384, fp8_device), torch.randn(11, 3, device=fp8_device.torch_device)
    spec = Norm(torch.randn(1, 384, device=fp8_device.torch_device), 1e-5)
    for name, *arguments in [("norm", None, None, spec), ("swiglu",), ("gelu",), ("gate_heads", logits)]:
        got, exact = (getattr(kernels, name)(x, *arguments, into) for into in (Format.NVFP4, Format.FP32))
        assert_same_rounding(got, reference.quantize(exact.values, Format.NVFP4))


def test_nvfp4_is_the_references_bit_for_bit(fp8_device):
    x = activations(131, 160, fp8_device) * torch.logspace(-3, 3, 160, device=fp8_device.torch_device).bfloat16()
    x[3] = torch.arange(160) % 16 * 0.25 + 0.25
    x[3, ::16] = 6  # so that the others are ties
    got, want = kernels.quantize(x, Format.NVFP4), reference.quantize(x, Format.NVFP4)
    assert all(map(torch.equal, got.tensors, want.tensors))


@pytest.mark.parametrize("into", [Format.FP8, Format.INT8, Format.MXFP8, Format.NVFP4])
def test_quantizing_does_not_swallow_a_nan(fp8_device, into):
    x = torch.randn(2, 64, device=fp8_device.torch_device)
    x[1, 5] = torch.nan
    assert dequantize(kernels.quantize(x, into)).isfinite().all(1).tolist() == [True, False]


@pytest.mark.gpu
def test_last_rows_past_two_to_the_31(fp8_device):
    x = torch.randn(110_000, 28672, dtype=torch.bfloat16, device=fp8_device.torch_device)
    want = dequantize(reference.swiglu(x[-99:], Format.FP8))
    got = kernels.swiglu(x, Format.FP8)
    assert relative_error(got.values[-99:].float() * got.scales[-99:, None], want) < 2e-3
    spec = Norm(torch.ones(1, 5376, device=fp8_device.torch_device), 1e-5)
    want = reference.norm(x[-99:, :5376].clone(), None, Update(x[-99:, -5376:]), spec, Format.FP32).values
    got = kernels.norm(x[:, :5376], None, Update(x[:, -5376:]), spec, Format.FP32).values
    assert relative_error(got[-99:], want) < 1e-5
