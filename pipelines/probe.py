"""How a measurement may change the denoise stage, in any model family."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..attention.audit import Audit
from ..attention.interface import Attention


class StepCost(NamedTuple):
    """Of one step, by arithmetic."""

    gemm_flops: int
    attention_flops: int  # if every call were dense
    cross_flops: int  # of the attentions that always are
    row_bytes: int  # that fused row kernels must read and write


@dataclass(kw_only=True)
class Probe:
    """Where denoising has two stages, `one_step` is of each and the rest is of the last."""

    one_step: bool = False  # the schedule's first step, and from there straight to its prediction
    around: Callable[[], AbstractContextManager[object]] = nullcontext  # the sampler runs inside it
    audited: bool = False

    # The stage fills these in.
    work: StepCost | None = None
    attention: dict[str, Any] | None = None  # as in the record
    audit: Audit | None = None

    def watching(self, attention: Attention, exact: Callable[[], Attention]) -> Attention | Audit:
        """What the transformer is to call."""
        if self.audited:
            self.audit = Audit(attention, exact())
        return self.audit or attention
