"""One block of H3's transformer, on the weights that it is handed.

The ComfyUI node runs it too, so it imports nothing else of `pipelines`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.call import HeadTransform, Rope
from ...engine.measure.timing import ATTENTION, label
from ...engine.ops.formats import Operand, Target, stack_rows
from ...engine.ops.linear import BaseLinear, Linear
from ...engine.ops.residual import ResidualStream
from ...engine.ops.rowwise import Norm


class BlockWeights(NamedTuple):
    """All that a block needs beside its modulation, which holds the weights of its two main norms."""

    linears: Sequence[BaseLinear]  # before and after attention, the feed-forward's two, and any VSA gate's
    q_norm: Tensor
    k_norm: Tensor
    qk_eps: float
    gate_in_qkv: bool = False  # the gate has no linear of its own, but is a fourth part of the first


def run_block(
    streams: Sequence[ResidualStream],
    weights: BlockWeights,
    modulation: Sequence[tuple[Norm, Tensor | None]],
    rope: Rope | None,
    attend: Callable[..., Tensor],
    head_groups: int = 1,
) -> None:
    """Update `streams`, the chunks of one sequence, by one block: self-attention, then a SwiGLU feed-forward.

    `modulation` has the norm and the gate of each. With one chunk and one group of heads, each linear is called once.
    """
    (out, up, down), ((first_norm, first_gate), (second_norm, second_gate)) = weights.linears[1:4], modulation
    attend = partial(
        attend,
        q_transform=HeadTransform(weights.qk_eps, weights.q_norm, rope),
        k_transform=HeadTransform(weights.qk_eps, weights.k_norm, rope),
    )
    # The chunks are popped, so that attention's output is freed before the last feed-forward.
    attended = list(_self_attention(streams, first_norm, weights, attend, head_groups).tensor_split(len(streams)))
    for stream in streams:
        stream.add_product(out, attended.pop(0), first_gate)
        with label("feed-forward"):
            stream.add_product(down, up.swiglu(stream.norm(second_norm, up.takes), down.takes), second_gate)


def joined(chunks: Sequence[Tensor]) -> Tensor:
    """The chunks of a sequence as one tensor, without a copy if there is only one."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))


def _self_attention(
    streams: Sequence[ResidualStream],
    norm: Norm,
    weights: BlockWeights,
    attend: Callable[..., Tensor],
    head_groups: int,
) -> Tensor:
    """Attention's output, [tokens, heads * size]. To save memory, each group of heads can be projected by itself."""
    head_size, linears = len(weights.q_norm), [weights.linears[0], *weights.linears[4:]]
    parts = [4 if weights.gate_in_qkv else 3, 1][: len(linears)]  # of each linear's result

    def attend_group(projected: Sequence[Tensor]) -> Tensor:
        with label(ATTENTION):
            heads = (x.unflatten(1, (count, -1, head_size))[None] for x, count in zip(projected, parts, strict=True))
            q, k, v, *gate = (part for x in heads for part in x.unbind(2))
            return (attend(q, k, v, gate=gate[0]) if gate else attend(q, k, v))[0].flatten(1)

    if head_groups == 1:
        return attend_group([joined([one(stream.norm(norm, one.takes)) for stream in streams]) for one in linears])
    emulated = any(one.scheme.gemm == "plain" for one in linears)

    def pieces(takes: Target) -> list[Operand]:
        """The inputs, joined once to save joining each group's result. An emulated GEMM would decode them whole."""
        chunks = [stream.norm(norm, takes) for stream in streams]
        return chunks if emulated and chunks[0].scales is not None else [stack_rows(chunks)]

    normed = {takes: pieces(takes) for takes in {one.takes for one in linears}}
    qkv, first = linears[0], normed[linears[0].takes]
    assert isinstance(qkv, Linear)
    shape = sum(len(x.values) for x in first), qkv.columns // parts[0]
    attended = first[0].values.new_empty(shape, dtype=qkv.scheme.outputs.dtype)

    def project(linear: BaseLinear, count: int, group: int) -> Tensor:
        assert isinstance(linear, Linear)
        features = torch.arange(linear.columns, device=attended.device).view(count, head_groups, -1)
        selected = linear.select(features[:, group].flatten())
        return joined([selected(x) for x in normed[linear.takes]])

    for group, group_output in enumerate(attended.chunk(head_groups, 1)):
        group_output.copy_(attend_group([project(*one, group) for one in zip(linears, parts, strict=True)]))
    return attended
