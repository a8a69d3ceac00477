"""How far apart two sounds, or two tensors, are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .metrics import Array, psnr

SILENCE = -120.0  # dB of full scale; stands for minus infinity
SPECTRUM = 1024  # samples in one window of a spectrogram
SPECTRUM_FLOOR = -80.0  # dB under the loudest bin; quieter bins count as equal


@dataclass(frozen=True)
class SoundDifference:
    identical: bool
    level: float  # RMS, in dB of full scale
    reference_level: float
    level_change: float
    correlation: float
    spectral_distance: float  # dB
    psnr: float


@dataclass(frozen=True)
class TensorDifference:
    relative_error: float
    correlation: float
    largest_error: float
    psnr: float  # against the span of the expected values


def compare_sounds(actual: Array, expected: Array) -> SoundDifference:
    """Both are [channels, samples], with full scale at 1."""
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    level, reference = (10 * math.log10(max(np.square(x).mean(), 10 ** (SILENCE / 10))) for x in (a, b))
    return SoundDifference(
        np.array_equal(a, b),
        level,
        reference,
        level - reference,
        _correlation(a, b),
        _spectral_distance(a, b),
        psnr(np.square(a - b).mean(), span=2),
    )


def compare_tensors(actual: Array, expected: Array) -> TensorDifference:
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    error = np.linalg.norm(a - b) / (np.linalg.norm(b) or np.linalg.norm(a) or 1)
    decibels = psnr(np.square(a - b).mean(), np.ptp(b) or 1)
    return TensorDifference(float(error), _correlation(a, b), float(np.abs(a - b).max()), decibels)


def _spectral_distance(a: Array, b: Array) -> float:
    """The RMS over frequency, then the mean over time."""
    loudest = max(run.max() for sound in (a, b) for run in _spectrogram(sound))
    floor = max(loudest * 10 ** (SPECTRUM_FLOOR / 20), 1e-30)
    distances = [
        np.sqrt(np.square(20 * np.log10(x.clip(floor) / y.clip(floor))).mean(-1))
        for x, y in zip(_spectrogram(a), _spectrogram(b), strict=True)
    ]
    return float(np.concatenate(distances, axis=1).mean())


def _spectrogram(sound: Array) -> Iterator[Array]:
    """Magnitudes [channels, windows, bins], a run of windows at a time."""
    padded = np.pad(sound, ((0, 0), (0, -sound.shape[1] % SPECTRUM)))
    windows = sliding_window_view(padded, SPECTRUM, axis=1)[:, :: SPECTRUM // 2]
    for start in range(0, windows.shape[1], 256):
        yield np.abs(np.fft.rfft(windows[:, start : start + 256] * np.hanning(SPECTRUM)))


def _correlation(a: Array, b: Array) -> float:
    """Pearson's. A constant correlates with itself alone."""
    if np.array_equal(a, b):
        return 1.0
    a, b = a - a.mean(), b - b.mean()
    return float(np.clip(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1), -1, 1))
