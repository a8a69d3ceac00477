from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error
from h3gen.engine.ops import gemm, linear
from h3gen.engine.ops.formats import Format, Padded, as_packed, dequantize, fill_spare, quantize, stored_bytes
from h3gen.engine.ops.linear import Linear
from h3gen.engine.ops.lora import Factors, branch_bytes, side_branch
from h3gen.engine.ops.precision import choose_scheme, plain_scheme
from h3gen.engine.runtime.device import find_device

N, K = 1024, 128


def change(size, device, rank=8):
    """One that is `size` times a weight of unit normals."""
    return Factors(torch.randn(rank, K, device=device), torch.randn(N, rank, device=device) * size / rank**0.5)


def product(x, lora):
    return x @ lora.down.T @ lora.up.T


@pytest.fixture(params=["fp32", "bf16", "int8", "fp8", "mxfp8-emulated", "int8 fused", "mxfp8 fused"])
def setting(request):
    fused = "fused" in request.param
    device = request.getfixturevalue("fp8_device") if fused else replace(find_device("auto"), kernels=False)
    return choose_scheme(request.param.split()[0], device, []), device


def test_a_change_of_a_thousandth_is_kept_whole(setting):
    """The output's own rounding hides it in any one number, so it is measured along its direction."""
    scheme, device = setting
    x, weight = torch.randn(32, K, device=device.torch_device), torch.randn(N, K, device=device.torch_device)
    lora = change(1e-3, device.torch_device)
    rounded = quantize(x, scheme.inputs)
    found = Linear(weight, scheme, device, lora=lora)(rounded).float() - Linear(weight, scheme, device)(rounded)
    expected = product(x, lora)
    assert 0.95 < (found * expected).sum() / expected.square().sum() < 1.05


@pytest.mark.parametrize("size", [1e-7, 30])
def test_dead_rows_of_the_weight_and_huge_rows_of_input_get_their_change(setting, size):
    scheme, device = setting
    x, weight = torch.randn(8, K, device=device.torch_device), torch.randn(N, K, device=device.torch_device)
    x[:3, 5] *= 1e6
    x[3] = 0
    weight[:64] *= size * 1e-9
    weight[:32] = 0
    lora = change(size, device.torch_device)
    y = Linear(weight, scheme, device, lora=lora)(quantize(x, scheme.inputs))
    assert not y[3].any()
    for rows in (slice(0, 3), slice(4, None)):
        assert relative_error(y[rows, :64], product(x, lora)[rows, :64]) < (0.07 if scheme.inputs.is_8bit else 0.007)


def test_selected_columns_and_moved_tensors_give_the_same(setting):
    scheme, device = setting
    x, weight = (
        quantize(torch.randn(4, K, device=device.torch_device), scheme.inputs),
        torch.randn(N, K, device=device.torch_device),
    )
    layer = Linear(weight, scheme, device, bias=weight[:, 0].clone(), lora=change(0.1, device.torch_device))
    columns, expected = torch.arange(128, 256, device=device.torch_device), layer(x)
    assert relative_error(layer.select(columns)(x), expected[:, columns]) < 1e-6  # cuBLAS's order depends on the width
    originals = []
    moved = layer.map(lambda tensor: originals.append(tensor) or tensor.clone())
    for tensor in originals:
        tensor.view(torch.uint8).fill_(56)
    assert torch.equal(moved(x), expected) and not torch.equal(layer(x), expected)


def test_a_packed_weight_takes_a_change_and_a_selection(cpu):
    x, weight, lora = torch.randn(5, K), quantize(torch.randn(N, K), Format.INT8), change(0.1, "cpu")
    layer = Linear(as_packed(weight), plain_scheme(Format.FP32), cpu, lora=lora).map(torch.clone)
    expected = F.linear(x, dequantize(weight)) + product(x, lora)
    assert relative_error(layer(x), expected) < 1e-6
    assert relative_error(layer.select(torch.tensor([7, 2]))(x), expected[:, [7, 2]]) < 1e-6


@pytest.mark.parametrize(("width", "spare"), [(96, 160), (256, 128)])
def test_padded_mxfp8_holds_both_operands_exactly(width, spare):
    x, more = (torch.randn(130, n) * torch.logspace(-3, 3, n) for n in (width, 128))
    padded, x, more = quantize(x, Padded(spare)), quantize(x, Format.MXFP8), quantize(more, Format.MXFP8)
    fill_spare(padded, more)
    assert torch.equal(dequantize(padded), torch.cat([F.pad(dequantize(x), (0, spare - 128)), dequantize(more)], 1))


def test_an_mxfp8_lora_copies_no_operand(cpu, monkeypatch):
    """Torch's GEMM is given the very memory that the caller and the linear hold."""
    seen, held, blackwell = [], [], replace(cpu, arch="sm_120")

    def scaled_mm(x, weight, bias, dtype):
        seen.append((x.values.data_ptr(), weight.values.data_ptr()))
        return gemm.plain(x, weight, bias, dtype)

    monkeypatch.setitem(linear._TORCH_GEMMS, "scaled_mm", scaled_mm)
    x, weight, lora = torch.randn(9, K), torch.randn(N, K), change(1, "cpu")
    layer = Linear(weight, choose_scheme("mxfp8", blackwell, []), blackwell, lora=lora)
    layer.map(lambda tensor: held.append(tensor.data_ptr()) or tensor)
    operand = quantize(x, layer.takes)
    first, again = layer(operand), layer(operand)
    assert len(seen) == 4 and all(rows == operand.values.data_ptr() and matrix in held for rows, matrix in seen)
    assert torch.equal(first, again) and relative_error(first, x @ weight.T + product(x, lora)) < 0.06


@pytest.mark.parametrize("precision", ["bf16", "mxfp8", "nvfp4"])
def test_the_planned_size_of_a_linear_with_a_lora_is_what_it_holds(cpu, precision):
    blackwell, sizes = replace(cpu, torch_device=torch.device("meta"), arch="sm_120"), []
    weight, down, up = (torch.empty(shape, device="meta") for shape in [(5376, 7168), (100, 7168), (5376, 100)])
    scheme = choose_scheme(precision, blackwell, [])
    Linear(weight, scheme, blackwell, lora=Factors(down, up)).map(lambda x: sizes.append(x.nbytes) or x)
    planned = stored_bytes(scheme.weights, *weight.shape) + branch_bytes(100, weight.shape, scheme)
    assert sum(sizes) == pytest.approx(planned, rel=1e-3)


def test_torch_accepts_the_widened_block_scaled_call(cpu):
    blackwell = replace(cpu, torch_device=torch.device("meta"), arch="sm_120")
    weight, down, up, x = (torch.empty(s, device="meta") for s in [(512, 5376), (16, 5376), (512, 16), (999, 5376)])
    layer = Linear(weight, choose_scheme("mxfp8", blackwell, []), blackwell, lora=Factors(down, up))
    assert layer.scheme.gemm == "scaled_mm" and layer(x).shape == (999, 512)


@pytest.mark.parametrize("precision", ["mxfp8-emulated", "nvfp4-emulated"])
def test_the_self_test_notices_a_side_product_that_is_lost(cpu, monkeypatch, precision):
    scheme = choose_scheme(precision, cpu, [])
    assert linear.tested.__wrapped__(scheme, cpu, with_lora=True) == scheme
    monkeypatch.setattr(linear, "side_branch", lambda lora, scheme: side_branch(lora._replace(up=0 * lora.up), scheme))
    with pytest.raises(InputError, match="wrong results"):
        linear.tested.__wrapped__(scheme, cpu, with_lora=True)
