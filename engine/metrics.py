"""How far apart two runs of uint8 frames are: overall, in the worst frame, and in the worst region of any frame."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

REGION = 64  # pixels a side; a remainder joins the last region, so none is a sliver
IDENTICAL_PSNR = 100.0  # stands for infinity, which JSON lacks; one level off in every 100,000 values gives 98

Picture = NDArray[np.uint8]  # [height, width, 3]


@dataclass(frozen=True)
class Score:
    psnr: float
    ssim: float | None
    frame: int | None = None
    corner: tuple[int, int] | None = None  # a region's x and y


@dataclass(frozen=True)
class Difference:
    overall: Score
    worst_frame: Score
    worst_region: Score
    colour_offset: float  # the largest mean difference of one colour over one frame, in levels


@dataclass(frozen=True)
class _FrameDifference:
    pixels: int
    squared_error: float
    whole: Score
    worst_region: Score
    colour_offset: float


def compare_frames(actual: Sequence[Picture], expected: Sequence[Picture], *, ssim: bool = True) -> Difference:
    """Pairs must match in size, but one pair may differ from the next. "Worst" is by PSNR."""
    if len(actual) != len(expected):
        raise ValueError(f"cannot compare {len(actual)} frames with {len(expected)}")
    with ThreadPoolExecutor() as pool:
        frames = list(pool.map(lambda n: _compare_frame(n, actual[n], expected[n], ssim), range(len(actual))))
    weights = [frame.pixels for frame in frames]
    similarity = float(np.average([frame.whole.ssim or 0 for frame in frames], weights=weights)) if ssim else None
    return Difference(
        Score(psnr(np.average([frame.squared_error for frame in frames], weights=weights)), similarity),
        min((frame.whole for frame in frames), key=lambda score: score.psnr),
        min((frame.worst_region for frame in frames), key=lambda score: score.psnr),
        max(frame.colour_offset for frame in frames),
    )


def psnr(squared_error: Any) -> float:
    return min(10 * math.log10(255**2 / squared_error), IDENTICAL_PSNR) if squared_error else IDENTICAL_PSNR


def _compare_frame(number: int, actual: Picture, expected: Picture, ssim: bool) -> _FrameDifference:
    error = actual.astype(np.float32) - expected
    squared = np.square(error).mean(2, dtype=np.float64)
    ys, xs = (np.append(np.arange(max(side // REGION, 1)) * REGION, side) for side in squared.shape)
    regions = np.add.reduceat(np.add.reduceat(squared, ys[:-1]), xs[:-1], axis=1) / np.outer(np.diff(ys), np.diff(xs))
    i, j = np.unravel_index(regions.argmax(), regions.shape)
    whole_ssim = region_ssim = None
    if ssim:
        from skimage.metrics import structural_similarity

        pictures = actual.astype(np.float32), expected.astype(np.float32)
        mean, local = structural_similarity(*pictures, channel_axis=2, data_range=255, full=True)
        whole_ssim, region_ssim = float(mean), float(local[ys[i] : ys[i + 1], xs[j] : xs[j + 1]].mean())
    return _FrameDifference(
        squared.size,
        squared.mean(),
        Score(psnr(squared.mean()), whole_ssim, number),
        Score(psnr(regions[i, j]), region_ssim, number, (int(xs[j]), int(ys[i]))),
        float(np.abs(error.mean((0, 1), dtype=np.float64)).max()),
    )
