"""The decoders by name."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..engine.device import Device
from ..engine.headers import ConfigFinder
from ..engine.memory import Footprint
from ..engine.routes import LinearScheme
from .decoder import Decoder, DecoderFile, Grid, TiledDecoder
from .h3.fast import FastDecoder
from .h3.fast_ref import ReferenceDecoder
from .h3.full import FullDecoder
from .h3.preview import PreviewDecoder, open_preview
from .h3.sources import open_fast, open_full
from .ltx2.conv import ConvDecoder
from .ltx2.diffusion import DiffusionDecoder
from .ltx2.preview import Ltx2PreviewDecoder, open_ltx2_preview
from .ltx2.sources import open_conv, open_diffusion


class DecoderSpec(NamedTuple):
    component: str  # the weights' name as a flag and in a model's folder
    open: Callable[[Path, ConfigFinder], DecoderFile]
    decoder: type[Decoder]

    def route(self, source: DecoderFile, precision: str, device: Device) -> LinearScheme:
        return self.decoder.tested_route(precision, source.config, device)

    def footprint(self, source: DecoderFile, precision: str, device: Device, grid: Grid, budget: float) -> Footprint:
        """With as many tiles, or streamed layers, as the budget calls for."""
        made_of = source.config, source.weights, self.route(source, precision, device), device
        if issubclass(self.decoder, TiledDecoder):
            return self.decoder.footprint(*made_of, grid, budget)
        return self.decoder.footprint(*made_of, grid).within(budget)

    def build(
        self, source: DecoderFile, precision: str, device: Device, streamed: int = 0, budget: float = math.inf
    ) -> Decoder:
        route = self.route(source, precision, device)
        if issubclass(self.decoder, TiledDecoder):
            return self.decoder(source.config, source.weights, route, device, budget)
        return self.decoder(source.config, source.weights, route, device, **{"streamed": streamed} if streamed else {})


H3_DECODERS = {
    "full": DecoderSpec("vae", open_full, FullDecoder),
    "fast": DecoderSpec("fast_vae", open_fast, FastDecoder),
    "fast-ref": DecoderSpec("fast_vae", open_fast, ReferenceDecoder),
    "preview": DecoderSpec("preview_vae", open_preview, PreviewDecoder),
}
LTX2_DECODERS = {
    "full": DecoderSpec("vae", open_conv, ConvDecoder),
    "diffusion": DecoderSpec("diffusion_vae", open_diffusion, DiffusionDecoder),
    "preview": DecoderSpec("preview_vae", open_ltx2_preview, Ltx2PreviewDecoder),
}
