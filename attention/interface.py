"""The one call a model makes for attention, and the count of what really ran."""

from collections import Counter

import torch
from torch import Tensor

from ..engine.device import Device, find_device
from .call import Answer, Call
from .heads import HeadTransform
from .methods import SparsePolicy, parse_attention
from .providers import choose_provider
from .selftest import provider_function

MAX_ROWS = 2**21  # routes number the blocks in 16 bits
_UNCHANGED = HeadTransform()


class Attention:
    """`dense`, `sage` or `sparse` self-attention, optionally with a provider, as in `dense:cudnn`.

    The provider is chosen and tested here. `notices` says why a faster one was passed over.
    """

    def __init__(
        self,
        spec: str = "dense",
        *,
        device: Device | torch.device | str = "auto",
        head_size: int = 128,
        dtype: torch.dtype = torch.bfloat16,
        policy: SparsePolicy | None = None,
    ) -> None:
        self.method, named = parse_attention(spec)
        self.policy = policy or SparsePolicy()
        self.calls: Counter[str] = Counter()
        self._device = device if isinstance(device, Device) else find_device(device)
        self.provider, self.notices = choose_provider(self.method, named, self._device, head_size, dtype)
        self._attend = provider_function(self.method, self.provider)
        self._density_sum: Tensor | float = 0.0

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        q_transform: HeadTransform = _UNCHANGED,
        k_transform: HeadTransform = _UNCHANGED,
        prefix: int = 0,
        step: int = 0,
        layer: int = 0,
    ) -> Tensor:
        """Attend over [batch, rows, heads, size], leaving the inputs as they were.

        For `sparse`, the first `prefix` rows stay exact, and the policy may send this `step` and `layer` to `sage`.
        """
        sparse = self.policy.method_at(self.method, step, layer) == "sparse"
        return self.answer(self.call(q, k, v, q_transform, k_transform, prefix, sparse=sparse, step=step)).out

    def call(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_transform: HeadTransform = _UNCHANGED,
        k_transform: HeadTransform = _UNCHANGED,
        prefix: int = 0,
        *,
        sparse: bool,
        step: int = 0,
    ) -> Call:
        if q.ndim != 4 or not q.shape == k.shape == v.shape or any(x.stride(3) != 1 for x in (q, k, v)):
            raise ValueError(
                "q, k and v must share one [batch, rows, heads, size] shape with a last stride of 1, "
                f"not {[list(x.shape) for x in (q, k, v)]}"
            )
        if any(x.device != self._device.where for x in (q, k, v)):
            raise ValueError(f"q, k and v must be on {self._device.where}, not {q.device}; give Attention their device")
        if prefix < 0 or q.shape[1] > MAX_ROWS:
            raise ValueError(
                f"needs a prefix of 0 or more and at most {MAX_ROWS:,} rows, not {prefix} and {q.shape[1]:,}"
            )
        return Call(q, k, v, q_transform, k_transform, self.policy.tau_at(step) if sparse else None, prefix)

    def answer(self, call: Call) -> Answer:
        with self._device.current():
            out, density = self._attend(call, self._device)
        if density is not None:
            self._density_sum = self._density_sum + density
        ran = "sparse" if density is not None else "dense" if self.method == "dense" else "sage"
        self.calls[f"{ran}:{self.provider}"] += 1
        return Answer(out, density)

    @property
    def density(self) -> float | None:
        """The share of block pairs that the sparse calls computed exactly, or None if there were none."""
        calls = self.calls[f"sparse:{self.provider}"]
        return float(self._density_sum) / calls if calls else None
