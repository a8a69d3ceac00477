"""The `h3gen` provider of `sage` and `sparse`: our Triton kernels, in the order that `twin.attend` specifies."""

import torch
from torch import Tensor

from ..engine.device import Device
from . import sol
from .call import Answer, Call
from .heads import HeadTransform
from .kernels import prepare
from .kernels.forward import Keys, forward
from .kernels.route import route
from .rounding import pv_dtype


def attend(call: Call, device: Device) -> Answer:
    k_means = prepare.block_means(call.k, call.k_transform)
    v_means, tops = prepare.survey_values(call.v)
    centre = k_means.mean(1)
    queries = prepare.round_heads(call.q, call.q_transform)
    keys = Keys(
        prepare.round_heads(call.k, call.k_transform, centre), prepare.round_values(call.v, tops, pv_dtype(device))
    )
    out = call.q.new_empty(call.q.shape)
    if call.tau is None:
        forward(out, queries, keys, tops, device)
        return Answer(out)

    def as_rows(means: Tensor) -> Tensor:
        return means.unflatten(0, (len(out), -1)).transpose(1, 2)

    # The tail is one more short sequence, of block means. Its values stay 16-bit: FP8 would flush its small weights.
    tail = Keys(
        prepare.round_heads(as_rows(k_means), HeadTransform(), centre),
        prepare.round_values(as_rows(v_means), tops, torch.float16),
    )
    blocks = k_means.shape[1]
    prefix = min(sol.block_count(call.prefix), blocks)
    routes = route(prepare.block_means(call.q, call.q_transform), k_means, centre, out.shape[1], call.tau, prefix)
    forward(out, queries, keys, tops, device, routes=routes, tail=tail, prefix_blocks=prefix)
    return Answer(out, routes.counts.sum() / (routes.counts.numel() * blocks))
