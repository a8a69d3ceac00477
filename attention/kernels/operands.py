"""An attention call made ready for either loop, in the order that `twin.attend` specifies."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import sol
from ..call import Call
from ..heads import HeadTransform
from . import prepare
from .prepare import Rounded
from .route import Routes, route
from .survey import key_centre, survey_values


class Form(NamedTuple):
    """What a loop takes."""

    values: torch.dtype
    tail_values: torch.dtype
    swizzled: bool = False
    in_twos: bool = False  # query blocks


class Keys(NamedTuple):
    keys: Tensor
    scales: Tensor
    values: Tensor


class Operands(NamedTuple):
    queries: Rounded
    exact: Keys
    tops: Tensor  # of each channel of v
    tail: Keys | None = None  # with `routes`, this makes the call sparse
    routes: Routes | None = None
    prefix_blocks: int = 0


def make_operands(call: Call, form: Form) -> Operands:
    batch, rows = call.q.shape[:2]
    centre = key_centre(call.k, call.k_transform)
    v_means, tops = survey_values(call.v)

    def keys(rounded: Rounded, v: Tensor, dtype: torch.dtype) -> Keys:
        return Keys(*rounded, prepare.round_values(v, tops, dtype, form.swizzled))

    def as_rows(means: Tensor) -> Tensor:
        return means.unflatten(0, (batch, -1)).transpose(1, 2)

    q_means, k_means = (None, None) if call.tau is None else (torch.empty_like(v_means), torch.empty_like(v_means))
    queries = prepare.round_heads(call.q, call.q_transform, None, form.swizzled, q_means)
    exact = keys(prepare.round_heads(call.k, call.k_transform, centre, form.swizzled, k_means), call.v, form.values)
    if call.tau is None:
        return Operands(queries, exact, tops)
    assert q_means is not None and k_means is not None
    # The tail is one more short sequence, of block means. Its keys are centred already.
    tail_keys = prepare.round_heads(as_rows(k_means), HeadTransform(), torch.zeros_like(centre), form.swizzled)
    tail = keys(tail_keys, as_rows(v_means), form.tail_values)
    prefix = min(sol.block_count(call.prefix), k_means.shape[1])
    routes = route(q_means, k_means, rows, call.tau, prefix, form.in_twos)
    return Operands(queries, exact, tops, tail, routes, prefix)
