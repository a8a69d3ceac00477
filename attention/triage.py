"""Which of a foreign model's attention calls our methods can take, and the count of where each one went."""

import math
from collections import Counter

import torch
from torch import Tensor

from ..engine.errors import InputError
from .interface import Attention
from .methods import SparsePolicy, parse_attention
from .obstacles import KERNEL_HEAD_SIZES, not_installed

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ADVICE = {
    "short": "lower min_rows to take short calls",
    "gradient": "run the model under torch.no_grad()",
    "dropout": "call model.eval()",
}


class Dispatcher:
    """One for each switched model. Devices, head sizes and dtypes are read from the calls, so the model may move."""

    def __init__(self, spec: str, policy: SparsePolicy, prefix: int, min_rows: int) -> None:
        self.calls: Counter[str] = Counter()
        self._method, provider = parse_attention(spec)
        if provider and (absent := not_installed(provider)):
            raise InputError(f"{spec} cannot run ({absent.reason}); use {self._method} alone")
        self._spec, self._policy, self._prefix, self._min_rows = spec, policy, prefix, min_rows
        self._chosen: dict[tuple[torch.device, int, torch.dtype], Attention] = {}

    @torch.compiler.disable  # or it would compile again for each value of the counts
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, *, masked: bool, causal: bool, dropout: float, scale: float | None
    ) -> Tensor | None:
        """Attention over [batch, rows, heads, size], or None if the caller must run its library's exact kernel."""
        _, rows, heads, size = q.shape
        where = q.device.type
        autocast = torch.is_autocast_enabled(where)
        dtype = torch.get_autocast_dtype(where) if autocast else q.dtype
        obstacles = {
            "masked": masked,
            "causal": causal,
            "cross": k.shape[1] != rows,
            "grouped": k.shape[2] != heads,
            "dropout": dropout > 0,
            "short": rows < self._min_rows,
            "shape": not q.shape == k.shape == v.shape or (self._method != "dense" and size not in KERNEL_HEAD_SIZES),
            "dtype": q.dtype not in _DTYPES or not (autocast or q.dtype == k.dtype == v.dtype),
            "gradient": torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)),
        }
        if obstacle := next((name for name, applies in obstacles.items() if applies), None):
            self.calls[f"exact:{obstacle}"] += 1
            return None
        if scale is not None and not math.isclose(scale, size**-0.5, rel_tol=1e-6):
            q = q * (scale * size**0.5)  # every provider divides the scores by the root of the head size
        q, k, v = ((x if x.stride(3) == 1 else x.contiguous()).to(dtype) for x in (q, k, v))
        with torch.autocast(where, enabled=False):  # it would round the fp32 steps of the twins and the self-test
            return self._attention(q.device, size, dtype)(q, k, v, prefix=self._prefix)

    def idleness(self) -> str | None:
        """Why no call has been taken so far, or None if one has."""
        if self._chosen:
            return None
        if not self.calls:
            return "none of them reached it"
        counts = ", ".join(f"{count} {name.removeprefix('exact:')}" for name, count in self.calls.most_common())
        advice = [words for name, words in _ADVICE.items() if f"exact:{name}" in self.calls]
        return "; ".join([f"all ran on the library's SDPA ({counts})", *advice])

    def _attention(self, where: torch.device, size: int, dtype: torch.dtype) -> Attention:
        if (where, size, dtype) not in self._chosen:
            attention = Attention(self._spec, device=where, head_size=size, dtype=dtype, policy=self._policy)
            attention.calls = self.calls
            self._chosen[where, size, dtype] = attention
        return self._chosen[where, size, dtype]
