import torch
import torch.nn.functional as F

from h3gen.attention.call import AttentionCall, HeadTransform, Rope
from h3gen.attention.sol import Sol


def model_call(rows, where, *, batch=1, heads=2, size=128, outliers=False, tau=None, prefix=0):
    """Views into one fused projection, with norm gains and RoPE, and content that drifts along the rows."""
    drift = torch.randn(batch, 1, heads * size, rows // 48 + 2, device=where)
    drift = F.interpolate(drift[:, 0], size=rows, mode="linear").mT.reshape(batch, rows, 1, heads, size)
    qkv = torch.randn(batch, rows, 3, heads, size, device=where).mul_(0.7).add_(drift)
    qkv[:, :, 1] += torch.randn(heads, size, device=where)  # keys have an offset
    q_gain, k_gain = 1 + 0.1 * torch.randn(2, size, device=where)
    if outliers:  # as in H3's last block, where four channels hold 93% of k
        k_gain[[19, 34, 67, 82]] *= 16
    speeds = 0.02 * torch.rand(size * 3 // 8, device=where) ** 4
    rope = Rope.from_angles(torch.arange(rows, device=where)[:, None] * speeds, size, torch.bfloat16)
    transforms = HeadTransform(1e-5, q_gain, rope), HeadTransform(1e-5, k_gain, rope)
    return AttentionCall(*qkv.bfloat16().unbind(2), *transforms, None if tau is None else Sol(tau), prefix)


def exact(call, rows=slice(None)):
    q, k, v = call.q_transform(call.q)[:, rows], call.k_transform(call.k), call.v.float()
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
