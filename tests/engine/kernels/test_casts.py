import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from h3gen.engine.kernels.casts import narrow  # noqa: E402


@triton.jit
def cast(x, out, back, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    y = narrow(tl.load(x + index), out.dtype.element_ty)
    tl.store(out + index, y)
    tl.store(back + index, y.to(tl.float32))


def run(x, dtype, device):
    x = torch.cat([x, x.new_zeros(2048 - len(x))]).to(device.torch_device)
    out, back = torch.empty_like(x, dtype=dtype), torch.empty_like(x)
    cast[(1,)](x, out, back, 2048)
    return x, out.float(), back


def test_fp8_rounds_as_torch_does_at_every_value_and_tie(fp8_device):
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (grid[1:] + grid[:-1]) / 2
    points = torch.cat([grid, ties, ties * 1.0001, ties * 0.9999, torch.tensor([449.0, 1e9, 1e-20])])
    x, out, back = run(torch.cat([points, -points]), torch.float8_e4m3fn, fp8_device)
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(out, expected)
    assert torch.equal(back, expected)


def test_bf16_rounds_to_nearest_even(fp8_device):
    ties = torch.arange(256, 768).float()
    x, out, _ = run(torch.cat([ties, torch.randn(1000) * 1e6]), torch.bfloat16, fp8_device)
    assert torch.equal(out, x.bfloat16().float())


def test_int8_rounds_to_nearest_even(fp8_device):
    x, out, _ = run(torch.arange(-508, 509) / 4, torch.int8, fp8_device)
    assert torch.equal(out, x.round())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_nan_stays_nan(fp8_device, dtype):
    assert run(torch.tensor([torch.nan]), dtype, fp8_device)[1][0].isnan()
