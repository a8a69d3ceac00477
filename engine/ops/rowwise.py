"""The row-wise work between GEMMs, as torch references. `kernels/rowwise.py` has each function as one fused pass."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import Operand, Target, quantize


@dataclass(frozen=True)
class Norm:
    """RMSNorm (LayerNorm if `centred`) times `weight` plus `shift`, which are both fp32 [token types, width]."""

    weight: Tensor
    eps: float | None  # None only modulates
    shift: Tensor | None = None
    centred: bool = False


@dataclass(frozen=True)
class Update:
    """A sub-layer's output, to be added to the residual stream through an fp32 [token types, width] gate."""

    values: Tensor
    gate: Tensor | None = None


@dataclass(frozen=True)
class Residual:
    """A residual stream that a GEMM can add to: its tokens from `start` on all take the first entry of `gate`."""

    x: Tensor
    gate: Tensor
    start: int


def add(x: Tensor, token_types: Tensor | None, update: Update) -> None:
    """Add the gated update to x, in place.

    `token_types` (int32) picks each token's gate; without it all take the first.
    """
    values = update.values.float()
    x.copy_(x + (values if update.gate is None else values * _entries(update.gate, token_types)))


def norm(
    x: Tensor, token_types: Tensor | None, update: Update | None, spec: Norm, into: Target, out: Tensor | None = None
) -> Operand:
    """Add a pending update to x in place, then normalise, modulate and quantise it."""
    if update is not None:
        add(x, token_types, update)
    y = x.float()
    if spec.centred:
        y = y - y.mean(1, keepdim=True)
    if spec.eps is not None:
        y = y * torch.rsqrt(y.square().mean(1, keepdim=True) + spec.eps)
    y = y * _entries(spec.weight, token_types)
    operand = quantize(y if spec.shift is None else y + _entries(spec.shift, token_types), into)
    return operand if out is None else replace(operand, values=out.copy_(operand.values))


def swiglu(x: Tensor, into: Target) -> Operand:
    """SiLU of each row's first half times its second half, quantised."""
    gate, value = x.chunk(2, dim=1)
    return quantize(F.silu(gate.float()) * value, into)


def gelu(x: Tensor, into: Target) -> Operand:
    """GELU in its tanh form, quantised."""
    return quantize(F.gelu(x.float(), approximate="tanh"), into)


def gate_heads(x: Tensor, logits: Tensor, into: Target) -> Operand:
    """Multiply each head of a token by twice the sigmoid of its entry in `logits` [tokens, heads], and quantise."""
    gates = 2 * logits.float().sigmoid()
    return quantize((x.unflatten(1, (gates.shape[1], -1)) * gates[..., None]).flatten(1), into)


def _entries(table: Tensor, token_types: Tensor | None) -> Tensor:
    return table[:1] if token_types is None else table[token_types]
