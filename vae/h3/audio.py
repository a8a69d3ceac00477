"""H3's audio decoder, a mono BigVGAN. Always fp32: in bf16 it comes out about 20 dB too quiet."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ..audio import Waveform, fitted
from .audio_file import audio_shapes, generator


class AudioDecoder:
    def __init__(self, config: dict[str, Any], weights: Checkpoint, device: Device) -> None:
        self.sample_rate: int = config["sampling_rate"]
        self._generator = generator(config)
        self._mean, self._std = (
            torch.tensor(config[name], device=device.where)[:, None] for name in ("latents_mean", "latents_std")
        )
        self._weights = {key: weights.read(key, device.where).float() for key in audio_shapes(config)}
        for key in [key.removesuffix("_g") for key in self._weights if key.endswith("weight_g")]:
            length, direction = self._weights.pop(f"{key}_g"), self._weights.pop(f"{key}_v")
            self._weights[key] = direction * (length / direction.norm(dim=(1, 2), keepdim=True))

    @torch.no_grad()
    def __call__(self, latent: Tensor, seconds: float) -> Waveform:
        """A normalised latent [2, C, A] as stereo sound, cut or padded to the picture's length."""
        x = latent.to(self._mean.device) * self._std + self._mean
        x = F.conv1d(x, self._weights["dec_in_proj.weight"], self._weights["dec_in_proj.bias"])
        return fitted(self._generator(self._weights, x)[:, 0], round(seconds * self.sample_rate))
