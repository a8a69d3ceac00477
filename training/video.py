"""The video VAE: its decoder learns to draw sharp frames from latents that are a little blurred and noisy."""

import itertools

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor

from . import video_code, world
from .fitting import Run, fit, restore, save

DECODER = {"decoder_num_layers": 3, "decoder_num_attention_heads": 2, "decoder_ffn_mult": 3}
TILE_LATENTS, TILE_PIXELS = 7, 256
MARGIN = 0.05  # past black and full colour, where the final clamp hides small errors


class Clips:
    """Random shapes anywhere in a frame, with their latents."""

    def __init__(self, run: Run, width: int) -> None:
        self._batch, self._width, self._device = run.batch, width, run.device
        self._colours, self._headings, self._size, self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=run.device)
            for values in (
                [*world.COLOURS.values()],
                [*world.DIRECTIONS.values()],
                [width, world.HEIGHT],
                video_code.PIXEL_MEAN,
                video_code.PIXEL_STD,
            )
        )
        self._basis, self._times = (
            video_code.basis().to(run.device),
            video_code.frame_times(TILE_LATENTS).to(run.device),
        )

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """Spoilt latents, as the transformer leaves them; the shapes' depth; and their colours."""
        n, device = self._batch, self._device
        turn = torch.arange(n, device=device) + torch.randint(12, (), device=device)  # each batch has every kind
        rgb, velocity = self._colours[turn % 4], world.SPEED * self._headings[torch.randint(4, (n,), device=device)]
        start = torch.rand(n, 2, device=device) * self._size - 11 * velocity
        inside = world.depth(turn % 3, start, velocity, self._times, self._width)
        blur, gain, noise = torch.rand(3, n, 1, 1, 1, device=device)
        code = video_code.encode(world.cover(inside, world.EDGE + 10 * blur**3), self._basis)
        latents = video_code.coloured(code * (0.92 + 0.14 * gain[:, None]), rgb)
        return latents + 0.1 * noise[:, None] ** 2 * torch.randn_like(latents), inside, rgb

    def levels(self, pixels: Tensor) -> Tensor:
        """A decoder's output [n, 3, F, H, W] on the scale from 0 to 1."""
        return torch.addcmul(self._mean.view(3, 1, 1, 1), pixels, self._std.view(3, 1, 1, 1))


def pixel_loss(levels: Tensor, target: Tensor) -> dict[str, Tensor]:
    """The pixel loss, which forgives overshoot so that a head of 128 features can draw a sharp, clamped edge."""
    with torch.no_grad():
        hidden = ((levels < target) & (target <= -MARGIN)) | ((levels > target) & (target >= 1 + MARGIN))
        aim = torch.where(hidden, levels, target)
        error = F.mse_loss(levels[:, :, 3::8].clamp(0, 1), target[:, :, 3::8].clamp(0, 1))
    return {"loss": 30 * F.smooth_l1_loss(levels, aim, beta=0.3), "psnr": -10 * error.clamp_min(1e-9).log10()}


@torch.no_grad()
def _new() -> AutoencoderKLMiniMaxH3:
    vae = AutoencoderKLMiniMaxH3(**video_code.ENCODER, **DECODER, latents_std=(video_code.LATENT_STD,) * 24)
    decoder = vae.decoder
    torch.nn.init.dirac_(vae.post_quant_conv.weight).mul_(4)
    vae.post_quant_conv.bias.zero_()
    decoder.proj_in.bias.normal_(std=0.5)
    decoder.register_tokens.normal_()
    for block in decoder.transformer_blocks:
        block.scale1.fill_(0.5)
        block.scale2.fill_(1)
    # The head starts as each colour's smoothest patterns.
    orders = sorted(itertools.product(range(3), range(6), range(6)), key=lambda o: 5 * o[0] + o[1] ** 2 + o[2] ** 2)
    patterns = [
        torch.einsum("t,y,x->tyx", *map(video_code.cosine, order, (4, 16, 16))).flatten() / (1 + sum(order)) ** 1.5
        for order in orders[:42]
    ]
    decoder.proj_out.weight[:] = F.pad(torch.block_diag(*[2 * torch.stack(patterns, 1)] * 3), (0, 2))
    decoder.proj_out.bias.fill_(-4)
    return vae


def load(run: Run) -> AutoencoderKLMiniMaxH3:
    return restore(AutoencoderKLMiniMaxH3, run.folder / "vae", run.device)


def train(run: Run) -> None:
    vae = load(run).cpu() if run.resume else _new()
    video_code.set_encoder(vae)
    vae, clips = vae.to(run.device), Clips(run, TILE_PIXELS)

    def loss() -> dict[str, Tensor]:
        latents, inside, rgb = clips.draw()
        target = world.cover(inside)[:, None] * rgb[:, :, None, None, None]
        with run.autocast():
            pixels = vae.decoder(vae.post_quant_conv(latents))
        return pixel_loss(clips.levels(pixels), (1.001 + 2 * MARGIN) * target - MARGIN)

    fit(run, vae, [loss])
    save(vae, run.folder / "vae")
