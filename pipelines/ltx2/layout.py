"""Where LTX-2's tokens lie in time and space, and the rotary embeddings of those positions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...attention.qk_norm_rope import Rotary

FRAMES_A_LATENT = 8
PIXELS_A_CELL = 32
MELS_A_LATENT = 4
HOP, SAMPLE_RATE = 160, 16000  # of the mel frames
SECONDS, PIXELS = 20, 2048  # the positions that map to 1, as 0 does to -1
THETA = 10000.0


@dataclass(frozen=True)
class Ltx2Layout:
    """The two token sequences of a clip: video, by frame, then line, then column; and audio, by time."""

    grid: tuple[int, int, int]  # the video latent's T, h, w
    audio_tokens: int
    fps: float
    has_first_frame: bool = False

    @property
    def tokens(self) -> int:
        """The number of video tokens."""
        return math.prod(self.grid)

    @property
    def frame_tokens(self) -> int:
        return self.grid[1] * self.grid[2]

    def token_types(self) -> Tensor | None:
        """Each video token's type: 1 in a first frame that is held clean, else 0. None without such a frame."""
        return (torch.arange(self.tokens) < self.frame_tokens).int() if self.has_first_frame else None

    def video_positions(self) -> Tensor:
        """The centre of each video token, [tokens, 3] as time, y and x."""
        frames, *sides = self.grid
        seconds = _middles(_edges(frames, FRAMES_A_LATENT) / self.fps) / SECONDS
        pixels = (_middles(torch.arange(cells + 1.0) * PIXELS_A_CELL) / PIXELS for cells in sides)
        return torch.cartesian_prod(seconds, *pixels) * 2 - 1

    def audio_positions(self) -> Tensor:
        """The centre of each audio token in time, [tokens, 1]."""
        return _middles(_edges(self.audio_tokens, MELS_A_LATENT) * HOP / SAMPLE_RATE)[:, None] / SECONDS * 2 - 1

    def video_latent(self, video: Tensor) -> Tensor:
        """Video tokens [tokens, C] as a latent [C, T, h, w]."""
        return video.T.unflatten(1, self.grid).contiguous()


def rotary(positions: Tensor, width: int, device: torch.device) -> Rotary:
    """The rotary embedding of `positions` [tokens, axes] over `width` channels.

    Each frequency serves every axis in turn. The channel pairs left over come first, and do not rotate.
    """
    pairs, axes = width // 2, positions.shape[1]
    distinct = (THETA ** torch.linspace(0, 1, pairs // axes, dtype=torch.float64) * math.pi / 2).float()
    frequencies = torch.cat([torch.zeros(pairs % axes), distinct.repeat_interleave(axes)])
    return Rotary(positions.contiguous().to(device), frequencies.to(device))


def _edges(latents: int, stride: int) -> Tensor:
    """The boundaries of the latents, in frames. The encoders are causal, so the first latent spans one frame."""
    return (torch.arange(latents + 1.0) * stride + 1 - stride).clamp_min(0)


def _middles(edges: Tensor) -> Tensor:
    return (edges[:-1] + edges[1:]) / 2
