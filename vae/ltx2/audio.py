"""LTX-2's audio VAE and vocoder, called from diffusers. Always fp32: the vocoder degrades in bf16."""

import math

import torch
from torch import Tensor

from ...engine.borrowed import filled, module_shapes
from ...engine.device import Device
from ...engine.headers import Part
from ...engine.memory import Footprint
from ..audio import Sound, fitted
from .audio_files import decodes, empty_vae, empty_vocoder
from .config import STATISTICS

BYTES_A_LATENT = 3 * 2**20  # the vocoder's temporaries


class AudioChain:
    def __init__(self, audio_vae: Part, vocoder: Part, device: Device) -> None:
        where = device.where
        self._vae = empty_vae(audio_vae[0])
        filled(self._vae, audio_vae[1], module_shapes(self._vae, decodes), where, torch.float32)
        channels, bins = self.latent_shape(audio_vae)
        self._mean, self._std = (getattr(self._vae, key).view(channels, 1, bins) for key in STATISTICS)
        self._vocoder = empty_vocoder(vocoder[0])
        filled(self._vocoder, vocoder[1], module_shapes(self._vocoder), where, torch.float32)
        if hasattr(self._vocoder, "resampler"):  # no file holds this filter
            empty = self._vocoder.resampler
            self._vocoder.resampler = type(empty)(empty.ratio, window_type="hann", persistent=False).to(where)
        self.sample_rate: int = self._vocoder.config.output_sampling_rate

    @staticmethod
    def latent_shape(audio_vae: Part) -> tuple[int, int]:
        """Channels and mel bins."""
        config, weights = audio_vae
        return config["latent_channels"], weights.shapes["latents_mean"][0] // config["latent_channels"]

    @staticmethod
    def footprint(audio_vae: Part, vocoder: Part, latents: int) -> Footprint:
        shapes = [*(shape for key, shape in audio_vae[1].shapes.items() if decodes(key)), *vocoder[1].shapes.values()]
        return Footprint(fixed=4 * sum(map(math.prod, shapes)), working=BYTES_A_LATENT * latents)

    @torch.no_grad()
    def __call__(self, latent: Tensor, seconds: float) -> Sound:
        """A normalised latent [C, L, bins] as stereo sound, cut or padded to the picture's length."""
        mel = self._vae.decode((latent.to(self._mean.device) * self._std + self._mean)[None]).sample
        return fitted(self._vocoder(mel)[0], round(seconds * self.sample_rate))
