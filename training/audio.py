"""The audio VAE. Each tone has a fixed latent, which the encoder learns to give and the decoder to play."""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from . import world
from .fitting import Run, fit, restore, save

SIZES = {
    "encoder_dim": 4,
    "encoder_rates": (8, 10, 10),
    "latent_dim": 32,
    "num_attention_heads": 1,
    "decoder_dim": 48,
    "decoder_rates": (10, 10, 8),
    "decoder_kernel_sizes": (20, 20, 16),
    "resblock_kernel_sizes": (3,),
    "resblock_dilation_sizes": ((1,),),
}
CHANNELS, HOP, LATENTS = 32, 800, 16
LATENT_STD = 2.0


def codes() -> Tensor:
    """Each colour's audio latent [colours, CHANNELS]. They are orthogonal square waves."""
    return 1.0 - 2 * (torch.arange(CHANNELS) >> torch.arange(len(world.PITCHES))[:, None] & 1)


def load(run: Run) -> AutoencoderKLMiniMaxH3Audio:
    return restore(AutoencoderKLMiniMaxH3Audio, run.folder / "audio_vae", run.device)


@torch.no_grad()
def _new() -> AutoencoderKLMiniMaxH3Audio:
    vae = AutoencoderKLMiniMaxH3Audio(**SIZES, latents_mean=[0.0] * CHANNELS, latents_std=[LATENT_STD] * CHANNELS)
    vae.decoder.conv_post.weight_g.mul_(0.2)  # the output's clamp passes no gradient
    vae.logs_proj.weight.zero_()
    vae.logs_proj.bias.fill_(-6)
    return vae


def train(run: Run) -> None:
    vae, device = load(run) if run.resume else _new().to(run.device), run.device
    code, tones, one_each = codes().to(device), world.tones(HOP * LATENTS).to(device), torch.eye(4, device=device)

    def loss() -> dict[str, Tensor]:
        levels = (
            one_each[torch.arange(run.batch, device=device) % 4] * 1.2 * torch.rand(run.batch, 1, device=device).sqrt()
        )
        levels = levels + 0.05 * torch.randn_like(levels)
        waveform, latents = (levels @ tones)[:, None], (levels @ code)[..., None].expand(-1, -1, LATENTS)
        noise = 0.2 * torch.rand(run.batch, 1, 1, device=device) * torch.randn_like(latents)
        decoder_loss = F.mse_loss(vae.decode(latents + noise).sample, waveform) / waveform.square().mean()
        encoder_loss = F.mse_loss(vae.encode(waveform).latent_dist.mode(), latents) / latents.square().mean()
        return {
            "loss": decoder_loss.sqrt() + encoder_loss.sqrt(),
            "decoder dB": -10 * decoder_loss.log10(),
            "encoder dB": -10 * encoder_loss.log10(),
        }

    fit(run, vae, [loss])
    save(vae, run.folder / "audio_vae")
