"""The kernel of `attention/grouped.py`, with q's norm and RoPE fused in."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...engine.kernels.casts import dot, narrow
from ...engine.kernels.launch import launch
from ...engine.runtime.device import Device
from ..blocks import log2_scale
from ..call import HeadTransform
from .heads import load_head


@triton.jit
def _absorb(acc: tl.tensor, total: tl.tensor, weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Add some keys' weighted values to `acc`, and their softmax weights to `total`."""
    # Each thread sums its own columns of an accumulator; the four that share a row meet only at the end.
    own = tl.sum(tl.sum(weights.reshape(weights.shape[0], weights.shape[1] // 8, 4, 2), 3), 1)
    return dot(narrow(weights, values.dtype), values, acc), total + own


@triton.jit(do_not_specialize=["summed"])
def _attend_groups(
    q: tl.tensor,
    eps: tl.tensor,
    norm_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    k: tl.tensor,
    v: tl.tensor,
    k_runs: tl.tensor_descriptor,
    v_runs: tl.tensor_descriptor,
    out: tl.tensor,
    denominators: tl.tensor,
    summed: int,
    indices: tl.tensor,
    tiles: tl.tensor,
    scale: float,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """One tile of queries in one head: its loose keys, then its runs of keys."""
    tile, first = tiles + tl.program_id(0) // HEADS * 12, tl.program_id(0) % HEADS * SIZE
    channel = (first + tl.arange(0, SIZE))[None, :]
    live = (tl.arange(0, QUERIES) < tl.load(tile + 1))[:, None]
    token = tl.load(indices + tl.load(tile) + tl.arange(0, QUERIES)[:, None], mask=live, other=0).to(tl.int64)
    queries = load_head(q + token * Q_STRIDE + first, token, live, eps, norm_weight, cos, sin, PAIRS, SIZE, SIZE)
    queries = narrow(queries * scale, k.dtype.element_ty)
    # An MMA's result stays in registers. Else q is kept in shared memory, where Hopper then fits 3 programs, not 4.
    identity = (tl.arange(0, SIZE)[:, None] == tl.arange(0, SIZE)[None, :]).to(tl.float32)
    queries = narrow(dot(queries, narrow(identity, queries.dtype)), queries.dtype)
    acc, total = tl.zeros((QUERIES, SIZE), tl.float32), tl.zeros((QUERIES, 4), tl.float32)

    # Loose keys are mostly a few global tokens, so they go in the narrowest steps that an MMA takes.
    loose, count = indices + tl.load(tile + 2), tl.load(tile + 3)
    for n in tl.range(0, count, 16, num_stages=1):
        key = tl.load(loose + tl.minimum(n + tl.arange(0, 16), count - 1)).to(tl.int64)[:, None]
        keys, values = tl.load(k + key * K_STRIDE + channel), tl.load(v + key * V_STRIDE + channel)
        weights = tl.where((n + tl.arange(0, 16) < count)[None, :], tl.exp2(dot(queries, keys.T)), 0.0)
        acc, total = _absorb(acc, total, weights, values)

    a, b, c, d = tl.load(tile + 4), tl.load(tile + 6), tl.load(tile + 8), tl.load(tile + 10)
    a_end, b_end, c_end = tl.load(tile + 5), tl.load(tile + 7), tl.load(tile + 9)
    for n in range(tl.load(tile + 11)):
        start = n * RUN + tl.where(n < b_end, tl.where(n < a_end, a, b), tl.where(n < c_end, c, d))
        if k_runs is None:
            run = (start + tl.arange(0, RUN)).to(tl.int64)[:, None]
            run_keys, run_values = tl.load(k + run * K_STRIDE + channel), tl.load(v + run * V_STRIDE + channel)
        else:
            run_keys, run_values = k_runs.load([start, first]), v_runs.load([start, first])
        acc, total = _absorb(acc, total, tl.exp2(dot(queries, run_keys.T)), run_values)
    denominator = tl.sum(total, 1)[:, None]
    tl.store(out + token * (HEADS * SIZE) + channel, narrow(acc * (1.0 / denominator), out.dtype.element_ty), mask=live)
    if denominators is not None and tl.load(tile) < summed:
        place = tl.load(tile) + tl.arange(0, QUERIES)[:, None]
        tl.store(denominators + place * HEADS + first // SIZE, denominator, mask=live)


def attend(
    q: Tensor,
    q_transform: HeadTransform,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    tiles: Tensor,
    device: Device,
    denominators: Tensor | None,
    *,
    query_tile: int,
    run: int,
) -> Tensor:
    """Launch the kernel on the tables of a `Groups`, which were cut for this `query_tile` and `run`."""
    _, heads, size = q.shape
    if any(x.stride()[1:] != (size, 1) for x in (q, k, v)):
        raise ValueError("each row's heads must be contiguous")
    hopper = device.capability == 90
    out = q.new_empty(q.shape)
    runs = [TensorDescriptor.from_tensor(x.flatten(1), [run, size]) for x in (k, v) if hopper]
    launch(
        _attend_groups,
        (len(tiles) * heads,),
        *(q, *q_transform.kernel_arguments(), k, v, *(runs or (None, None))),
        *(out, denominators, 0 if denominators is None else len(denominators), indices, tiles, log2_scale(size)),
        *(q.stride(0), k.stride(0), v.stride(0), heads, size, query_tile, run),
        amd_warps=8,
        num_warps=4,
        num_stages=3 if hopper else 2,
    )
    return out
