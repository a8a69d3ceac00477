"""What every audio decoder gives."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.numerics import require_finite

Waveform = NDArray[np.float32]  # [channels, samples], within [-1, 1]


def fitted(wave: Tensor, samples: int) -> Waveform:
    require_finite(wave, "the decode stage (sound)", "check the audio VAE's file")
    return torch.nn.functional.pad(wave, (0, samples - wave.shape[1])).clamp(-1, 1).cpu().numpy()
