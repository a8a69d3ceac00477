"""What every family's sampler does alike."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.numerics import require_finite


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
