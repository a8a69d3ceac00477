import pytest
import torch

from h3gen.attention import grouped
from h3gen.attention.call import HeadTransform, Rope
from h3gen.engine.numerics import relative_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernel_matches_reference(kernel_device, dtype):
    """Scattered queries, five ranges with ragged ends, a group of five, and a key that meets its query head on."""
    device = kernel_device.torch_device
    q, k, v = torch.randn(400, 3, 2, 64, device=device).to(dtype).unbind(1)
    transform = HeadTransform(1e-5, rope=Rope.from_angles(torch.randn(400, 24, device=device), 64, dtype))
    k[::7] = q[::7]
    k = transform.applied(k[None], kernel_device)[0]
    tokens = torch.randperm(400).split([5, 150, 245])
    keys = (
        [range(400)],
        [range(3, 8)],
        [range(n, n + size) for n, size in [(0, 5), (330, 70), (6, 128), (140, 64), (250, 65)]],
    )
    groups = grouped.Groups.of(list(zip(tokens, keys, strict=True)), device)
    assert grouped.provider(kernel_device, 64, dtype) == "h3gen"
    totals = torch.zeros(2, 160, 2, device=device)
    got = grouped.attend(q, transform, k, v, groups, kernel_device, totals[0, :155])
    want = grouped.reference(q, transform, k.float(), v.float(), groups, totals[1, :155])
    assert totals[0, :155].all()
    torch.testing.assert_close(*totals, rtol=8 * torch.finfo(dtype).eps, atol=0)
    assert max(relative_error(got[group], want[group]) for group in tokens) < 2 * torch.finfo(dtype).eps
