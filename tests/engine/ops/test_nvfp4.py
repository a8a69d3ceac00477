"""Off Blackwell, comfy-kitchen's decoder stands in for its GEMM, and the meta device checks the call."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error
from h3gen.engine.ops import gemm, linear
from h3gen.engine.ops.formats import Format, Operand, combine_rows, dequantize, quantize
from h3gen.engine.ops.linear import Linear
from h3gen.engine.ops.lora import Factors
from h3gen.engine.ops.precision import choose_scheme, choose_schemes, read_weight
from h3gen.engine.weights.loader import open_weights

from ...quantisers import quantised
from .test_linear import posing_as

eager = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
ONE = torch.tensor(1.0)


def tensor_core_product(a, b, a_scales, b_scales, out_dtype):
    """Tensor cores read the low nibble first."""
    assert a.dtype == b.dtype == torch.float4_e2m1fn_x2 and a.is_contiguous() and b.T.is_contiguous()
    left, right = (
        eager.dequantize_nvfp4(codes.view(torch.uint8), ONE.to(a.device), scales, torch.float32, hi_first=False)
        for codes, scales in ((a, a_scales), (b.T, b_scales))
    )
    return (left @ right.T).to(out_dtype)


@pytest.fixture(params=["kernels", "references"])
def blackwell(request, fp8_device, monkeypatch):
    if not fp8_device.has_mxfp8:
        monkeypatch.setattr(torch, "_scaled_mm", tensor_core_product)
    return replace(fp8_device, arch="sm_120", kernels=request.param == "kernels")


def test_each_row_is_rounded_as_comfy_kitchen_rounds_a_tensor():
    x = torch.distributions.StudentT(3).sample((5, 5376)) * torch.logspace(-6, 6, 5)[:, None]
    for row, ours in zip(x.split(1), dequantize(quantize(x, Format.NVFP4)), strict=True):
        overall = row.abs().max() / (448 * 6)
        codes, blocks = eager.quantize_nvfp4(row, overall)
        assert relative_error(ours, eager.dequantize_nvfp4(codes, overall, blocks, torch.float32)[0]) < 1e-6


def test_rows_are_joined_and_reordered_exactly():
    parts, order = [quantize(size * torch.randn(70, 96), Format.NVFP4) for size in (1, 1e4)], torch.randperm(140)
    joined = combine_rows(parts, lambda *tensors: torch.cat(tensors)[order])
    assert torch.equal(dequantize(joined), torch.cat([dequantize(part) for part in parts])[order])


@pytest.mark.parametrize("rank", [0, 130])
def test_the_gemm_gives_what_its_emulation_does(blackwell, rank):
    """Row by row, so that rows in the millions hide nothing."""
    shapes = [(70, 96), (160, 96), 160, (rank, 96), (160, rank)]
    x, weight, bias, down, up = (torch.randn(shape, device=blackwell.torch_device) for shape in shapes)
    x[:3, 5] *= 4e6
    lora, scheme = Factors(down, up / 20) if rank else None, choose_scheme("nvfp4", blackwell, [])
    got = Linear(weight, scheme, blackwell, bias=bias, lora=lora).map(torch.clone)(x)
    exact = replace(scheme, gemm="plain", outputs=Format.FP32)
    emulated = Linear(weight, exact, replace(blackwell, kernels=False), bias=bias, lora=lora)(x)
    for want, most in [(emulated, 0.005), (F.linear(x, weight + up @ down / 20, bias), 0.2)]:
        assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < most


def test_a_change_of_a_thousandth_survives_the_16_bit_sums(blackwell):
    shapes = [(64, 128), (1024, 128), (8, 128), (1024, 8)]
    x, weight, down, up = (torch.randn(shape, device=blackwell.torch_device) for shape in shapes)
    scheme, lora = choose_scheme("nvfp4", blackwell, []), Factors(down, up * 1e-3 / 8**0.5)
    rounded, expected = quantize(x, Format.NVFP4), x @ lora.down.T @ lora.up.T
    found = Linear(weight, scheme, blackwell, lora=lora)(rounded).float() - Linear(weight, scheme, blackwell)(rounded)
    assert 0.95 < (found * expected).sum() / expected.square().sum() < 1.05


def test_the_self_test_passes_it_and_notices_a_wrong_order_of_scales(blackwell, monkeypatch):
    device = replace(blackwell, kernels=False)
    scheme, fp4_sums = choose_scheme("nvfp4", device, []), gemm.fp4_sums
    assert linear.tested.__wrapped__(scheme, device, with_lora=True) == scheme
    monkeypatch.setattr(gemm, "fp4_sums", lambda x, w: fp4_sums(x, replace(w, blocks=w.blocks.flip(1))))
    with pytest.raises(InputError, match="wrong results"):
        linear.tested.__wrapped__(scheme, device)


@pytest.mark.parametrize("rows", [1, 38222])
def test_torch_accepts_the_call(rows):
    x, weight = (quantize(torch.empty(n, 5376, device="meta"), Format.NVFP4) for n in (rows, 21504))
    assert gemm.fp4_sums(x, weight).shape == (rows, 21504)
    unpadded = Operand(x.values, x.format, x.scales, torch.empty(rows, 336, dtype=torch.uint8, device="meta"))
    with pytest.raises(RuntimeError, match="blockwise"):
        gemm.fp4_sums(unpadded, weight)


@pytest.mark.parametrize("arch", ["sm_90", "gfx1100", "cpu"])
def test_other_devices_refuse_it(arch):
    with pytest.raises(InputError, match=r"needs a Blackwell GPU.*nvfp4-emulated"):
        choose_scheme("nvfp4", posing_as(arch), [])


def test_a_file_multiplies_as_stored_and_keeps_the_layers_that_it_left_wider(blackwell, tmp_path):
    weight, keys = torch.randn(96, 128), [f"{layer}.weight" for layer in "abcd"]
    tensors, decoded = quantised("a", weight, "nvfp4")
    tensors |= quantised("b", weight, "nvfp4", full_precision_matrix_mult=True)[0] | quantised("c", weight, "int8")[0]
    save_file(tensors | {"d.weight": weight}, tmp_path / "mixed.safetensors")
    weights = open_weights(tmp_path / "mixed.safetensors")
    automatic, schemes = (choose_schemes(precision, blackwell, weights, keys) for precision in ("auto", "nvfp4"))
    assert automatic[keys[0]].name == "nvfp4-storage" and "--precision nvfp4" in automatic[keys[0]].notice
    assert [scheme.name for scheme in schemes.values()] == ["nvfp4", "nvfp4-storage", "int8", "bf16"]
    assert "3 of 4 large linears keep" in schemes[keys[3]].notice

    scheme, x = schemes[keys[0]], quantize(torch.randn(9, 128, device=blackwell.torch_device), Format.NVFP4)
    y = Linear(read_weight(weights, keys[0], scheme, blackwell.torch_device), scheme, blackwell)(x)
    assert relative_error(y.cpu(), dequantize(x).cpu() @ decoded.T) < 0.004
