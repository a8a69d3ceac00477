"""Clips and frames, made small enough to embed in a page."""

import io
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ...engine.metrics import REGION, Frame
from ..media.resample import resample
from ..outputs.writers import Clip, encoding
from .readers import Recording, Track

SIDE = 672  # the longest, in pixels
MAX_SECONDS = 16  # H3's longest clip
SAMPLE_RATE = 32_000
MAX_GAIN = 32


@dataclass(frozen=True)
class Stills:
    """The expected frame, the actual one and their difference."""

    whole: list[bytes]  # JPEG
    region: list[bytes]  # PNG, with every pixel as it is
    gain: int  # of the difference


def small_clip(clip: Recording, most_bytes: int) -> bytes:
    """An MP4 of the first `MAX_SECONDS`."""
    fps = max(round(clip.fps), 1)
    count = min(len(clip.frames), MAX_SECONDS * fps)
    width, height = (max(side - side % 2, 2) for side in _fitted(*clip.size))
    sound = None
    if clip.sound is not None and clip.sample_rate:
        most = MAX_SECONDS * clip.sample_rate
        shown = np.hstack(list(clip.sound.blocks(most))) if isinstance(clip.sound, Track) else clip.sound[:, :most]
        sound = resample(torch.tensor(shown), clip.sample_rate, SAMPLE_RATE).numpy()
    file = io.BytesIO()
    rate = int(8 * most_bytes / (count / fps + 1))  # the encoder's buffer holds one second more
    with encoding(file, Clip(count, width, height, fps, sound, SAMPLE_RATE), most_bits=rate) as add:
        for frame in itertools.islice(clip.frames, count):
            add(frame[None])
    return file.getvalue()


def stills(expected: Recording, actual: Recording, number: int) -> Stills:
    a, b = (next(itertools.islice(clip.frames, number, None)) for clip in (expected, actual))
    error = np.maximum(a, b) - np.minimum(a, b)
    gain = 2 ** int(np.log2(np.clip(192 / max(np.percentile(error, 99), 1), 1, MAX_GAIN)))
    pictures = a, b, (error * np.uint16(gain)).clip(0, 255).astype(np.uint8)
    sizes = (REGION, 2 * REGION)
    # The detail is centred, as far as the frame allows, on the region with the largest error.
    regions = np.asarray(Image.fromarray(np.square(error, dtype=np.float32).sum(2)).reduce(REGION))
    centre = (np.array(np.unravel_index(regions.argmax(), regions.shape)) + 0.5) * REGION
    top, left = np.maximum(np.minimum(centre - np.divide(sizes, 2), np.subtract(a.shape[:2], sizes)), 0).astype(int)
    return Stills(
        [_saved(x, "JPEG") for x in pictures],
        [_saved(x[top : top + sizes[0], left : left + sizes[1]], "PNG") for x in pictures],
        gain,
    )


def _saved(picture: Frame, kind: str) -> bytes:
    image, file = Image.fromarray(picture), io.BytesIO()
    image.resize(_fitted(*image.size), Image.Resampling.BOX).save(file, kind, quality=80)
    return file.getvalue()


def _fitted(width: int, height: int) -> tuple[int, int]:
    scale = min(SIDE / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)
