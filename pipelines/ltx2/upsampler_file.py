"""The latent upsampler from any layout. Its official names are diffusers' too."""

from pathlib import Path
from typing import Any

from ...engine.borrowed import empty_module, module_shapes
from ...engine.checkpoint import Shapes, understood
from ...engine.errors import InputError
from ...engine.headers import ConfigFinder, Header, Part, count
from ...engine.weights import open_weights
from .marks import doubles_space

ROLE = "LTX-2's latent upsampler"
RELEASED_UPSAMPLER: dict[str, Any] = {"in_channels": 128, "use_rational_resampler": False}


def open_upsampler(path: Path, model_config: ConfigFinder) -> Part:
    header = Header(open_weights(path), ROLE, "post_upsample_res_blocks.0.conv1.weight")
    if not doubles_space(header.shapes):
        raise InputError(f"{path} does not double the width and height; give --upsampler the spatial x2 upscaler")
    width, channels, *_ = header.sizes("initial_conv.weight", 5)
    config = {
        "in_channels": channels,
        "mid_channels": width,
        "num_blocks_per_stage": count(header.shapes, "res_blocks"),
        "use_rational_resampler": "upsampler.conv.weight" in header.shapes,
    }
    with understood(path, ROLE):
        return config, header.present(upsampler_shapes(config), spare=lambda key: False)


def upsampler_shapes(config: dict[str, Any]) -> Shapes:
    return module_shapes(empty_module("LTX2LatentUpsamplerModel", config))
