"""An attention call as every provider takes it, with the RMSNorm and RoPE that each head of q and k gets first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.runtime.device import Device
from .blocks import Selector


@dataclass(frozen=True)
class Rope:
    """Rotates channel j with j + `pairs`. The tables are [rows, head size], so unrotated channels need no case.

    Partners have the same cosine and opposite sines, and a kernel may read only the second's.
    """

    cos: Tensor
    sin: Tensor
    pairs: int

    @classmethod
    def from_angles(cls, angles: Tensor, head_size: int, heads_dtype: torch.dtype) -> "Rope":
        """`angles` is [rows, pairs]; channels past 2 x pairs pass through. 16-bit heads get fp16 tables."""
        dtype = torch.float32 if heads_dtype == torch.float32 else torch.float16
        pairs, cos, sin = angles.shape[1], angles.float().cos().to(dtype), angles.float().sin().to(dtype)
        rest = (0, head_size - 2 * pairs)
        return cls(F.pad(torch.cat([cos, cos], 1), rest, value=1.0), F.pad(torch.cat([-sin, sin], 1), rest), pairs)


@dataclass(frozen=True)
class HeadTransform:
    """RMSNorm if `eps` is given, times `gain` (fp32 [head size]) if given, then `rope` if given."""

    eps: float | None = None
    weight: Tensor | None = None
    rope: Rope | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """The twin: [batch, rows, heads, size] in, the same in fp32 out."""
        x = x.float()
        if self.eps is not None:
            x = F.rms_norm(x, x.shape[-1:], eps=self.eps)
        if self.weight is not None:
            x = x * self.weight
        if self.rope is not None:
            rows, pairs = x.shape[1], self.rope.pairs
            partner = torch.cat([x[..., pairs : 2 * pairs], x[..., :pairs], x[..., 2 * pairs :]], -1)
            x = x * self.rope.cos[:rows, None] + partner * self.rope.sin[:rows, None]
        return x

    def applied(self, x: Tensor, device: Device, out: Tensor | None = None, places: Tensor | None = None) -> Tensor:
        """The same in x's own type, by a kernel where one runs. With `places`, row r goes to that row of `out`."""
        if out is None and self.eps is None and self.weight is None and self.rope is None:
            return x
        out = x.new_empty(x.shape) if out is None else out
        if device.kernels:
            from .kernels.heads import transform_heads

            transform_heads(x, self.kernel_arguments(), out, places)
        else:
            out[:, slice(None) if places is None else places] = self(x).to(x.dtype)
        return out

    def kernel_arguments(self) -> tuple[object, ...]:
        """This transform as every kernel takes it: `eps, weight, cos, sin, PAIRS`."""
        rope = self.rope
        return self.eps, self.weight, *((rope.cos, rope.sin, rope.pairs) if rope else (None, None, 0))


UNCHANGED = HeadTransform()


@dataclass(frozen=True)
class AttentionCall:
    """Unmasked self-attention over q, k, v [batch, rows, heads, size], whose last stride is 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_transform: HeadTransform = UNCHANGED
    k_transform: HeadTransform = UNCHANGED
    selector: Selector | None = None  # picks the key blocks to read; None reads them all
    prefix: int = 0  # leading rows that stay exact, as queries and as keys


class AttentionOutput(NamedTuple):
    out: Tensor  # shaped and typed as q
    density: Tensor | None = None  # share of block pairs computed exactly; left on the device, to avoid a wait


Provider = Callable[[AttentionCall, Device], AttentionOutput]
