"""Noise, guidance, and the steps from one noise level to the next."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

RESCALE = 0.7  # how far a guided prediction's spread is pulled back to the plain one's
ANCESTRAL_SEED = 10_000  # added to the request's


class Streams(NamedTuple):
    """Rows [N, C] of the picture, by frame, row and column, and rows [L, C] of the sound."""

    video: Tensor
    audio: Tensor


class Guidance(NamedTuple):
    """A pass that is worse than the plain one in some way, and how hard each stream is pushed away from it."""

    video_weight: float
    audio_weight: float
    negative: bool = False  # it reads the negative prompt
    perturbed: tuple[int, ...] = ()  # these blocks skip their self-attention
    isolated: bool = False  # picture and sound do not attend to each other


@dataclass(frozen=True)
class Ltx2Schedule:
    sigmas: tuple[float, ...]  # the last is 0
    guides: tuple[Guidance, ...] = ()
    ancestral: bool = False

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1


Velocities = Callable[[Streams, float, int], Sequence[tuple[Tensor, Tensor]]]  # of the plain pass, then of each guide


def sample(
    velocities: Velocities, start: Streams, schedule: Ltx2Schedule, seed: int, given: int, *, compat: bool
) -> Iterator[tuple[Streams, Tensor]]:
    """After each step: the rows, and the finished picture as it predicts it. The first `given` video rows are clean."""
    generator = torch.Generator().manual_seed((seed + ANCESTRAL_SEED) % 2**64) if schedule.ancestral else None
    rows, guides = start, schedule.guides
    for step, (sigma, following) in enumerate(pairwise(schedule.sigmas)):
        passes = velocities(rows, sigma, step)
        pictures, sounds = [rows.video - sigma * v for v, _ in passes], [rows.audio - sigma * v for _, v in passes]
        if not compat:  # diffusers lets its guesses at the given rows count in the rescaling
            for picture in pictures:
                picture[:given] = start.video[:given]
        picture = _guided(pictures, [guide.video_weight for guide in guides])
        sound = _guided(sounds, [guide.audio_weight for guide in guides])
        rows = Streams(
            _advanced(rows.video, picture, sigma, following, generator),
            _advanced(rows.audio, sound, sigma, following, generator),
        )
        rows.video[:given] = picture[:given] = start.video[:given]
        yield rows, picture


def _guided(predictions: list[Tensor], weights: list[float]) -> Tensor:
    plain, *worse = predictions
    if not worse:
        return plain
    pushed = plain + sum(weight * (plain - other) for weight, other in zip(weights, worse, strict=True))
    return pushed * (RESCALE * plain.std() / pushed.std() + 1 - RESCALE)


def _advanced(x: Tensor, clean: Tensor, sigma: float, following: float, generator: torch.Generator | None) -> Tensor:
    """Euler's step. With a generator it is ancestral: it overshoots, and fresh noise brings it back."""
    if generator is None or following == 0:
        return torch.lerp(clean, x, following / sigma)
    lower = following**2 / sigma
    kept = (1 - following) / (1 - lower)
    fresh = math.sqrt(following**2 - (kept * lower) ** 2) * torch.randn(x.shape, generator=generator)
    return kept * torch.lerp(clean, x, lower / sigma) + fresh.to(x.device)
