"""The two noise schedules, the noise, and the samplers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..denoise import require_finite_step, resampled
from .config import H3Config
from .layout import H3Layout, NoiseLevels, patchify

Velocity = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]  # video rows, audio rows, step


@dataclass(frozen=True)
class H3Schedule:
    """Picture and sound share the steps, but each has its own shift. On the picture's clock, sound distorts."""

    steps: int
    video_shift: float
    audio_shift: float
    sampler: str = "euler"
    grid: tuple[float, ...] | None = None  # the levels before the shift, if uneven; resampled to fit `steps`

    def sigmas(self) -> tuple[Tensor, Tensor]:
        """Noise levels of the video and of the audio, from 1 down to 0."""
        base = resampled(self.grid, self.steps) if self.grid else torch.linspace(1, 0, self.steps + 1)
        video, audio = (shift * base / (1 + (shift - 1) * base) for shift in (self.video_shift, self.audio_shift))
        return video, audio

    def levels(self) -> list[NoiseLevels]:
        """The noise levels at which each step starts and ends."""
        video, audio = (sigmas.tolist() for sigmas in self.sigmas())
        return [NoiseLevels(video[n], audio[n], video[n + 1], audio[n + 1]) for n in range(self.steps)]


class _Track:
    """One stream's rows on their way down its own noise levels."""

    def __init__(self, rows: Tensor, sigmas: Tensor, multistep: bool) -> None:
        self.tokens = self.predicted = rows
        self._sigmas, self._multistep = sigmas.tolist(), multistep

    def advance(self, velocity: Tensor, step: int) -> None:
        sigma, following = self._sigmas[step : step + 2]
        earlier, self.predicted = self.predicted, self.tokens + sigma * velocity
        self.tokens = self.tokens + (sigma - following) * velocity
        if self._multistep and step and self._sigmas[step - 1] > sigma > following > 0:
            # RES (arXiv 2308.02157): Euler holds the prediction still, and this adds its slope in -log(sigma).
            last, length = math.log(self._sigmas[step - 1] / sigma), math.log(sigma / following)
            self.tokens += (math.expm1(-length) + length) / last * (self.predicted - earlier)


def draw_noise(generator: torch.Generator, layout: H3Layout, config: H3Config) -> tuple[Tensor, Tensor]:
    """Video and audio rows, in the order and shapes in which diffusers draws them from a CPU generator."""
    video = torch.randn(config.video_channels, *layout.grid, generator=generator)
    return patchify(video), torch.randn(2 * layout.audio_latents, config.audio_channels, generator=generator)


def denoise(
    velocity: Velocity, video: Tensor, audio: Tensor, schedule: H3Schedule, on_step: Callable[[int, Tensor], None]
) -> tuple[Tensor, Tensor]:
    """`on_step` is given the steps done, and the finished video rows as that step predicts them."""
    multistep = schedule.sampler == "res_multistep"
    picture, sound = (_Track(*start, multistep) for start in zip((video, audio), schedule.sigmas(), strict=True))
    for step in range(schedule.steps):
        for track, change in zip((picture, sound), velocity(picture.tokens, sound.tokens, step), strict=True):
            track.advance(change, step)
        require_finite_step(picture.tokens, sound.tokens, step + 1, schedule.steps)
        on_step(step + 1, picture.predicted)
    return picture.tokens, sound.tokens
