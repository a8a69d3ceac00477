"""Sound from one sample rate to another."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

ZERO_CROSSINGS, ROLLOFF = 6, 0.99  # the filter that H3's reference pipeline uses
BLOCK_SECONDS = 8


def resample(wave: Tensor, rate: int, new_rate: int) -> Tensor:
    """[channels, samples], through a sinc under a Hann window."""
    if rate == new_rate:
        return wave
    cutoff = ROLLOFF * min(new_rate / rate, 1)
    reach = math.ceil(ZERO_CROSSINGS / cutoff)
    places = torch.arange(-(-wave.shape[1] * new_rate // rate)) * rate  # in old samples, times the new rate
    before = places // new_rate
    fractions, phases = (places % new_rate).unique(return_inverse=True)
    padded, out = F.pad(wave, (reach, reach)), wave.new_zeros(len(wave), len(places))
    for tap in range(-reach, reach + 1):
        distance = (cutoff * (tap - fractions.double() / new_rate)).clamp(-ZERO_CROSSINGS, ZERO_CROSSINGS)
        weights = cutoff * distance.sinc() * (distance * math.pi / (2 * ZERO_CROSSINGS)).cos() ** 2
        out += padded[:, before + tap + reach] * weights.float()[phases]
    return out


def resampled_blocks(runs: Iterable[Tensor], rate: int, new_rate: int) -> Iterator[Tensor]:
    """What `resample` makes of the runs joined together, `BLOCK_SECONDS` at a time."""
    before = None
    for block, after in itertools.pairwise(itertools.chain(_blocks(runs, BLOCK_SECONDS * rate), [None])):
        assert block is not None
        # The filter sees a whole second on each side, since samples of both rates coincide at whole seconds.
        before = block.new_zeros(len(block), rate) if before is None else before
        wave = torch.cat([before, block] if after is None else [before, block, after[:, :rate]], 1)
        yield resample(wave, rate, new_rate)[:, new_rate : (1 + BLOCK_SECONDS) * new_rate]
        before = block[:, -rate:]


def _blocks(runs: Iterable[Tensor], samples: int) -> Iterator[Tensor]:
    held, count = [], 0
    for run in runs:
        held.append(run)
        count += run.shape[1]
        while count >= samples:
            joined = torch.cat(held, 1)
            yield joined[:, :samples]
            held, count = [joined[:, samples:]], count - samples
    if count:
        yield torch.cat(held, 1)
