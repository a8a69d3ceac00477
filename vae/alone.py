"""A video decoder by itself, outside any pipeline."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.device import find_device
from ..engine.errors import choice
from ..engine.files import user_path
from ..engine.record import log
from .catalog import KINDS, LTX2_KINDS
from .decoder import Decoder, Frames
from .names import DECODER_PRECISIONS

_FAMILIES = {"h3": KINDS, "ltx2": LTX2_KINDS}


class VideoDecoder:
    """What `load_decoder` gives. It takes normalised latents [C, T, h, w]; only `diffusion` uses the `seed`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def __call__(self, latent: Tensor, *, seed: int = 0) -> Frames:
        """The whole clip, as uint8 [frames, height, width, 3]."""
        return np.concatenate(list(self.stream(latent, seed=seed)))

    def stream(self, latent: Tensor, *, seed: int = 0) -> Iterator[Frames]:
        """The same in runs of frames. The device decodes the next run while the caller handles this one."""
        self._decoder = self._decoder.seeded(seed)
        yield from self._decoder.stream(latent)
        _tell(self._decoder.notice())

    def report(self) -> dict[str, Any]:
        """What the last decode ran, as a run record's `decoder`."""
        return self._decoder.report()


def load_decoder(
    name: str,
    weights: str | os.PathLike[str],
    *,
    family: str = "h3",
    precision: str = "auto",
    device: str | torch.device = "auto",
) -> VideoDecoder:
    """A decoder of `h3` or `ltx2`, from the file or folder that its flag would take."""
    kinds = _FAMILIES[choice("family", family, _FAMILIES)]
    kind, precision = kinds[choice("decoder", name, kinds)], choice("precision", precision, DECODER_PRECISIONS)
    found, source = find_device(device), kind.open(user_path(weights), lambda: None)
    with found.current():
        _tell(source.notice, kind.route(source, precision, found).notice)
        return VideoDecoder(kind.build(source, precision, found))


def _tell(*notices: str | None) -> None:
    for notice in filter(None, notices):
        log.warning("%s", notice)
