"""Each decoder's weights, opened and checked from their headers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..engine.checkpoint import Checkpoint, Safetensors, open_component, understood
from ..engine.comfy_int8 import Int8Expanded
from ..engine.errors import InputError
from ..engine.files import read_json
from ..engine.keymap import Remapped, Stored
from . import keys
from .config import RELEASED, VideoConfig
from .preview import STAGES, preview_shapes

ConfigFinder = Callable[[], Path | None]  # the model's own VAE config, looked for only if it is needed


@dataclass(frozen=True)
class Source:
    config: VideoConfig
    weights: Checkpoint  # under canonical names
    notice: str | None = None


def open_full(path: Path, model_config: ConfigFinder) -> Source:
    """A diffusers VAE, whose files hold the encoder too."""
    stated, weights = open_component(path, model_config)
    with understood(path, "H3's video VAE"):
        config = VideoConfig.from_diffusers(stated)
        role = "H3's full video VAE in the diffusers layout"
        return Source(
            config, Remapped(weights, keys.decoder_shapes(config), keys.in_diffusers, role, others_allowed=True)
        )


def open_fast(path: Path, model_config: ConfigFinder) -> Source:
    """The released folder or its weight file, or ComfyUI's repack of that file."""
    inner = path / "vae_fast" if (path / "vae_fast").is_dir() else path
    file = Safetensors(inner, quantised_allowed=True)
    prefix = "decoder." if "decoder.blocks.0.scale1" in file.shapes else ""
    if f"{prefix}blocks.0.scale1" not in file.shapes:
        if "decoder.transformer_blocks.0.scale1" in file.shapes:
            raise InputError(f"{path} is the full VAE; pass it as --vae, and the 24-layer one as --fast-vae")
        raise InputError(f"{path} is not the Fast H3 VAE; give --fast-vae its weight file or its released folder")

    folder = inner if inner.is_dir() else inner.parent
    beside = [root / "base_model/vae/config.json" for root in (folder, folder.resolve().parent)]
    own_config = next((config for config in beside if config.is_file()), None)
    statistics = _statistics(file) if own_config is None else {}
    stated = own_config or (None if statistics else model_config())
    with understood(stated or path, "H3's video VAE"):
        config = VideoConfig.from_diffusers(read_json(stated)) if stated else replace(RELEASED, **statistics)
        layers = sum(key.endswith(".scale1") for key in file.shapes)  # a config's count is the full decoder's
        config = replace(config, layers=layers, heads=file.shapes[f"{prefix}blocks.0.scale1"][0] // config.head_size)

    weights = Int8Expanded(file)
    notice = None
    if "I8" in file.dtypes.values():
        notice = f"{path} holds INT8 weights, which are expanded and then run as --decoder-precision says"
    key_map = keys.in_fast_file(config, prefix)
    role = "the Fast H3 VAE"
    return Source(
        config, Remapped(weights, keys.decoder_shapes(config), key_map, role, others_allowed=bool(prefix)), notice
    )


def open_preview(path: Path, model_config: ConfigFinder) -> Source:
    file = Safetensors(path)
    try:
        width, channels, _, _ = file.shapes["decoder.1.weight"]
        widths = width, *(file.shapes[f"decoder.{first + 5}.weight"][0] for first, _ in STAGES)
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(f"{path} is not a tiny preview decoder; give --preview-vae taeh3.safetensors") from error
    shapes = preview_shapes(channels, widths)
    weights = Remapped(file, shapes, lambda name: Stored((name,)), "taeh3", others_allowed=True)
    return Source(VideoConfig(mean=(0.0,) * channels, std=(1.0,) * channels), weights)  # it takes latents normalised


def _statistics(file: Safetensors) -> dict[str, Any]:
    """ComfyUI's files carry the latent statistics."""
    if not {"latents_mean", "latents_std"} <= file.shapes.keys():
        return {}
    return {
        name: tuple(file.read(f"latents_{name}", torch.device("cpu")).flatten().tolist()) for name in ("mean", "std")
    }
