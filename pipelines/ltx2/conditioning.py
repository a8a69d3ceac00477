"""A first frame to the clean latent frame of each stage. The VAE's encoder is called from diffusers."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...engine.numerics import require_finite
from ...engine.weights.checkpoint import Checkpoint
from ...engine.weights.diffusers_modules import empty_module, filled, module_shapes
from ...engine.weights.keymap import Component
from ..media.files import Media
from ..media.images import check_image, read_image
from ..media.inputs import Size, misfit
from ..request import MAX_SIDE

FEATURE_COPIES = 24  # of the encoder's first features: a convolution repeats the frame three times, then pads it


def statistics(vae: Checkpoint, device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each latent channel, shaped to normalise [C, T, h, w]."""
    mean, std = (vae.read(key, device).float().view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return mean, std


class FirstFrame:
    """The image that a clip starts from.

    Making one checks the file, so that bad input is found before weights load. Only `encode` holds its pixels.
    """

    def __init__(self, media: Media, canvases: Sequence[Size], vae: Component, crf: int, *, compat: bool) -> None:
        """There is a canvas for each stage. diffusers encodes only the first, and keeps its upsampled frame."""
        self._canvases = canvases[:1] if compat else canvases
        self._vae, self._crf, self._compat = vae, crf, compat
        self._path = media.path
        check_image(media.path)
        self.notices = [media.notice, misfit(media, canvases[-1], "stretched" if compat else "cropped")]

    def peak_bytes(self, dtype: torch.dtype) -> int:
        """About the most that `encode` holds on the device."""
        config, checkpoint = self._vae
        features = math.prod(self._canvases[-1]) // config.get("patch_size", 4) ** 2
        channels = checkpoint.shapes["encoder.conv_in.conv.weight"][0]
        return dtype.itemsize * (sum(map(math.prod, checkpoint.shapes.values())) + FEATURE_COPIES * channels * features)

    @torch.no_grad()
    def encode(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """A normalised latent [C, 1, h, w] on the CPU for each canvas."""
        image = read_image(self._path, math.prod(self._canvases[-1]))
        image.thumbnail((MAX_SIDE, MAX_SIDE))  # H.264 cannot hold the largest photos
        config, checkpoint = self._vae
        vae = empty_module("AutoencoderKLLTX2Video", config)
        vae = filled(vae, checkpoint, module_shapes(vae, lambda key: key.startswith("encoder.")), device, dtype)
        mean, std = statistics(checkpoint, device)
        image, latents = _compressed(image, self._crf), []
        for canvas in self._canvases:
            pixels = _pixels(image.resize(canvas, Image.Resampling.BILINEAR)) if self._compat else _cover(image, canvas)
            latent = vae.encode((pixels[:, :, None] / 127.5 - 1).to(device, dtype)).latent_dist.mode()[0].float()
            require_finite(latent, "the encode stage", "check the file of LTX-2's video VAE")
            latents.append(((latent - mean) / std).cpu())
        return latents


def _compressed(image: Image.Image, crf: int) -> Image.Image:
    """The image after H.264. The model knows first frames from videos, and leaves a spotless one standing still."""
    from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf

    return image if min(image.size) < 2 else Image.fromarray(apply_image_conditioning_crf(np.array(image), crf))


def _pixels(image: Image.Image) -> Tensor:
    """The image as floats [1, 3, H, W], from 0 to 255."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()


def _cover(image: Image.Image, canvas: Size) -> Tensor:
    """The image's pixels, scaled until they fill the canvas, and cropped about the centre."""
    scale = max(canvas[0] / image.width, canvas[1] / image.height)
    width, height = (math.ceil(side * scale) for side in image.size)
    left, top = (width - canvas[0]) // 2, (height - canvas[1]) // 2
    scaled = F.interpolate(_pixels(image), (height, width), mode="bilinear")
    return scaled[..., top : top + canvas[1], left : left + canvas[0]]
