"""The packed sequence, text | conditions | audio | video: its rows, their kinds and their positions."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...attention.call import Rope
from ...vae.h3.config import BLOCK_LATENTS, FRAMES_A_LATENT, frame_count
from .config import AUDIO_LATENTS_A_SECOND, FPS, PATCH, H3Config

Grid = tuple[int, int, int]  # a video latent's T, h, w

VIDEO, TEXT, AUDIO, COND_VIDEO, COND_AUDIO = range(5)  # a row's kind; the given ones are conditions
MODALITIES = (VIDEO, TEXT, AUDIO, VIDEO, AUDIO)  # by kind: its third of AdaLN's weights
COND_VIDEO_TIME = 0.999  # given pictures keep a trace of noise; given sound has none
SPATIAL_SPAN = 32
TICKS_A_FRAME = AUDIO_LATENTS_A_SECOND / FPS  # positions in time count audio latents


def clocks(video: Tensor, audio: Tensor) -> Tensor:
    """[steps, kinds]: the time that each kind of row sees, from the times [steps] of the two streams."""
    return torch.stack([video, video, audio, video.clamp(min=COND_VIDEO_TIME), torch.ones_like(audio)], 1)


def patchify(latent: Tensor) -> Tensor:
    """A video latent [C, T, h, w] as rows."""
    patches = latent.unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
    return patches.permute(1, 2, 4, 0, 3, 5).flatten(3).flatten(0, 2)


@dataclass(frozen=True)
class Span:
    """Sound rows and then picture rows that start at one time: a condition, or the clip itself."""

    audio_latents: int = 0  # of each stereo channel
    grid: Grid | None = None
    keyframe: Literal["first", "last"] | None = None

    @property
    def counts(self) -> tuple[int, int]:
        """Rows of sound, and of picture."""
        return 2 * self.audio_latents, math.prod(self.grid) // PATCH**2 if self.grid else 0

    @property
    def ticks(self) -> float:
        """How far it pushes what follows it. A keyframe lies within the clip, and a still takes one tick."""
        if self.keyframe:
            return 0
        frames = frame_count(self.grid[0]) if self.grid else 0
        return 1 if frames == 1 else max(self.audio_latents, frames * TICKS_A_FRAME)

    def positions(self, start: float, clip: Grid) -> Tensor:
        latents, *cells = self.grid or (0, *clip[1:])
        down, across = (_side(side, math.prod(cells)) for side in cells)
        if self.keyframe == "last":
            start += (frame_count(clip[0]) - 1) * TICKS_A_FRAME
        lengths = torch.where(_count(latents) % BLOCK_LATENTS == 0, 1, FRAMES_A_LATENT).double()
        times = start + (lengths.cumsum(0) - lengths) * TICKS_A_FRAME
        # The two audio channels sit at the picture's left and right edges.
        audio = torch.cartesian_prod(across[[0, -1]], _count(1), start + _count(self.audio_latents)).flip(1)
        return torch.cat([audio, torch.cartesian_prod(times, down, across)])


@dataclass(frozen=True)
class H3Layout:
    text_tokens: int
    audio_latents: int  # of each stereo channel
    grid: Grid
    conditions: tuple[Span, ...] = ()
    vision_spans: tuple[range, ...] = ()  # text rows that hold what the vision tower saw, and so count as video

    @property
    def audio_start(self) -> int:
        """Rows before the clip's sound: those that no step changes."""
        return self.text_tokens + sum(sum(span.counts) for span in self.conditions)

    @property
    def prefix(self) -> int:
        """Rows before the clip's video."""
        return self.audio_start + 2 * self.audio_latents

    @property
    def tokens(self) -> int:
        return self.prefix + math.prod(self.grid) // PATCH**2

    @property
    def type_count(self) -> int:
        """The kinds from here on do not occur, and need no AdaLN table."""
        if any(span.audio_latents for span in self.conditions):
            return COND_AUDIO + 1
        return (COND_VIDEO if self.conditions else AUDIO) + 1

    def token_types(self) -> Tensor:
        token_types = [TEXT, *(COND_AUDIO, COND_VIDEO) * len(self.conditions), AUDIO, VIDEO]
        counts = [self.text_tokens, *(count for span in self._spans for count in span.counts)]
        by_row = torch.tensor(token_types, dtype=torch.int32).repeat_interleave(torch.tensor(counts))
        for rows in self.vision_spans:
            by_row[rows.start : rows.stop] = VIDEO
        return by_row

    def positions(self) -> Tensor:
        """[rows, 3] as (t, h, w). Time runs through the text, each reference and the clip; space has a fixed area."""
        parts, start = [torch.cartesian_prod(_count(self.text_tokens), _count(1), _count(1))], float(self.text_tokens)
        for span in self._spans:
            parts.append(span.positions(start, self.grid))
            start += span.ticks
        return torch.cat(parts)

    def rope(self, config: H3Config, device: torch.device, dtype: torch.dtype) -> Rope:
        frequencies = 1 / config.rope_theta ** (torch.arange(config.rope_frequencies) / config.rope_frequencies)
        angles = self.positions().float().to(device)[..., None] * frequencies.to(device)
        return Rope.from_angles(angles.flatten(1), config.head_size, dtype)

    def video_latent(self, rows: Tensor) -> Tensor:
        t, h, w = self.grid
        return rows.view(t, h // PATCH, w // PATCH, -1, PATCH, PATCH).permute(3, 0, 1, 4, 2, 5).reshape(-1, t, h, w)

    def audio_latent(self, rows: Tensor) -> Tensor:
        return rows.view(2, self.audio_latents, -1).mT.contiguous()

    @property
    def _spans(self) -> tuple[Span, ...]:
        return *self.conditions, Span(self.audio_latents, self.grid)


def _count(n: int) -> Tensor:
    return torch.arange(n, dtype=torch.float64)


def _side(cells: int, area: int) -> Tensor:
    share = cells / math.sqrt(area)
    return SPATIAL_SPAN * ((1 - share) / 2 + share * _count(cells // PATCH) / (cells // PATCH))
