"""Scores a trained folder on every scene with diffusers' own forward passes, and draws a contact sheet beside it."""

from collections import Counter
from itertools import pairwise

import torch
import torch.nn.functional as F
from diffusers import MiniMaxH3Transformer3DModel
from PIL import Image
from torch import Tensor

from . import audio, text, transformer, video, video_code, world
from .fitting import Run
from .reading import read
from .transformer import ACROSS, AUDIO_SHIFT, DOWN, PATCH, Layout


@torch.no_grad()
def sample(
    model: MiniMaxH3Transformer3DModel, words: Tensor, latents: int, steps: int, shift: float, seed: int
) -> tuple[Tensor, Tensor]:
    """Normalised video [n, 24, T, h, w] and audio [n, 2, 32, A]. The first clip's noise is H3's for that seed."""
    n, generator = len(words), torch.Generator().manual_seed(seed)
    layout = Layout(words.shape[1], latents, model.device)
    video_x = torch.randn(n, PATCH // 4, latents, DOWN, 2, ACROSS, 2, generator=generator)
    video_x = video_x.permute(0, 2, 3, 5, 1, 4, 6).reshape(n, -1, PATCH).to(model.device)
    audio_x = torch.randn(n, 2 * layout.audio_latents, audio.CHANNELS, generator=generator).to(model.device)
    base, shifts = torch.linspace(1, 0, steps + 1)[:, None], torch.tensor([shift, AUDIO_SHIFT])
    for now, following in pairwise((shifts * base / (1 + (shifts - 1) * base)).to(model.device)):
        out = model(video_x, audio_x, words.to(model.device), 1 - now, **layout.arguments)
        video_x += (now - following)[0] * out.sample
        audio_x += (now - following)[1] * out.audio_sample
    video_x = video_x.view(n, latents, DOWN, ACROSS, -1, 2, 2).permute(0, 4, 1, 2, 5, 3, 6)
    return video_x.flatten(5, 6).flatten(3, 4), audio_x.unflatten(1, (2, -1)).mT


@torch.no_grad()
def check(run: Run, shift: float) -> None:
    model, vae, audio_vae = transformer.load(run), video.load(run), audio.load(run)
    scenes = world.SCENES[: run.batch]
    words = text.Encoder(run.folder)([scene.prompt for scene in scenes])
    mean, std = (torch.tensor(x, device=run.device) for x in (video_code.PIXEL_MEAN, video_code.PIXEL_STD))
    right, cells = Counter[str](), []
    for scene, video_x, audio_x in zip(scenes, *sample(model, words, 22, run.steps, shift, seed=0), strict=True):
        pixels = vae.decode(video_x[None] * video_code.LATENT_STD).sample[0].movedim(0, 3)
        frames = (255 * (pixels * std + mean).clamp(0, 1)).round().byte()
        reading = read(frames, audio_vae.decode(audio_x * audio.LATENT_STD).sample[:, 0])
        wanted = *scene, world.PITCHES[scene.colour]
        right.update({name: int(x == y) for name, x, y in zip(reading._fields, reading, wanted, strict=True)})
        right.update({"all": int(reading.follows(scene)), "held out": int(scene.held_out and reading.follows(scene))})
        cells.append(torch.maximum(frames[1] // 2, frames[-2]))  # the start, dimmed, under the end
    run.log(f"{run.steps} steps, shift {shift:g}: of {len(scenes)} scenes {dict(right)}")
    rows = F.pad(torch.stack(cells), (0, 0, 0, 1, 0, 1, 0, -len(cells) % 6), value=90).unflatten(0, (-1, 6))
    sheet = rows.transpose(1, 2).flatten(2, 3).flatten(0, 1)
    Image.fromarray(sheet.cpu().numpy()).save(run.folder.with_name(f"{run.folder.name}.png"))
