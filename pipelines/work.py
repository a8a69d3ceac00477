"""A transformer's forward by arithmetic: what `plan` estimates times from, and `profile` divides times by."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..attention import cost
from ..attention.interface import Attention
from ..engine.rates import GEMM_RATES, Work
from .probe import Amounts

PREPARING_PASSES = {"dense": 4, "sage": 8, "sparse": 11}  # over the heads; each reads or writes every value once


@dataclass(frozen=True)
class Forward:
    """With all the passes of one step."""

    work: Work  # all but the two below
    row_bytes: int  # that fused row kernels must read and write
    rows: int  # of the attention that `--attention` sets
    attention_width: int
    layers: Sequence[int]  # of each of its calls

    def amounts(self) -> Amounts:
        gemm = sum(self.work.serial[name] for name in GEMM_RATES)
        return Amounts(gemm, int(cost.flops(self.rows, self.attention_width)) * len(self.layers), self.row_bytes)

    def methods(self, attention: Attention, step: int) -> Counter[str]:
        return Counter(attention.policy.method_at(attention.method, step, layer) for layer in self.layers)

    def at(self, attention: Attention, step: int, density: float, itemsize: int, *, fp32_is_slow: bool) -> Work:
        """Attention's rates are for the 16-bit inputs of a GPU, so there fp32 goes at the rate of its GEMMs."""
        work = replace(self.work, serial=self.work.serial.copy())
        work.add("row_bytes", self.row_bytes)
        for method, calls in self.methods(attention, step).items():
            each = cost.flops(self.rows, self.attention_width, density if method == "sparse" else None)
            slow = method == "dense" and fp32_is_slow and itemsize == 4
            work.add("fp32" if slow else f"{method}:{attention.provider}", calls * each)
            work.add("row_bytes", calls * self.rows * itemsize * PREPARING_PASSES[method] * self.attention_width)
        return work
