"""The description of a media file, and the limits on its size."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...engine.errors import InputError

MAX_IMAGE_PIXELS = 250_000_000  # phones reach 200 million
MAX_VIDEO_PIXELS = 8192 * 8192
MAX_SECONDS = 3600
MAX_SAMPLE_RATE = 768_000


@dataclass(frozen=True)
class Media:
    """What a file holds, as its contents and not its name tell."""

    path: Path
    kind: Literal["image", "video", "audio"]
    size: tuple[int, int] = (0, 0)  # width and height, as a viewer shows it
    seconds: float | None = None  # if the file states its length
    has_audio: bool = False
    notice: str | None = None


def require_pixels(path: Path, size: tuple[int, int], limit: int) -> None:
    if size[0] * size[1] > limit:
        raise InputError(f"{path} is {size[0]}x{size[1]}, over the limit of {limit:,} pixels; scale it down")
