"""How a measurement may change the denoise stage, in any model family."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from ..attention.audit import Audit


class Amounts(NamedTuple):
    """Of one forward, by arithmetic."""

    gemm_flops: int
    attention_flops: int  # if every call were dense
    row_bytes: int  # that fused row kernels must read and write


@dataclass(kw_only=True)
class Probe:
    one_step: bool = False  # the schedule's first forward, and from there straight to its prediction
    around: Callable[[], AbstractContextManager[object]] = nullcontext  # the sampler runs inside it
    audited: bool = False

    # The stage fills these in.
    work: Amounts | None = None
    audit: Audit | None = None
