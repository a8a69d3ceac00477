"""The decoders by name."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ..attention import grouped
from ..engine.checkpoint import Checkpoint
from ..engine.device import Device, find_device
from ..engine.errors import choice
from ..engine.files import user_path
from ..engine.linear import tested
from ..engine.routes import Route
from .config import VideoConfig
from .decoder import Decoder
from .fast import FastDecoder
from .fast_ref import ReferenceDecoder
from .full import FullDecoder
from .names import DECODER_PRECISIONS
from .preview import PreviewDecoder
from .sources import ConfigFinder, Source, open_fast, open_full, open_preview


class Kind(NamedTuple):
    component: str  # the weights' name as a flag and in a model's folder
    open: Callable[[Path, ConfigFinder], Source]
    route: Callable[[str, VideoConfig, Device], Route]
    build: Callable[[VideoConfig, Checkpoint, Route, Device], Decoder]

    def checked_route(self, precision: str, source: Source, device: Device) -> Route:
        route = tested(self.route(precision, source.config, device), device)
        if self.build in (FullDecoder, FastDecoder):
            grouped.self_test(device, source.config.head_size, route.outputs.dtype)
        return route


KINDS = {
    "full": Kind("vae", open_full, FullDecoder.route, FullDecoder),
    "fast": Kind("fast_vae", open_fast, FastDecoder.route, FastDecoder),
    "fast-ref": Kind("fast_vae", open_fast, ReferenceDecoder.route, ReferenceDecoder),
    "preview": Kind("preview_vae", open_preview, PreviewDecoder.route, PreviewDecoder),
}


def load_decoder(
    name: str, weights: str | os.PathLike[str], *, precision: str = "auto", device: str | torch.device = "auto"
) -> Decoder:
    """`full`, `fast`, `fast-ref` or `preview`, from the file or folder that its flag would take."""
    kind, found = KINDS[choice("decoder", name, KINDS)], find_device(device)
    source = kind.open(user_path(weights), lambda: None)
    with found.current():
        route = kind.checked_route(choice("precision", precision, DECODER_PRECISIONS), source, found)
        return kind.build(source.config, source.weights, route, found)
