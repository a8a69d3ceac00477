"""What every provider is given and gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..engine.device import Device
from .heads import UNCHANGED, HeadTransform


@dataclass(frozen=True)
class AttentionCall:
    """Unmasked self-attention over q, k, v [batch, rows, heads, size], whose last stride is 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_transform: HeadTransform = UNCHANGED
    k_transform: HeadTransform = UNCHANGED
    tau: float | None = None  # None attends to every block
    prefix: int = 0  # leading rows that stay exact, as queries and as keys


class AttentionOutput(NamedTuple):
    out: Tensor  # shaped and typed as q
    density: Tensor | None = None  # share of block pairs computed exactly; left on the device, to avoid a wait


Provider = Callable[[AttentionCall, Device], AttentionOutput]
