"""Pictures and sound to normalised latents: the two VAEs' encoders, called from diffusers, in fp32."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine.borrowed import empty_module, filled, module_shapes
from ...engine.checkpoint import Checkpoint, Shapes, anything, require_shapes
from ...engine.numerics import require_finite
from ...engine.record import Progress
from ...vae.h3.config import BLOCK_FRAMES, BLOCK_LATENTS, DROPPED
from ...vae.h3.network import PIXEL_MEAN, PIXEL_STD
from ...vae.h3.tiling import TILE_PIXELS

SAMPLE_SEED = 42  # the same for every picture and request


def video_encoder_shapes(config: dict[str, Any]) -> Shapes:
    return _encoder_shapes(empty_module("AutoencoderKLMiniMaxH3", config))


def audio_encoder_shapes(config: dict[str, Any]) -> Shapes:
    return _encoder_shapes(empty_module("AutoencoderKLMiniMaxH3Audio", config))


class _Encoder:
    """Checked from its headers when it is made. Its weights are on the device only during a call."""

    _class: str
    _role: str

    def __init__(self, config: dict[str, Any], weights: Checkpoint) -> None:
        self._config, self._weights = config, weights
        self._template = empty_module(self._class, config)
        shapes = _encoder_shapes(self._template)
        require_shapes(weights, shapes, f"{self._role} with its encoder", spare=anything)
        self._parameters = sum(map(math.prod, shapes.values()))

    def _loaded(self, where: torch.device, **changes: Any) -> Any:
        model = empty_module(self._class, self._config | changes)
        return filled(model, self._weights, _encoder_shapes(model), where, torch.float32)

    def _normalised(self, latent: Tensor) -> Tensor:
        """Channels last."""
        require_finite(latent, "the encode stage", f"check the file of {self._role}")
        config = self._template.config
        return (latent - torch.tensor(config.latents_mean)) / torch.tensor(config.latents_std)


class VideoEncoder(_Encoder):
    _class, _role = "AutoencoderKLMiniMaxH3", "H3's video VAE"

    @staticmethod
    def latent_frames(frames: int) -> int:
        """A video is cut down to 17n+5 frames, but under 22 its last block is filled out instead."""
        if frames <= BLOCK_FRAMES:
            return min(frames, BLOCK_LATENTS - DROPPED)
        return max((frames - 5) // BLOCK_FRAMES, 1) * BLOCK_LATENTS + BLOCK_LATENTS - DROPPED

    def peak_bytes(self, frames: Tensor) -> int:
        """The weights, a few copies of one block's pixels, and several of one tile's first features."""
        count, height, width, _ = frames.shape
        tile = min(height, TILE_PIXELS) * min(width, TILE_PIXELS) * self._template.config.block_out_channels[0]
        return 4 * (self._parameters + (BLOCK_FRAMES if count > 1 else 1) * (6 * height * width + 6 * tile))

    @torch.no_grad()
    def __call__(self, videos: list[Tensor], where: torch.device, progress: Progress) -> list[Tensor]:
        """Each uint8 [F, H, W, 3] as [C, T, h, w] on the CPU."""
        from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

        model = self._loaded(where, token_drop=0)  # it is given one block at a time, so that memory stays flat
        mean, std = (torch.tensor(values, device=where) for values in (PIXEL_MEAN, PIXEL_STD))

        def moments(frames: Tensor) -> Tensor:
            pixels = (frames.to(where) / 255 - mean) / std
            return model.encode(pixels.permute(3, 0, 1, 2)[None]).latent_dist.parameters.cpu()

        latents = []
        for frames in videos:
            count = self.latent_frames(len(frames))
            numbers = torch.arange(math.ceil(count / BLOCK_LATENTS) * BLOCK_FRAMES if count > 1 else 1)
            blocks = []
            for block in numbers.clamp(max=len(frames) - 1).split(BLOCK_FRAMES):
                blocks.append(moments(frames[block]))
                progress("encode", len(blocks), math.ceil(count / BLOCK_LATENTS))
            posterior = DiagonalGaussianDistribution(torch.cat(blocks, 2)[:, :, :count])
            sample = posterior.sample(torch.Generator().manual_seed(SAMPLE_SEED))[0].half().float()
            latents.append(self._normalised(sample.movedim(0, -1)).movedim(-1, 0))
        return latents


class AudioEncoder(_Encoder):
    _class, _role = "AutoencoderKLMiniMaxH3Audio", "H3's audio VAE"

    @property
    def sample_rate(self) -> int:
        return self._template.config.sampling_rate

    def latents(self, samples: int) -> int:
        return math.ceil(samples / self._template.hop_length)

    def peak_bytes(self, sound: Tensor) -> int:
        """The weights twice, for their norm, and several copies of the first features."""
        return 4 * (2 * self._parameters + 4 * sound.numel() * self._template.config.encoder_dim)

    @torch.no_grad()
    def __call__(self, sounds: list[Tensor], where: torch.device) -> list[Tensor]:
        """Each [2, samples] as rows [2A, C] on the CPU."""
        model = self._loaded(where)
        means = (model.encode(sound.to(where)[:, None]).latent_dist.mode().cpu() for sound in sounds)
        return [self._normalised(mean.mT).flatten(0, 1) for mean in means]


def _encoder_shapes(model: Any) -> Shapes:
    return module_shapes(model, lambda key: not key.startswith(("dec", "post_quant")))
