"""A video decoder by itself, outside any pipeline."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.device import find_device
from ..engine.errors import InputError, choice
from ..engine.files import user_path
from ..engine.record import log
from .catalog import H3_DECODERS, LTX2_DECODERS
from .decoder import Decoder, Frames
from .h3.config import RELEASED, VideoConfig
from .h3.sources import config_around
from .names import DECODER_PRECISIONS

_FAMILIES = {"h3": H3_DECODERS, "ltx2": LTX2_DECODERS}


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
    latents_mean: Sequence[float] | Tensor | None = None,
    latents_std: Sequence[float] | Tensor | None = None,
) -> VideoDecoder:
    """A decoder of `h3` or `ltx2`, from the file or folder that its flag would take.

    H3's latent statistics are the given ones, else those of the weights, else those of the model folder around them.
    """
    kinds = _FAMILIES[choice("family", family, _FAMILIES)]
    kind, precision = kinds[choice("decoder", name, kinds)], choice("precision", precision, DECODER_PRECISIONS)
    path, found = user_path(weights), find_device(device)
    source = kind.open(path, partial(config_around, path))
    if latents_mean is not None or latents_std is not None:
        if kind not in H3_DECODERS.values() or kind.component == "preview_vae":
            raise InputError(f"{family}'s {name} decoder needs no statistics; leave out latents_mean and latents_std")
        source = replace(source, config=_with_statistics(source.config, latents_mean, latents_std))
    elif kinds is H3_DECODERS and source.config.mean is RELEASED.mean:  # equal values would be some file's own
        _tell(f"{path} states no latent statistics, so the released H3's are used")
    with found.current():
        _tell(source.notice, kind.route(source, precision, found).notice)
        return VideoDecoder(kind.build(source, precision, found))


def _with_statistics(config: VideoConfig, *given: Sequence[float] | Tensor | None) -> VideoConfig:
    mean, std = (torch.as_tensor([] if values is None else values, dtype=torch.float64).flatten() for values in given)
    if not (len(mean) == len(std) == config.channels and mean.isfinite().all() and (std.isfinite() & (std > 0)).all()):
        raise InputError(f"give both latents_mean and a positive latents_std, as {config.channels} finite numbers each")
    return replace(config, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _tell(*notices: str | None) -> None:
    for notice in filter(None, notices):
        log.warning("%s", notice)
