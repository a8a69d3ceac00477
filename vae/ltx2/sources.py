"""LTX-2's video VAEs as their decoders take them."""

from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint, config_errors, require_shapes
from ...engine.headers import ConfigFinder
from ..decoder import DecoderFile
from .config import ConvConfig, DiffusionConfig
from .files import DIFFUSION_ROLE, ROLE, open_decoder, open_diffusion_decoder


def open_conv(path: Path, model_config: ConfigFinder) -> DecoderFile:
    return conv_source(*open_decoder(path))


def open_diffusion(path: Path, model_config: ConfigFinder) -> DecoderFile:
    return diffusion_source(*open_diffusion_decoder(path))


def conv_source(config: dict[str, Any], weights: Checkpoint) -> DecoderFile:
    with config_errors(Path(weights.name), ROLE):
        sizes = ConvConfig.from_diffusers(config)
    others = {key: shape for key, shape in weights.shapes.items() if not key.startswith("decoder.")}
    require_shapes(weights, {**others, **sizes.shapes()}, ROLE)
    return DecoderFile.of(sizes, weights)


def diffusion_source(config: dict[str, Any], weights: Checkpoint) -> DecoderFile:
    with config_errors(Path(weights.name), DIFFUSION_ROLE):
        return DecoderFile.of(DiffusionConfig.from_diffusers(config), weights)
