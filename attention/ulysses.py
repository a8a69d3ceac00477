"""Ulysses sequence parallelism: ranks that each hold some rows trade them for all the rows of some heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.runtime.ranks import Ranks


def across_ranks(attention: Callable[..., Tensor], ranks: Ranks, rows: int) -> Callable[..., Tensor]:
    """The same attention, for each rank's share of one sequence of so many `rows`.

    It sees whole heads, so every method and provider gives what it gives alone. Neither rows nor heads need divide.
    """
    if not ranks.joined:
        return attention

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        _, own_rows, heads, size = q.shape
        head_counts = ranks.counts(heads)
        own_heads = head_counts[ranks.rank]
        by_heads = [own_rows * count * size for count in head_counts]
        by_rows = [count * own_heads * size for count in ranks.counts(rows)]

        def whole(x: Tensor) -> Tensor:
            dealt = x.new_empty(x.numel())
            for place, part in zip(dealt.split(by_heads), x.split(head_counts, 2), strict=True):
                place.view(part.shape).copy_(part)
            return ranks.exchange(dealt, by_heads, by_rows).view(1, rows, own_heads, size)

        q, k, v = whole(q), whole(k), whole(v)
        mixed = attention(q, k, v, **options) if own_heads else q
        parts = ranks.exchange(mixed.flatten(), by_rows, by_heads).split(by_heads)
        return torch.cat([x.view(1, own_rows, count, size) for x, count in zip(parts, head_counts, strict=True)], 2)

    return attend
