import pytest
import torch

from h3gen.attention.qk_norm_rope import Rotary, normalise, normalised
from h3gen.engine.numerics import relative_error


@pytest.mark.parametrize(("parts", "heads", "size", "axes"), [(2, 32, 128, 3), (1, 3, 12, 1), (1, 32, 64, 0)])
def test_the_kernel_changes_q_and_k_as_its_reference_does_and_leaves_v(fp8_device, parts, heads, size, axes):
    device = fp8_device.torch_device
    projected, weights = torch.randn(5, 3, heads, size, device=device), torch.randn(parts, heads * size, device=device)
    frequencies = torch.logspace(0, 4.2, heads * size // 2, device=device)
    rotary = Rotary(2 * torch.rand(5, axes, device=device) - 1, frequencies) if axes else None
    want = torch.cat([normalised(projected[:, :parts], weights, 1e-6, rotary), projected[:, parts:]], 1)
    normalise(projected[:, :parts], weights, 1e-6, rotary, fp8_device)
    assert relative_error(projected, want) < 1e-5
