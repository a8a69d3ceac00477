"""Sound from one sample rate to another."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

ZERO_CROSSINGS, ROLLOFF = 6, 0.99  # the filter that H3's reference pipeline uses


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
