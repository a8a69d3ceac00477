"""How far apart two runs of frames are."""

import math
import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

REGION = 64  # pixels a side; a remainder joins the last region, so none is a sliver
WINDOW = 7  # pixels a side, of SSIM
IDENTICAL_PSNR = 100.0  # stands for infinity, which JSON lacks; one level off in every 100,000 values gives 98

Array = NDArray[Any]
Frame = Array  # [height, width, channels], in levels from 0 to 255


@dataclass(frozen=True)
class Score:
    psnr: float
    ssim: float | None
    frame: int | None = None
    corner: tuple[int, int] | None = None  # a region's x and y


@dataclass(frozen=True)
class Curves:
    psnr: list[float]
    ssim: list[float | None]


@dataclass(frozen=True)
class Difference:
    identical: bool
    overall: Score
    worst_frame: Score
    worst_region: Score
    colour_offset: float  # the largest mean difference of one colour over one frame, in levels
    by_frame: Curves


@dataclass(frozen=True)
class _FrameDifference:
    pixels: int
    squared_error: float
    whole: Score
    worst_region: Score
    colour_offset: float


def compare_frames(actual: Iterable[Frame], expected: Iterable[Frame], *, ssim: bool = True) -> Difference:
    """Pairs must match in size, but one pair may differ from the next. "Worst" is by PSNR. Holds few frames at once."""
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
    return min(10 * math.log10(span**2 / squared_error), IDENTICAL_PSNR) if squared_error else IDENTICAL_PSNR


def _compare_frame(number: int, actual: Frame, expected: Frame, ssim: bool) -> _FrameDifference:
    """A band of regions at a time, so that the work stays in the processor's cache."""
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
    """Wang's SSIM in every whole window, as scikit-image defines it, from the pictures' sum and difference.

    That takes four window sums in place of five, and for 8-bit pictures each is exact in fp32.
    """
    n = WINDOW**2
    total_mean, error_mean = np.square(_window_sums(total)), np.square(_window_sums(error))
    total_spread = n * _window_sums(np.square(total)) - total_mean + 2 * n * (n - 1) * (0.03 * 255) ** 2
    error_spread = n * _window_sums(np.square(error)) - error_mean
    total_mean += 2 * n * n * (0.01 * 255) ** 2
    light = (total_mean - error_mean) / (total_mean + error_mean)
    return light * (total_spread - error_spread) / (total_spread + error_spread)


def _window_sums(x: Array) -> Array:
    """Seven neighbours are four, two and one."""
    for _ in range(2):
        twos = x[:-1] + x[1:]
        sevens = twos[:-5] + twos[2:-3]
        sevens += twos[4:-1]
        sevens += x[6:]
        x = sevens.swapaxes(0, 1)
    return x
