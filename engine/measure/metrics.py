"""Distances between two videos, two audio tracks or two tensors."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

REGION = 64  # pixels a side; a remainder joins the last region, so none is a sliver
WINDOW = 7  # pixels a side, of SSIM
IDENTICAL_PSNR = 100.0  # stands for infinity, which JSON lacks; one level off in every 100,000 values gives 98
SILENCE = -120.0  # dB of full scale; stands for minus infinity
SPECTRUM = 1024  # samples in one window of a spectrogram
SPECTRUM_FLOOR = -80.0  # dB under the loudest bin; quieter bins count as equal


Array = NDArray[Any]
Frame = Array  # [height, width, channels], in levels from 0 to 255


@dataclass(frozen=True)
class Score:
    """PSNR and SSIM of a video, of one frame, or of one region of a frame."""

    psnr: float
    ssim: float | None
    frame: int | None = None
    corner: tuple[int, int] | None = None  # a region's x and y


@dataclass(frozen=True)
class Curves:
    """PSNR and SSIM for each frame."""

    psnr: list[float]
    ssim: list[float | None]


@dataclass(frozen=True)
class Difference:
    """How two videos differ."""

    identical: bool
    overall: Score
    worst_frame: Score
    worst_region: Score
    colour_offset: float  # the largest mean difference of one colour over one frame, in levels
    by_frame: Curves


@dataclass(frozen=True)
class AudioDifference:
    """How a waveform differs from its reference."""

    identical: bool
    level: float  # RMS, in dB of full scale
    reference_level: float
    level_change: float
    correlation: float
    spectral_distance: float  # dB
    psnr: float


@dataclass(frozen=True)
class TensorDifference:
    """How a tensor differs from the expected one."""

    relative_error: float
    correlation: float
    largest_error: float
    psnr: float  # against the span of the expected values


@dataclass(frozen=True)
class _FrameDifference:
    pixels: int
    squared_error: float
    whole: Score
    worst_region: Score
    colour_offset: float


def compare_frames(actual: Iterable[Frame], expected: Iterable[Frame], *, ssim: bool = True) -> Difference:
    """Compare two videos, holding few frames at once. The worst frame and region are chosen by PSNR.

    The two frames of a pair must match in size, but one pair may differ from the next.
    """
    workers = min(os.cpu_count() or 1, 8)
    frames: list[_FrameDifference] = []
    waiting: deque[Future[_FrameDifference]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            waiting.append(pool.submit(_compare_frame, number, *pair, ssim))
            if len(waiting) > 2 * workers:
                frames.append(waiting.popleft().result())
        frames += [future.result() for future in waiting]
    weights = [frame.pixels for frame in frames]
    curves = Curves([frame.whole.psnr for frame in frames], [frame.whole.ssim for frame in frames])
    similarity = None if None in curves.ssim else float(np.average(np.array(curves.ssim), weights=weights))
    squared_error = np.average([frame.squared_error for frame in frames], weights=weights)
    return Difference(
        not squared_error,
        Score(psnr(squared_error), similarity),
        max(frames, key=lambda frame: frame.squared_error).whole,
        min((frame.worst_region for frame in frames), key=lambda score: score.psnr),
        max(frame.colour_offset for frame in frames),
        curves,
    )


def psnr(squared_error: Any, span: float = 255) -> float:
    """The PSNR in dB of a mean squared error, for values that cover `span`."""
    return min(10 * math.log10(span**2 / squared_error), IDENTICAL_PSNR) if squared_error else IDENTICAL_PSNR


def _compare_frame(number: int, actual: Frame, expected: Frame, ssim: bool) -> _FrameDifference:
    """Compare two frames, a band of regions at a time so that the work stays in the processor's cache."""
    height, width, channels = actual.shape
    ssim = ssim and min(height, width) >= WINDOW
    ys, xs = (np.append(np.arange(max(side // REGION, 1)) * REGION, side) for side in (height, width))
    errors, squares, similarities = np.zeros((3, len(ys) - 1, width, channels))  # sums down each band's columns
    # After one large block, glibc keeps the bands' memory. Without it, page faults take three times the arithmetic.
    pair = np.array([actual, expected], np.float32)
    for band, (top, bottom) in enumerate(pairwise(ys)):
        a, b = pair[:, top : bottom + WINDOW - 1]
        error = a - b
        errors[band], squares[band] = error[: bottom - top].sum(0), np.square(error[: bottom - top]).sum(0)
        if ssim:
            similarities[band, : 1 - WINDOW] = _local_ssim(a + b, error).sum(0)

    def by_region(sums: Array) -> Array:
        return np.add.reduceat(sums, xs[:-1], axis=1).mean(2)

    regions = by_region(squares) / np.outer(np.diff(ys), np.diff(xs))
    i, j = np.unravel_index(regions.argmax(), regions.shape)
    whole_ssim = region_ssim = None
    if ssim:  # a window belongs to the region of its top left pixel
        windows = np.outer(*(np.diff(np.minimum(edges, edges[-1] + 1 - WINDOW)) for edges in (ys, xs)))
        sums = by_region(similarities)
        whole_ssim, region_ssim = float(sums.sum() / windows.sum()), float(sums[i, j] / windows[i, j])
    squared_error = squares.sum() / actual.size
    return _FrameDifference(
        height * width,
        squared_error,
        Score(psnr(squared_error), whole_ssim, number),
        Score(psnr(regions[i, j]), region_ssim, number, (int(xs[j]), int(ys[i]))),
        float(np.abs(errors.sum((0, 1))).max() / (height * width)),
    )


def _local_ssim(total: Array, error: Array) -> Array:
    """Wang's SSIM in every whole window, as scikit-image defines it, from the frames' sum and difference.

    That takes four window sums in place of five, and for 8-bit frames each is exact in fp32.
    """
    n = WINDOW**2
    total_mean, error_mean = np.square(_window_sums(total)), np.square(_window_sums(error))
    total_spread = n * _window_sums(np.square(total)) - total_mean + 2 * n * (n - 1) * (0.03 * 255) ** 2
    error_spread = n * _window_sums(np.square(error)) - error_mean
    total_mean += 2 * n * n * (0.01 * 255) ** 2
    light = (total_mean - error_mean) / (total_mean + error_mean)
    return light * (total_spread - error_spread) / (total_spread + error_spread)


def _window_sums(x: Array) -> Array:
    """Sum each 7x7 window. Along each axis, seven neighbours are added as three pairs and one more."""
    for _ in range(2):
        twos = x[:-1] + x[1:]
        sevens = twos[:-5] + twos[2:-3]
        sevens += twos[4:-1]
        sevens += x[6:]
        x = sevens.swapaxes(0, 1)
    return x


def compare_audio(actual: Array, expected: Array) -> AudioDifference:
    """Compare two waveforms [channels, samples], with full scale at 1."""
    return compare_audio_blocks(lambda: [(actual, expected)])


def compare_audio_blocks(read: Callable[[], Iterable[tuple[Array, Array]]]) -> AudioDifference:
    """Compare waveforms of any length. `read` yields pairs of equally long blocks, and is called up to three times."""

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
    """The log-spectral distance: RMS over frequency, then mean over time. A block is [2, channels, samples]."""
    loudest = max(run.max() for run in _spectrogram(blocks()))
    floor, total, count = max(loudest * 10 ** (SPECTRUM_FLOOR / 20), 1e-30), 0.0, 0
    for x, y in _spectrogram(blocks()):
        distances = np.sqrt(np.square(20 * np.log10(x.clip(floor) / y.clip(floor))).mean(-1))
        total, count = total + distances.sum(), count + distances.size
    return float(total / count)


def _spectrogram(blocks: Iterator[Array]) -> Iterator[Array]:
    """Yield magnitudes [..., windows, bins], some windows at a time. Windows overlap by half, across blocks too."""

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
    """Pearson's correlation. A constant correlates with itself alone."""
    if np.array_equal(a, b):
        return 1.0
    a, b = a - a.mean(), b - b.mean()
    return float(np.clip(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1), -1, 1))
