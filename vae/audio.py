"""H3's audio decoder, called from diffusers. Always fp32: in bf16 it comes out about 20 dB too quiet."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.borrowed import empty_module, filled
from ..engine.checkpoint import Checkpoint
from ..engine.device import Device
from ..engine.numerics import require_finite
from .audio_file import audio_shapes

Sound = NDArray[np.float32]  # [channels, samples], within [-1, 1]


class AudioDecoder:
    def __init__(self, config: dict[str, Any], weights: Checkpoint, device: Device) -> None:
        self._model = empty_module("AutoencoderKLMiniMaxH3Audio", config)
        filled(self._model, weights, audio_shapes(config), device.where, torch.float32)
        self._mean, self._std = (
            torch.tensor(config[name], device=device.where)[:, None] for name in ("latents_mean", "latents_std")
        )
        self.sample_rate: int = self._model.config.sampling_rate

    @torch.no_grad()
    def __call__(self, latent: Tensor, seconds: float) -> Sound:
        """A normalised latent [2, C, A] as stereo sound, cut or padded to the picture's length."""
        wave = self._model.decode(latent.to(self._mean.device) * self._std + self._mean).sample[:, 0]
        return fitted(wave, round(seconds * self.sample_rate))


def fitted(wave: Tensor, samples: int) -> Sound:
    require_finite(wave, "the decode stage (sound)", "check the audio VAE's file")
    return torch.nn.functional.pad(wave, (0, samples - wave.shape[1])).clamp(-1, 1).cpu().numpy()
