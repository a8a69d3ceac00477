"""How far apart two sounds, or two tensors, are."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .metrics import Array, psnr

SILENCE = -120.0  # dB of full scale; stands for minus infinity
SPECTRUM = 1024  # samples in one window of a spectrogram
SPECTRUM_FLOOR = -80.0  # dB under the loudest bin; quieter bins count as equal


@dataclass(frozen=True)
class AudioDifference:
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


def compare_audio(actual: Array, expected: Array) -> AudioDifference:
    """Both are [channels, samples], with full scale at 1."""
    return compare_audio_blocks(lambda: [(actual, expected)])


def compare_audio_blocks(read: Callable[[], Iterable[tuple[Array, Array]]]) -> AudioDifference:
    """For sounds of any length: `read` gives both, a pair of equally long blocks at a time, and is called thrice."""

    def blocks() -> Iterator[Array]:
        return (np.stack(pair, dtype=np.float64) for pair in read())

    count, sums, squares, error, identical = 0, np.zeros(2), np.zeros(2), 0.0, True
    products = np.zeros((2, 2))  # about the first samples, so that a constant gives exact zeros
    origin = None
    for block in blocks():
        values = block.reshape(2, -1)
        origin = values[:, :1].copy() if origin is None else origin
        shifted = values - origin
        count += values.shape[1]
        sums += shifted.sum(1)
        products += shifted @ shifted.T
        squares += np.square(values).sum(1)
        error += np.square(values[0] - values[1]).sum()
        identical &= np.array_equal(*values)
    level, reference = (10 * math.log10(max(x / count, 10 ** (SILENCE / 10))) for x in squares)
    covariance = products - np.outer(sums, sums) / count
    spread = math.sqrt(max(covariance[0, 0] * covariance[1, 1], 0))
    correlation = 1.0 if identical else float(np.clip(covariance[0, 1] / (spread or 1), -1, 1))
    distance = 0.0 if identical else _spectral_distance(blocks)
    return AudioDifference(
        identical, level, reference, level - reference, correlation, distance, psnr(error / count, span=2)
    )


def compare_tensors(actual: Array, expected: Array) -> TensorDifference:
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    error = np.linalg.norm(a - b) / (np.linalg.norm(b) or np.linalg.norm(a) or 1)
    decibels = psnr(np.square(a - b).mean(), np.ptp(b) or 1)
    return TensorDifference(float(error), _correlation(a, b), float(np.abs(a - b).max()), decibels)


def _spectral_distance(blocks: Callable[[], Iterator[Array]]) -> float:
    """The RMS over frequency, then the mean over time. A block is [2 sounds, channels, samples]."""
    loudest = max(run.max() for run in _spectrogram(blocks()))
    floor, total, count = max(loudest * 10 ** (SPECTRUM_FLOOR / 20), 1e-30), 0.0, 0
    for x, y in _spectrogram(blocks()):
        distances = np.sqrt(np.square(20 * np.log10(x.clip(floor) / y.clip(floor))).mean(-1))
        total, count = total + distances.sum(), count + distances.size
    return float(total / count)


def _spectrogram(blocks: Iterator[Array]) -> Iterator[Array]:
    """Magnitudes [..., windows, bins], a run of windows at a time. Windows overlap by half, across blocks too."""

    def padded() -> Iterator[Array]:
        samples = 0
        for block in blocks:
            samples += block.shape[-1]
            yield block
        yield np.zeros((*block.shape[:-1], -samples % SPECTRUM))

    rest, hop = None, SPECTRUM // 2
    for block in padded():
        rest = block if rest is None else np.concatenate([rest, block], -1)
        if rest.shape[-1] >= SPECTRUM:
            windows = sliding_window_view(rest, SPECTRUM, axis=-1)[..., ::hop, :]
            for start in range(0, windows.shape[-2], 256):
                yield np.abs(np.fft.rfft(windows[..., start : start + 256, :] * np.hanning(SPECTRUM)))
            rest = rest[..., windows.shape[-2] * hop :]


def _correlation(a: Array, b: Array) -> float:
    """Pearson's. A constant correlates with itself alone."""
    if np.array_equal(a, b):
        return 1.0
    a, b = a - a.mean(), b - b.mean()
    return float(np.clip(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1), -1, 1))
