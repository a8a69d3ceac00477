"""What every family's denoise stage does alike."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import fastest
from ..attention.interface import Attention
from ..engine.memory import GIB, Footprint
from ..engine.numerics import require_finite
from ..engine.record import Run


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
    if footprint.streamed:
        share = f"{footprint.streamed} of {len(footprint.layers)} blocks"
        run.warn(f"to fit, {share} stream from {footprint.host / GIB:.1f} GiB of host memory")


def attention_facts(attentions: Sequence[Attention], rows: int) -> dict[str, Any]:
    """For the run record. The density is the mean of all their sparse calls."""
    facts: dict[str, Any] = {
        "calls": dict(sum((attention.calls for attention in attentions), Counter[str]())),
        "rows": rows,
    }
    sparse = [(a.density, a.calls[f"sparse:{a.provider}"]) for a in attentions if a.density is not None]
    if timed := next((a.timed for a in attentions if a.timed), None):
        facts["timed"] = fastest.named(timed)
    return facts | ({"density": fmean(*zip(*sparse, strict=True))} if sparse else {})
