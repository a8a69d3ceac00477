"""The `kitchen` provider of `sage` and `sparse`: comfy-kitchen's INT8 kernels, for Turing, RDNA3 and newer GPUs.

Its sparse kernel picks the blocks that ours picks, but is another approximation: see `sparse_reference`.
"""

import torch
from torch import Tensor

from ..engine.runtime.device import Device
from . import sol
from .call import AttentionCall, AttentionOutput
from .libraries import through_in_groups
from .sol import BLOCK

ALIGNMENT = 16  # bytes; the kernels load so many at once


def attend(call: AttentionCall, device: Device) -> AttentionOutput:
    """Both kernels are given torch's current stream. Neither reports a density, so the routes are counted here."""
    import comfy_kitchen

    def dense(*qkv: Tensor) -> Tensor:
        return comfy_kitchen.int8_attention(*(_aligned(x).transpose(1, 2) for x in qkv)).transpose(1, 2)

    if (tau := call.tau) is None:
        return AttentionOutput(
            through_in_groups(dense, call, device).contiguous()
        )  # its output has the heads outermost

    size, prefix, shares = call.q.shape[3], sol.block_count(call.prefix), []
    if not comfy_kitchen.sol_attn_is_available(device.torch_device, size):  # `sol_attn` would run its slow reference
        raise RuntimeError(f"comfy-kitchen has no sparse kernel for this GPU at head size {size}")

    def sparse(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        exact = sol.select_blocks(_block_means(q), _block_means(k), tau, prefix, range(prefix))
        shares.append(exact.count_nonzero() / (exact[0].numel() * len(q) * call.q.shape[2]))
        del exact
        return comfy_kitchen.sol_attn(*map(_aligned, (q, k, v)), tau=tau, sink_blocks=[0, prefix], sink_q=[0, prefix])

    return AttentionOutput(through_in_groups(sparse, call, device), torch.stack(shares).sum())


def sparse_reference(q: Tensor, k: Tensor, v: Tensor, exact: Tensor) -> Tensor:
    """comfy-kitchen's sparse attention without rounding, over fp32 [heads, tokens, size] and a mask of block pairs.

    A skipped block counts as copies of its mean key and value, as in ours. But the block's mean query scores it for
    all 64 queries, so the result depends on how the keys are centred.
    """
    tokens = q.shape[1]
    q, k = q * q.shape[2] ** -0.5, k - sol.block_means(k).mean(1, keepdim=True)
    pooled = sol.block_means(q) @ sol.block_means(k).mT + sol.block_lengths(tokens, q.device).log()
    pooled, values = pooled.masked_fill(exact, -torch.inf), torch.cat([v, sol.block_means(v)], 1)
    out = []
    for i, queries in enumerate(q.split(BLOCK, 1)):
        skipped = ~exact[:, i, None].repeat_interleave(BLOCK, 2)[..., :tokens]
        scores = (queries @ k.mT).masked_fill(skipped, -torch.inf)
        out.append(torch.cat([scores, pooled[:, i, None].expand(-1, queries.shape[1], -1)], 2).softmax(2) @ values)
    return torch.cat(out, 1)


def _block_means(x: Tensor) -> Tensor:
    """[batch, tokens, heads, size] to fp32 [batch x heads, blocks, size], with no padded copy of the input."""
    whole = x.shape[1] // BLOCK
    means = [x[:, : whole * BLOCK].unflatten(1, (whole, BLOCK)).mean(2, dtype=torch.float32)]
    if x.shape[1] % BLOCK:
        means.append(x[:, whole * BLOCK :].mean(1, keepdim=True, dtype=torch.float32))
    return torch.cat(means, 1).transpose(1, 2).flatten(0, 1)


def _aligned(x: Tensor) -> Tensor:
    misaligned = x.data_ptr() % ALIGNMENT or any(stride % 8 for stride in x.stride()[:3])
    return x.clone(memory_format=torch.contiguous_format) if misaligned else x
