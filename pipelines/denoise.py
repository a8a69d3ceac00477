"""What every family's denoising stage shares, and the probe through which a profile measures it."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import autotune
from ..attention.audit import Audit
from ..attention.interface import Attention
from ..engine.measure.record import AttentionRecord, Run
from ..engine.numerics import require_finite
from ..engine.runtime.memory import GIB, Footprint


def resampled(levels: Sequence[float], steps: int) -> Tensor:
    """Uneven noise levels that end in 0, for another number of steps along the same curve."""
    return F.interpolate(torch.tensor([[levels]]), steps + 1, mode="linear", align_corners=True)[0, 0]


def require_finite_step(video: Tensor, audio: Tensor, done: int, steps: int) -> None:
    for name, rows in (("picture", video), ("sound", audio)):
        require_finite(
            rows,
            f"the denoise stage at step {done} of {steps} ({name})",
            "check the transformer's and LoRAs' files, or try --precision bf16 --attention dense",
        )


def warn_of_offloading(footprint: Footprint, run: Run) -> None:
    if footprint.offloaded:
        share = f"{footprint.offloaded} of {len(footprint.layers)} blocks"
        run.warn(f"to fit, {share} stream from {footprint.host / GIB:.1f} GiB of host memory")


def attention_record(attentions: Sequence[Attention], tokens: int) -> AttentionRecord:
    """Add up what the stages' attentions ran. The density is the mean of all their sparse calls."""
    sparse = [(a.density, a.calls[f"sparse:{a.provider}"]) for a in attentions if a.density is not None]
    return AttentionRecord(
        calls=dict(sum((attention.calls for attention in attentions), Counter[str]())),
        rows=tokens,
        timed=next((autotune.named(a.timed) for a in attentions if a.timed), None),
        density=fmean(*zip(*sparse, strict=True)) if sparse else None,
    )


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
    attention: AttentionRecord | None = None
    audit: Audit | None = None

    def watching(self, attention: Attention, exact: Callable[[], Attention]) -> Attention | Audit:
        """What the transformer is to call."""
        if self.audited:
            self.audit = Audit(attention, exact())
        return self.audit or attention
