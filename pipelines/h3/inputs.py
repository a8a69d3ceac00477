"""A request's keyframes or references: which H3 takes, and the sizes that it takes them at."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...engine.errors import InputError
from ...engine.files import PathLike
from ..defaults import Defaults
from ..media.files import Media
from ..media.footage import count_frames, read_frames
from ..media.images import check_image, read_image
from ..media.inputs import Size, canvas_like, on_grid, probe_input
from .config import FPS

MAX_REFERENCES = 12
MAX_OF_A_KIND = {"image": 9, "video": 3, "audio": 3}
LANCZOS = Image.Resampling.LANCZOS


@dataclass(frozen=True)
class Input:
    media: Media
    keyframe: Literal["first", "last"] | None = None


@dataclass(frozen=True)
class Inputs:
    items: tuple[Input, ...] = ()  # in the order of the text and of the rows

    @classmethod
    def opened(cls, first: PathLike | None, last: PathLike | None, references: Sequence[PathLike]) -> "Inputs":
        """From the files' headers."""
        if references and (first is not None or last is not None):
            raise InputError(
                "--reference does not go with --first-frame or --last-frame, since H3 has a transformer for each; "
                "give the frame as another --reference, or drop the references"
            )
        if len(references) > MAX_REFERENCES:
            raise InputError(
                f"H3 takes at most {MAX_REFERENCES} references, not {len(references)}; "
                f"drop some, such as {os.fspath(references[-1])}"
            )
        items = [Input(probe_input(path, "--reference")) for path in references]
        _require_counts([item.media for item in items])
        if first is not None:
            items.append(Input(probe_input(first, "--first-frame"), "first"))
        if last is not None:
            items.append(Input(probe_input(last, "--last-frame"), "last"))
        return cls(tuple(items))

    def size(self, defaults: Defaults, step: int) -> Size | None:
        """The canvas that the first keyframe asks for."""
        keyframes = [item.media.size for item in self.items if item.keyframe]
        return canvas_like(keyframes[0], defaults.size, step) if keyframes else None

    def outline(self, item: Input, canvas: Size, most: int, defaults: Defaults, step: int) -> Tensor:
        """A meta tensor in the shape of `frames`. The file is checked to its last used frame, and no pixel is kept."""
        if item.media.kind == "video":
            count = count_frames(item.media.path, FPS, most)
        else:
            check_image(item.media.path)
            count = 1
        width, height = _used_size(item, canvas, defaults, step)
        return torch.empty(count, height, width, 3, dtype=torch.uint8, device="meta")

    def frames(self, item: Input, canvas: Size, most: int, defaults: Defaults, step: int) -> Tensor:
        """uint8 [F, H, W, 3]: the pixels that both the VAE and the text encoder are given."""
        path, size, used = item.media.path, item.media.size, _used_size(item, canvas, defaults, step)
        if item.media.kind == "video":
            return read_frames(path, used, FPS, most)
        image = read_image(path, used[0] * used[1])
        if not item.keyframe or item is self.items[0]:
            image = image.resize(used, LANCZOS)
        else:
            scale = max(canvas[0] / size[0], canvas[1] / size[1])
            width, height = (max(round(side * scale), least) for side, least in zip(size, canvas, strict=True))
            left, top = (width - canvas[0]) // 2, (height - canvas[1]) // 2
            image = image.resize((width, height), LANCZOS).crop((left, top, left + canvas[0], top + canvas[1]))
        return torch.from_numpy(np.array(image))[None]


def _used_size(item: Input, canvas: Size, defaults: Defaults, step: int) -> Size:
    size = item.media.size
    if item.media.kind == "video":
        return canvas_like(size, defaults.size, step)
    return canvas if item.keyframe else on_grid(size, defaults.reference_edge / min(size), step)


def _require_counts(references: list[Media]) -> None:
    counts: Counter[str] = Counter()
    for media in references:
        counts[media.kind] += 1
        if counts[media.kind] > (most := MAX_OF_A_KIND[media.kind]):
            raise InputError(f"H3 takes at most {most} {media.kind} references, and {media.path} is one more; drop it")
    if counts.keys() == {"audio"}:
        raise InputError(f"H3 cannot take the sound {references[0].path} alone; add an image or a video as --reference")
