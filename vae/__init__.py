"""Latents to frames: `load_decoder("fast", path)(latent)`. Torch is imported on first use."""

from typing import TYPE_CHECKING

from ..engine.lazy import lazy_exports

if TYPE_CHECKING:
    from .catalog import VideoDecoder, load_decoder

__all__ = ["VideoDecoder", "load_decoder"]
__getattr__ = lazy_exports(__name__, {"VideoDecoder": "catalog", "load_decoder": "catalog"})
