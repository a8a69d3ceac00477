"""An attention call made ready for a loop, in the order that `twin.attend` specifies."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.runtime.device import Device
from ..blocks import BLOCK, BlockLists, block_count
from ..call import AttentionCall, HeadTransform
from . import prepare
from .prepare import Form, Rounded, key_centre, survey_values


class Keys(NamedTuple):
    keys: Tensor
    scales: Tensor | None
    values: Tensor
    value_scales: Tensor | None


class Operands(NamedTuple):
    queries: Rounded
    exact: Keys
    tops: Tensor  # of each channel of v
    # int32 [blocks + 1]: the row at which each block starts, then the end. Blocks have 1 to 64 rows. The Hopper loop
    # takes a short one only as the last.
    starts: Tensor
    tail: Keys | None = None  # with `routes`, this makes the call sparse
    block_lists: BlockLists | None = None
    prefix_blocks: int = 0


class Loop(NamedTuple):
    form: Form
    run: Callable[[Tensor, Operands, Device], None]  # fills the output [batch, rows, heads, size]


def make_operands(call: AttentionCall, form: Form) -> Operands:
    batch, rows = call.q.shape[:2]
    centre = key_centre(call.k, call.k_transform)
    v_means, tops = survey_values(call.v)
    starts = torch.arange(0, rows + BLOCK, BLOCK, dtype=torch.int32, device=tops.device).clamp_max_(rows)

    def keys(rounded: Rounded, v: Tensor) -> Keys:
        return Keys(*rounded, *prepare.round_values(v, tops, form))

    def as_rows(means: Tensor) -> Tensor:
        return means.unflatten(0, (batch, -1)).transpose(1, 2)

    q_means, k_means = (None, None) if call.selector is None else (torch.empty_like(v_means), torch.empty_like(v_means))
    queries = prepare.round_heads(call.q, call.q_transform, None, form, q_means)
    exact = keys(prepare.round_heads(call.k, call.k_transform, centre, form, k_means), call.v)
    if call.selector is None:
        return Operands(queries, exact, tops, starts)
    assert q_means is not None and k_means is not None
    # The tail is one more short sequence, of block means. Its keys are centred already.
    tail_keys = prepare.round_heads(as_rows(k_means), HeadTransform(), torch.zeros_like(centre), form)
    tail = keys(tail_keys, as_rows(v_means))
    prefix = min(block_count(call.prefix), k_means.shape[1])
    block_lists = call.selector.block_lists(q_means, k_means, rows, prefix, form.in_twos)
    return Operands(queries, exact, tops, starts, tail, block_lists, prefix)
