"""H3's audio decoder, called from diffusers. Always fp32: in bf16 it comes out about 20 dB too quiet."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.checkpoint import Checkpoint, Shapes, require_shapes
from ..engine.device import Device
from ..engine.numerics import require_finite

Sound = NDArray[np.float32]  # [channels, samples], within [-1, 1]


def audio_shapes(config: dict[str, Any]) -> Shapes:
    """The tensors that decoding needs."""
    return _decoder_shapes(_empty_model(config))


def check_audio_weights(config: dict[str, Any], weights: Checkpoint) -> None:
    if not len(config["latents_mean"]) == len(config["latents_std"]) == config["latent_channels"]:
        raise ValueError("the latent statistics do not match the channels")
    require_shapes(weights, audio_shapes(config), "H3's audio VAE in the diffusers layout", others_allowed=True)


class AudioDecoder:
    def __init__(self, config: dict[str, Any], weights: Checkpoint, device: Device) -> None:
        self._model = _empty_model(config)
        state = {key: weights.read(key, device.where).float() for key in _decoder_shapes(self._model)}
        self._model.load_state_dict(state, strict=False, assign=True)
        self._mean, self._std = (
            torch.tensor(config[name], device=device.where)[:, None] for name in ("latents_mean", "latents_std")
        )
        self.sample_rate: int = self._model.config.sampling_rate

    @torch.no_grad()
    def __call__(self, latent: Tensor, seconds: float) -> Sound:
        """A normalised latent [2, C, A] as stereo sound, cut or padded to the picture's length."""
        wave = self._model.decode(latent.to(self._mean.device) * self._std + self._mean).sample[:, 0]
        require_finite(wave, "the decode stage (sound)", "check the audio VAE's file")
        missing = round(seconds * self.sample_rate) - wave.shape[1]
        return torch.nn.functional.pad(wave, (0, missing)).clamp(-1, 1).cpu().numpy()


def _decoder_shapes(model: Any) -> Shapes:
    return {key: tuple(x.shape) for key, x in model.state_dict().items() if key.startswith("dec")}


def _empty_model(config: dict[str, Any]) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its weight norm is torch's older kind
        from diffusers import AutoencoderKLMiniMaxH3Audio

        with torch.device("meta"):
            return AutoencoderKLMiniMaxH3Audio.from_config(config).eval()
