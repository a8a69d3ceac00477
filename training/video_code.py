"""What a video latent means, and the weights with which H3's encoder computes it.

A cell of 4 frames and 16x16 pixels holds, for each of red, green and blue, seven low cosine coefficients and how its
mean changes. The code is linear and known in advance, so the decoder and the transformer can be trained at once.
"""

import math

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor

PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ENCODER = {
    "block_out_channels": (3, 6, 15, 26),
    "spatial_downsample_factors": (2, 2, 2, 2),
    "temporal_downsample_factors": (1, 2, 2, 1),
    "layers_per_block": 1,
    "norm_num_groups": 1,
}
LATENT_STD = 0.6
_GAIN = 2.0
_ORDERS = (0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (2, 2)
# Weights of a cell's frames. A block's first latent sees three black frames and one real one, which these read as a
# still image; a plain mean would give it a quarter of the brightness.
_STILL, _CHANGE = (0.75, 0.0, -0.75, 1.0), (-2.0, 0.0, 2.0, 0.0)


def cosine(order: int, length: int) -> Tensor:
    """A cosine basis vector with a mean square of 1."""
    return torch.cos(math.pi * order * (torch.arange(length) + 0.5) / length) * (2**0.5 if order else 1)


def _patterns() -> Tensor:
    """The seven spatial patterns [7, 4, 4], over a cell's boxes of 4x4 pixels."""
    return torch.stack([torch.outer(cosine(y, 4), cosine(x, 4)) for y, x in _ORDERS]) * _GAIN / 16


def basis() -> Tensor:
    """The code's basis for one colour: [8, frames, 4, 4]."""
    patterns, still, change = _patterns()[:, None], *torch.tensor([_STILL, _CHANGE])[..., None, None]
    return torch.cat([patterns * still, patterns[:1] * change])


def frame_times(latents: int) -> Tensor:
    """The clip's frame for each of the decoder's four outputs a latent. A block's three dropped ones are its first."""
    index = torch.arange(4 * latents)
    return 17 * (index // 20) + (index % 20 - 3).clamp_min(0)


def encode(cover: Tensor, basis: Tensor) -> Tensor:
    """One colour's frames [n, 4T, H, W] at `frame_times`, as [n, 8, T, h, w]."""
    boxes = F.avg_pool2d(cover, 4).unflatten(3, (-1, 4)).unflatten(2, (-1, 4)).unflatten(1, (-1, 4))
    return torch.einsum("ntfhywx,kfyx->nkthw", boxes, basis)


def coloured(code: Tensor, rgb: Tensor) -> Tensor:
    """One colour's code [n, 8, T, h, w] and its RGB [n, 3], as the VAE's latent [n, 24, T, h, w]."""
    return (rgb[:, :, None, None, None, None] * code[:, None]).flatten(1, 2)


@torch.no_grad()
def set_encoder(vae: AutoencoderKLMiniMaxH3) -> None:
    """Make the encoder compute the code: its residual branches are zero, and its strided convolutions pool."""
    encoder, rgb = vae.encoder, torch.arange(3)
    for parameter in (*encoder.parameters(), *vae.quant_conv.parameters()):
        parameter.zero_().requires_grad_(False)
    encoder.conv_in.weight[rgb, rgb, 2, 1, 1] = torch.tensor(PIXEL_STD)
    encoder.conv_in.bias[:] = torch.tensor(PIXEL_MEAN)
    for block in encoder.down_blocks[1:]:
        torch.nn.init.dirac_(block.resnets[0].conv_shortcut.weight)

    # Kernels are [out, in, time, y, x]. Tap 2 in time is the present, and taps 0 and 1 in space are a stride's pixels.
    first, second, third, fourth = (block.downsamplers[0].conv for block in encoder.down_blocks)
    first.weight[rgb, rgb, 2, :2, :2] = 1 / 4
    still, change, patterns = torch.tensor(_STILL), torch.tensor(_CHANGE), _patterns()
    for c in range(3):
        for parity in range(2):
            second.weight[3 * parity + c, c, 1 + parity, :2, :2] = 1 / 4
            third.weight[12 + c, 3 * parity + c, 1:, :2, :2] = change[parity::2, None, None] / 4
            for box in range(4):
                third.weight[4 * c + box, 3 * parity + c, 1:, box // 2, box % 2] = still[parity::2]
        for box in range(4):
            fourth.weight[8 * c : 8 * c + 7, 4 * c + box, 2, :2, :2] = patterns[:, box // 2 :: 2, box % 2 :: 2]
        fourth.weight[8 * c + 7, 12 + c, 2, :2, :2] = _GAIN / 4

    # Two large channels hold the last norm's mean and variance still, and an offset keeps SiLU on its straight part.
    ballast, offset, code = 256.0, 12.0, torch.arange(24)
    fourth.weight[24:] = -fourth.weight[:24].sum(0) / 2
    fourth.bias[24:] = torch.tensor([ballast, -ballast])
    encoder.norm_out.weight[:24] = ballast * math.sqrt(2 / 26)
    encoder.norm_out.bias[:24] = offset
    encoder.conv_out.weight[code, code, 2, 1, 1] = 1
    encoder.conv_out.bias[:] = -offset  # the second half is the log variance
    torch.nn.init.dirac_(vae.quant_conv.weight)
