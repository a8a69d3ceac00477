"""The latent upsampler from any layout. Its official names are diffusers' too."""

from itertools import product
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Shapes
from ...engine.errors import InputError
from ...engine.headers import Component, ConfigFinder, Header, count
from ...engine.weights import open_weights
from .marks import doubles_space

ROLE = "LTX-2's latent upsampler"
STACKS = "res_blocks", "post_upsample_res_blocks"  # before the doubling, and after
RELEASED_UPSAMPLER: dict[str, Any] = {"in_channels": 128, "mid_channels": 1024, "num_blocks_per_stage": 4}
RELEASED_UPSAMPLER |= {"use_rational_resampler": False}


def open_upsampler(path: Path, model_config: ConfigFinder) -> Component:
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
    return config, header.present(upsampler_shapes(config), spare=lambda key: False)


def upsampler_shapes(config: dict[str, Any]) -> Shapes:
    channels, width, rational = config["in_channels"], config["mid_channels"], config["use_rational_resampler"]
    sizes = {"initial_conv": (width, channels, 3, 3, 3), "initial_norm": (width,)}
    sizes |= {"upsampler.conv" if rational else "upsampler.0": (4 * width, width, 3, 3)}
    sizes |= {"final_conv": (channels, width, 3, 3, 3)}
    for stack, n, side in product(STACKS, range(config["num_blocks_per_stage"]), (1, 2)):
        sizes |= {f"{stack}.{n}.conv{side}": (width, width, 3, 3, 3), f"{stack}.{n}.norm{side}": (width,)}
    weights = {f"{name}.weight": shape for name, shape in sizes.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in sizes.items()}
    return weights | biases | ({"upsampler.blur_down.kernel": (1, 1, 5, 5)} if rational else {})  # x2 never blurs
