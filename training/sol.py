"""Sol sparse attention on diffusers' modules, with gradients, so that training can meet it."""

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb
from torch import Tensor, nn

BLOCK, TAU, DENSE_LAYERS = 64, 1.0, 2
_BARRED = 1024.0  # a score that no softmax recovers from


def attend(q: Tensor, k: Tensor, v: Tensor, prefix: int) -> Tensor:
    """Sol attention over [n, heads, tokens, 64], on a dense kernel: the mask is 64 more channels of q and k."""
    n, heads, tokens, size = q.shape
    index = torch.arange(-(-tokens // BLOCK), device=q.device)
    block = torch.arange(tokens, device=q.device) // BLOCK
    member = (index[:, None] == block).to(q.dtype)
    counts = member.sum(1, keepdim=True)
    q_means, k_means, v_means = (member @ x / counts for x in (q.detach(), k, v))

    offsets = (k_means - k_means.mean(2, keepdim=True)).detach()
    spread = (q_means.square() * offsets.square().mean(2, keepdim=True)).sum(3, keepdim=True).sqrt()
    kept = ((index[:, None] - index).abs() <= 1) | (torch.minimum(index[:, None], index) < -(-prefix // BLOCK))
    skipped = ((q_means @ offsets.mT <= TAU * spread) & ~kept).to(q.dtype)

    # A query names the blocks that it skips. That masks their tokens and unmasks their means, which follow them.
    spare, ones = size - len(index), torch.ones_like(counts)
    asks = F.pad(skipped, (0, spare), value=1)[:, :, block]
    of_means = torch.cat([_BARRED * torch.diag(ones[:, 0]), -_BARRED * ones, size**0.5 * counts.log()], 1)
    answers = torch.cat([F.pad(-_BARRED * member.T, (0, spare)), F.pad(of_means, (0, spare - 2))])
    keys = torch.cat([torch.cat([k, k_means], 2), answers.expand(n, heads, -1, -1)], 3)
    values = F.pad(torch.cat([v, v_means], 2), (0, size))
    return F.scaled_dot_product_attention(torch.cat([q, asks], 3), keys, values, scale=size**-0.5)[..., :size]


def sparse_attention(attn: nn.Module, x: Tensor, rope: tuple[Tensor, Tensor], prefix: int) -> Tensor:
    q, k, v = (to(x).unflatten(2, (attn.heads, -1)) for to in (attn.to_q, attn.to_k, attn.to_v))
    q, k = _apply_rotary_emb(attn.norm_q(q), *rope), _apply_rotary_emb(attn.norm_k(k), *rope)
    return attn.to_out[0](attend(*(part.transpose(1, 2) for part in (q, k, v)), prefix).transpose(1, 2).flatten(2))
