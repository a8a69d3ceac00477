"""The operands of an attention loop, made from a call in the order that `reference.attend` specifies."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.runtime.device import Device
from ..blocks import BLOCK, BlockLists, block_count
from ..call import AttentionCall, HeadTransform
from . import prepare
from .prepare import OperandLayout, Rounded, key_centre, value_statistics


class KeysAndValues(NamedTuple):
    """Rounded k and v, of the tokens or of the tail's block means."""

    keys: Tensor
    scales: Tensor | None
    values: Tensor
    value_scales: Tensor | None


class Operands(NamedTuple):
    """All that a loop reads."""

    queries: Rounded
    exact: KeysAndValues
    maxima: Tensor  # fp32 [lanes, size]: the largest magnitude in each channel of v
    # int32 [blocks + 1]: the token at which each block starts, then the end. Blocks have 1 to 64 tokens. The Hopper
    # loop takes a short one only as the last.
    starts: Tensor
    tail: KeysAndValues | None = None  # with `block_lists`, this makes the call sparse
    block_lists: BlockLists | None = None
    prefix_blocks: int = 0


class Loop(NamedTuple):
    """An attention loop, and the layout in which it takes its operands."""

    layout: OperandLayout
    run: Callable[[Tensor, Operands, Device], None]  # fills the output [batch, tokens, heads, size]


def make_operands(call: AttentionCall, layout: OperandLayout) -> Operands:
    """Transform and round q, k and v.

    For a sparse call, also make the tail and ask the selector for its block lists.
    """
    batch, tokens = call.q.shape[:2]
    centre = key_centre(call.k, call.k_transform)
    v_means, maxima = value_statistics(call.v)
    starts = torch.arange(0, tokens + BLOCK, BLOCK, dtype=torch.int32, device=maxima.device).clamp_max_(tokens)

    def with_values(rounded: Rounded, v: Tensor) -> KeysAndValues:
        return KeysAndValues(*rounded, *prepare.round_values(v, maxima, layout))

    def as_tokens(means: Tensor) -> Tensor:
        return means.unflatten(0, (batch, -1)).transpose(1, 2)

    q_means, k_means = (None, None) if call.selector is None else (torch.empty_like(v_means), torch.empty_like(v_means))
    queries = prepare.round_heads(call.q, call.q_transform, None, layout, q_means)
    exact = with_values(prepare.round_heads(call.k, call.k_transform, centre, layout, k_means), call.v)
    if call.selector is None:
        return Operands(queries, exact, maxima, starts)
    assert q_means is not None and k_means is not None
    # The tail is one more short sequence, of block means. Its keys are centred already.
    tail_keys = prepare.round_heads(as_tokens(k_means), HeadTransform(), torch.zeros_like(centre), layout)
    tail = with_values(tail_keys, as_tokens(v_means))
    prefix = min(block_count(call.prefix), k_means.shape[1])
    block_lists = call.selector.block_lists(q_means, k_means, tokens, prefix, layout.in_twos)
    return Operands(queries, exact, maxima, starts, tail, block_lists, prefix)
