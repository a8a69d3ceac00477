"""Latents to frames: `load_decoder("fast", path)(latent)`. Torch is imported on first use."""

from typing import TYPE_CHECKING

from ..engine.lazy import lazy_exports

if TYPE_CHECKING:
    from .catalog import load_decoder
    from .decoder import Decoder

__all__ = ["Decoder", "load_decoder"]
__getattr__ = lazy_exports(__name__, {"Decoder": "decoder", "load_decoder": "catalog"})
