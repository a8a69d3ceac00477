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
    k_means = prepare.block_means(call.k, call.k_transform)
    v_means, tops = prepare.survey_values(call.v)
    centre = k_means.mean(1)

    def keys(k: Tensor, transform: HeadTransform, v: Tensor, dtype: torch.dtype) -> Keys:
        rounded = prepare.round_heads(k, transform, centre, form.swizzled)
        return Keys(*rounded, prepare.round_values(v, tops, dtype, form.swizzled))

    def as_rows(means: Tensor) -> Tensor:
        return means.unflatten(0, (batch, -1)).transpose(1, 2)

    queries = prepare.round_heads(call.q, call.q_transform, None, form.swizzled)
    exact = keys(call.k, call.k_transform, call.v, form.values)
    if call.tau is None:
        return Operands(queries, exact, tops)
    # The tail is one more short sequence, of block means.
    tail = keys(as_rows(k_means), HeadTransform(), as_rows(v_means), form.tail_values)
    prefix = min(sol.block_count(call.prefix), k_means.shape[1])
    q_means = prepare.block_means(call.q, call.q_transform)
    routes = route(q_means, k_means, centre, rows, call.tau, prefix, form.in_twos)
    return Operands(queries, exact, tops, tail, routes, prefix)
