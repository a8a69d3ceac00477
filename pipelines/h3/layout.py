"""The packed sequence, text | audio | video: its rows, their kinds and their positions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...attention.heads import Rope
from ...vae.config import BLOCK_LATENTS, FRAMES_A_LATENT
from .config import AUDIO_LATENTS_A_SECOND, FPS, PATCH, TransformerConfig

VIDEO, TEXT, AUDIO = range(3)  # a row's kind, in the order of AdaLN's weights
SPATIAL_SPAN = 32


@dataclass(frozen=True)
class Layout:
    text_rows: int
    audio_latents: int  # of each stereo channel
    grid: tuple[int, int, int]  # the video latent's T, h, w

    @property
    def prefix(self) -> int:
        """Rows before the video."""
        return self.text_rows + 2 * self.audio_latents

    @property
    def rows(self) -> int:
        return self.prefix + math.prod(self.grid) // PATCH**2

    def kinds(self) -> Tensor:
        counts = torch.tensor([self.text_rows, 2 * self.audio_latents, self.rows - self.prefix])
        return torch.tensor([TEXT, AUDIO, VIDEO], dtype=torch.int32).repeat_interleave(counts)

    def positions(self) -> Tensor:
        """[rows, 3] as (t, h, w). Time counts audio latents from the end of the text; space has a fixed area."""

        def count(n: int) -> Tensor:
            return torch.arange(n, dtype=torch.float64)

        def side(cells: int) -> Tensor:
            share = cells / math.sqrt(self.grid[1] * self.grid[2])
            return SPATIAL_SPAN * ((1 - share) / 2 + share * count(cells // PATCH) / (cells // PATCH))

        lengths = torch.where(count(self.grid[0]) % BLOCK_LATENTS == 0, 1, FRAMES_A_LATENT).double()
        times = self.text_rows + (lengths.cumsum(0) - lengths) * (AUDIO_LATENTS_A_SECOND / FPS)
        across, zero = side(self.grid[2]), count(1)
        text = torch.cartesian_prod(count(self.text_rows), zero, zero)
        # The two audio channels sit at the picture's left and right edges.
        audio = torch.cartesian_prod(across[[0, -1]], zero, self.text_rows + count(self.audio_latents)).flip(1)
        return torch.cat([text, audio, torch.cartesian_prod(times, side(self.grid[1]), across)])

    def rope(self, config: TransformerConfig, where: torch.device, dtype: torch.dtype) -> Rope:
        frequencies = 1 / config.rope_theta ** (torch.arange(config.rope_frequencies) / config.rope_frequencies)
        angles = self.positions().float().to(where)[..., None] * frequencies.to(where)
        return Rope.from_angles(angles.flatten(1), config.head_size, dtype)

    def video_rows(self, latent: Tensor) -> Tensor:
        t, h, w = self.grid
        patches = latent.view(-1, t, h // PATCH, PATCH, w // PATCH, PATCH)
        return patches.permute(1, 2, 4, 0, 3, 5).flatten(3).flatten(0, 2)

    def video_latent(self, rows: Tensor) -> Tensor:
        t, h, w = self.grid
        return rows.view(t, h // PATCH, w // PATCH, -1, PATCH, PATCH).permute(3, 0, 1, 4, 2, 5).reshape(-1, t, h, w)

    def audio_latent(self, rows: Tensor) -> Tensor:
        return rows.view(2, self.audio_latents, -1).mT.contiguous()
