"""LTX-2's audio VAE and vocoder. Always fp32: the vocoder degrades in bf16."""

import math

import torch
from torch import Tensor

from ...engine.device import Device
from ...engine.headers import Component
from ...engine.memory import Footprint
from ..audio import Waveform, fitted
from .audio_networks import MelDecoder, Vocoder
from .config import STATISTICS

BYTES_A_LATENT = 3 * 2**20  # the vocoder's temporaries


class AudioChain:
    def __init__(self, audio_vae: Component, vocoder: Component, device: Device) -> None:
        self._decoder, self._vocoder = MelDecoder.of(audio_vae[0]), Vocoder.of(vocoder[0])
        self._weights = {key: audio_vae[1].read(key, device.where).float() for key in self._decoder.shapes()}
        self._weights |= {key: vocoder[1].read(key, device.where).float() for key in self._vocoder.shapes()}
        self._mean, self._std = (self._weights[key].view(self._decoder.channels, 1, -1) for key in STATISTICS)
        self.sample_rate = self._vocoder.sample_rate

    @staticmethod
    def latent_shape(audio_vae: Component) -> tuple[int, int]:
        """Channels and mel bins."""
        config, weights = audio_vae
        return config["latent_channels"], weights.shapes["latents_mean"][0] // config["latent_channels"]

    @staticmethod
    def footprint(audio_vae: Component, vocoder: Component, latents: int) -> Footprint:
        shapes = [*audio_vae[1].shapes.values(), *vocoder[1].shapes.values()]
        return Footprint(fixed=4 * sum(map(math.prod, shapes)), working=BYTES_A_LATENT * latents)

    @torch.no_grad()
    def __call__(self, latent: Tensor, seconds: float) -> Waveform:
        """A normalised latent [C, L, bins] as stereo sound, cut or padded to the picture's length."""
        mel = self._decoder(self._weights, (latent.to(self._mean.device) * self._std + self._mean)[None])
        return fitted(self._vocoder(self._weights, mel), round(seconds * self.sample_rate))
