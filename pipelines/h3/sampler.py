"""The two noise schedules, the noise, and Euler's method."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...engine.numerics import require_finite
from .config import TransformerConfig
from .layout import AUDIO, TEXT, VIDEO, Layout

Velocity = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]  # video rows, audio rows, step


@dataclass(frozen=True)
class Schedule:
    """Picture and sound share the steps, but each has its own shift. On the picture's clock, sound distorts."""

    steps: int
    video_shift: float
    audio_shift: float

    def sigmas(self) -> tuple[Tensor, Tensor]:
        """Noise levels of the video and of the audio, from 1 down to 0."""
        base = torch.linspace(1, 0, self.steps + 1)
        video, audio = (shift * base / (1 + (shift - 1) * base) for shift in (self.video_shift, self.audio_shift))
        return video, audio

    def times(self) -> Tensor:
        """[steps, kinds]. The model's time runs the other way, from 0 at pure noise."""
        video, audio = self.sigmas()
        by_kind = {VIDEO: video, TEXT: video, AUDIO: audio}
        return 1 - torch.stack([by_kind[kind] for kind in sorted(by_kind)], 1)[:-1]


def draw_noise(seed: int, layout: Layout, config: TransformerConfig) -> tuple[Tensor, Tensor]:
    """Video and audio rows, in the order and shapes in which diffusers draws them from a CPU generator."""
    generator = torch.Generator().manual_seed(seed)
    video = torch.randn(config.video_channels, *layout.grid, generator=generator)
    return layout.video_rows(video), torch.randn(2 * layout.audio_latents, config.audio_channels, generator=generator)


def denoise(
    velocity: Velocity, video: Tensor, audio: Tensor, schedule: Schedule, on_step: Callable[[int, Tensor], None]
) -> tuple[Tensor, Tensor]:
    """`on_step` is given the steps done, and the finished video rows as that step predicts them."""
    video_sigmas, audio_sigmas = (sigmas.tolist() for sigmas in schedule.sigmas())
    for step in range(schedule.steps):
        video_velocity, audio_velocity = velocity(video, audio, step)
        video = video + (video_sigmas[step] - video_sigmas[step + 1]) * video_velocity
        audio = audio + (audio_sigmas[step] - audio_sigmas[step + 1]) * audio_velocity
        for name, rows in (("picture", video), ("sound", audio)):
            require_finite(
                rows,
                f"the denoise stage at step {step + 1} of {schedule.steps} ({name})",
                "check the transformer's files, or try --precision bf16 --attention dense",
            )
        on_step(step + 1, video + video_sigmas[step + 1] * video_velocity)
    return video, audio
