"""H3's audio decoder, called from diffusers. Always fp32: in bf16 it comes out about 20 dB too quiet."""

from typing import Any

import torch
from torch import Tensor

from ...engine.borrowed import empty_module, filled
from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ..audio import Sound, fitted
from .audio_file import audio_shapes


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
