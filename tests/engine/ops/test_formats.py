import pytest
import torch

from h3gen.engine.numerics import relative_error
from h3gen.engine.ops.formats import (
    Format,
    Padded,
    dequantize,
    fold_exponents,
    quantize,
    rotate,
    stack_rows,
    swizzle,
    unswizzle,
)


@pytest.mark.parametrize(("format", "error"), [(Format.FP8, 0.0265), (Format.MXFP8, 0.0265), (Format.INT8, 0.008)])
def test_round_trip_error_on_gaussian_rows(format, error):
    x = torch.randn(64, 1024) * torch.logspace(-8, 8, 64)[:, None]
    rows = (dequantize(quantize(x, format)) - x).norm(dim=1) / x.norm(dim=1)
    assert rows.mean() == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("format", [Format.FP8, Format.MXFP8, Format.INT8])
def test_zero_rows_stay_zero(format):
    assert torch.equal(dequantize(quantize(torch.zeros(2, 64), format)), torch.zeros(2, 64))


def test_mxfp8_exponents_round_up_so_that_nothing_clips():
    tops = torch.tensor([448.0, 448.1, 1.0, 0.875, 4.3e6])
    operand = quantize(tops[:, None].expand(5, 32), Format.MXFP8)
    assert (unswizzle(operand.scales)[:5, 0].int() - 127).tolist() == (tops / 448).log2().ceil().tolist()


def test_swizzle_puts_each_scale_where_blackwell_reads_it():
    scales = torch.randint(1, 255, (130, 6), dtype=torch.uint8)
    r, c = torch.meshgrid(torch.arange(130), torch.arange(6), indexing="ij")
    offsets = 512 * (r // 128 * 2 + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    assert swizzle(scales).shape == (256, 8)
    assert torch.equal(swizzle(scales).flatten()[offsets], scales)
    assert torch.equal(unswizzle(swizzle(scales))[:130, :6], scales)


def test_folding_exponents_is_no_second_rounding():
    weight = quantize(torch.distributions.StudentT(3).sample((64, 5376)), Format.MXFP8)
    folded = fold_exponents(weight)
    assert folded.format is Format.FP8
    assert relative_error(dequantize(folded), dequantize(weight)) < 1e-5
    assert relative_error(dequantize(quantize(dequantize(weight), Format.FP8)), dequantize(weight)) > 0.02


def test_rotation_rescues_int8_from_outlier_channels():
    x = torch.randn(32, 512)
    x[:, 7] *= 300
    step = x.abs().amax(1, keepdim=True) / 127
    assert relative_error(rotate(rotate(x)), x) < 1e-6
    assert relative_error(dequantize(quantize(x, Format.INT8)), x) < relative_error((x / step).round() * step, x) / 5


def test_int8_weights_survive_being_expanded_and_rounded_again():
    stored = quantize(torch.randn(64, 512), Format.INT8)
    assert torch.equal(quantize(dequantize(stored), Format.INT8).values, stored.values)


@pytest.mark.parametrize("into", [*Format, Padded(128)], ids=str)
def test_stacked_chunks_are_the_whole_though_they_end_inside_a_tile_of_scales(into):
    x = torch.randn(333, 384) * torch.rand(333, 1)
    stacked = stack_rows([quantize(chunk, into) for chunk in x.tensor_split(3)])
    assert torch.equal(dequantize(stacked), dequantize(quantize(x, into)))
