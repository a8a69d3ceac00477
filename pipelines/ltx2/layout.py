"""Where LTX-2's rows lie in time and space, and the rotations that tell the transformer so."""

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
    """Video rows go by frame, then line, then column. Audio rows are a sequence of their own."""

    grid: tuple[int, int, int]
    audio_tokens: int
    fps: float
    has_first_frame: bool = False

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def frame_tokens(self) -> int:
        return self.grid[1] * self.grid[2]

    def token_types(self) -> Tensor | None:
        """1 for the given rows, if there are any."""
        return (torch.arange(self.tokens) < self.frame_tokens).int() if self.has_first_frame else None

    def video_positions(self) -> Tensor:
        """[rows, 3]: time, y and x."""
        frames, *sides = self.grid
        seconds = _middles(_edges(frames, FRAMES_A_LATENT) / self.fps) / SECONDS
        pixels = (_middles(torch.arange(cells + 1.0) * PIXELS_A_CELL) / PIXELS for cells in sides)
        return torch.cartesian_prod(seconds, *pixels) * 2 - 1

    def audio_positions(self) -> Tensor:
        """[rows, 1]."""
        return _middles(_edges(self.audio_tokens, MELS_A_LATENT) * HOP / SAMPLE_RATE)[:, None] / SECONDS * 2 - 1


def rotary(positions: Tensor, width: int, device: torch.device) -> Rotary:
    """Each frequency serves every axis in turn. The pairs left over come first, and do not turn."""
    pairs, axes = width // 2, positions.shape[1]
    distinct = (THETA ** torch.linspace(0, 1, pairs // axes, dtype=torch.float64) * math.pi / 2).float()
    frequencies = torch.cat([torch.zeros(pairs % axes), distinct.repeat_interleave(axes)])
    return Rotary(positions.contiguous().to(device), frequencies.to(device))


def _edges(latents: int, stride: int) -> Tensor:
    """In frames. The encoders are causal, so the first latent spans only one."""
    return (torch.arange(latents + 1.0) * stride + 1 - stride).clamp_min(0)


def _middles(edges: Tensor) -> Tensor:
    return (edges[:-1] + edges[1:]) / 2
