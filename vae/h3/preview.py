"""`taeh3`, the preview decoder of H3's latents."""

from pathlib import Path

from ...engine.weights.checkpoint import Shapes
from ...engine.weights.keymap import ConfigFinder, Header
from ...engine.weights.loader import open_weights
from ..decoder import DecoderFile
from ..preview import RELEASED_WIDTHS, TinyDecoder, tiny_shapes, tiny_sizes
from .config import BLOCK_LATENTS, VideoConfig


class PreviewDecoder(TinyDecoder):
    """`taeh3`, which decodes a block of five latent frames at a time."""

    block = BLOCK_LATENTS


def preview_shapes(channels: int, widths: tuple[int, ...] = RELEASED_WIDTHS) -> Shapes:
    """The shape of every tensor of `taeh3`."""
    return tiny_shapes(channels, widths, growths=(1, 2, 2), pixels=2, wide=False)


def open_preview(path: Path, model_config: ConfigFinder) -> DecoderFile:
    """Open `taeh3`, whose sizes are read from its tensors' shapes."""
    header = Header(open_weights(path), "the tiny preview decoder, taeh3", "decoder.1.weight")
    channels, widths = tiny_sizes(header)
    weights = header.present(preview_shapes(channels, widths))
    config = VideoConfig(mean=(0.0,) * channels, std=(1.0,) * channels)  # it takes the latents normalised
    return DecoderFile(config, weights)
