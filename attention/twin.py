"""The `torch` provider of `sage` and `sparse`: the specification of our kernels, and the CPU path."""

import torch
from torch import Tensor

from ..engine.device import Device
from . import sol
from .call import AttentionCall, AttentionOutput
from .rounding import Rounding, centre_tokens, rounding_for
from .sol import BLOCK


def attend(call: AttentionCall, device: Device, rounding: Rounding | None = None) -> AttentionOutput:
    q, k, v = (
        x.transpose(1, 2).flatten(0, 1) for x in (call.q_transform(call.q), call.k_transform(call.k), call.v.float())
    )
    exact = None
    if call.tau is not None:
        prefix = sol.block_count(call.prefix)
        exact = sol.select_blocks(sol.block_means(q), sol.block_means(k), call.tau, prefix, range(prefix))
    out = block_attention(q, k, v, exact, rounding or rounding_for(device))
    out = out.unflatten(0, (len(call.q), -1)).transpose(1, 2).to(call.q.dtype).contiguous()
    return AttentionOutput(out, None if exact is None else exact.float().mean())


def block_attention(q: Tensor, k: Tensor, v: Tensor, exact: Tensor | None, rounding: Rounding | None) -> Tensor:
    """Attention over fp32 [heads, rows, size] that reads only the key blocks marked in `exact` (all, if None).

    Each skipped block counts as that many copies of its mean key and mean value: Sol's pooled tail.
    """
    heads, rows, size = q.shape
    # Softmax ignores a shared offset, and INT8 gains its range.
    k = k - sol.block_means(k[:, centre_tokens(rows, k.device)]).mean(1, keepdim=True)
    tail_k, tail_v = sol.block_means(k), sol.block_means(v)
    if rounding:
        q, k, tail_k = rounding.queries(q), rounding.keys(k), rounding.keys(tail_k)
        v, tail_v = rounding.values(v, tail_v)
    k_blocks, v_blocks, counts = sol.to_blocks(k), sol.to_blocks(v), sol.block_lengths(rows, q.device)
    live = torch.arange(BLOCK, device=q.device) < counts[:, None]
    head = torch.arange(heads, device=q.device)[:, None]

    out = []
    for i, queries in enumerate((q * sol.log2_scale(size)).split(BLOCK, dim=1)):
        if exact is None:
            scores, values = queries @ k.mT, v
            tail = scores.new_full((heads, 1, len(counts)), -torch.inf)
        else:  # heads keep different numbers of blocks: gather the longest list, and blank what pads the others
            kept, blocks = exact[:, i].byte().topk(int(exact[:, i].sum(1).max()))
            blank = ~(kept.bool()[..., None] & live[blocks]).flatten(1)
            scores = (queries @ k_blocks[head, blocks].flatten(1, 2).mT).masked_fill_(blank[:, None], -torch.inf)
            values = v_blocks[head, blocks].flatten(1, 2)
            tail = (queries @ tail_k.mT + counts.log2()).masked_fill_(exact[:, i, None], -torch.inf)
        peak = scores.amax(2, keepdim=True)
        top = torch.maximum(peak, tail.amax(2, keepdim=True))
        weights, share, tail_weights = (scores - peak).exp2(), (peak - top).exp2(), (tail - top).exp2()
        counted = weights
        if rounding:
            weights, tail_weights, counted = rounding.weights(weights, tail_weights)
        mixed = weights @ values * share + tail_weights @ tail_v
        out.append(mixed / (counted.sum(2, keepdim=True) * share + tail_weights.sum(2, keepdim=True)))
    return torch.cat(out, 1)
