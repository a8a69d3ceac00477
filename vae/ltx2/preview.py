"""`taeltx`, the preview decoder of LTX-2's latents."""

from pathlib import Path

from ...engine.weights.checkpoint import Checkpoint, Shapes
from ...engine.weights.keymap import ConfigFinder, Header
from ...engine.weights.loader import open_weights
from ..decoder import DecoderFile
from ..preview import RELEASED_WIDTHS, TinyDecoder, tiny_shapes, tiny_sizes
from .config import LatentConfig


class Ltx2PreviewDecoder(TinyDecoder):
    """`taeltx`, which decodes one latent frame at a time."""

    block = 1


def ltx2_preview_shapes(channels: int, widths: tuple[int, ...] = RELEASED_WIDTHS, wide: bool = False) -> Shapes:
    """The shape of every tensor of `taeltx`, or of its `wide` variant."""
    return tiny_shapes(channels, widths, growths=(2, 2, 2), pixels=4, wide=wide)


def open_ltx2_preview(path: Path, model_config: ConfigFinder) -> DecoderFile:
    """Open the file of `taeltx`."""
    return ltx2_preview_source(open_weights(path))


def ltx2_preview_source(stored: Checkpoint) -> DecoderFile:
    """`taeltx` from weights that are already open. Its sizes are read from their shapes."""
    header = Header(stored, "the tiny preview decoder, taeltx", "decoder.1.weight")
    channels, widths = tiny_sizes(header)
    shapes = ltx2_preview_shapes(channels, widths, wide="decoder.3.conv.6.weight" in header.shapes)
    return DecoderFile(LatentConfig(channels=channels), header.present(shapes))
