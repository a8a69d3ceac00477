"""H3's video VAEs from any layout, under the Fast VAE's names, with q, k and v stacked and SwiGLU's gate first."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...engine.errors import InputError
from ...engine.files import read_json
from ...engine.weights.checkpoint import Checkpoint, Shapes, config_errors
from ...engine.weights.keymap import (
    ConfigFinder,
    Header,
    KeyMap,
    Stored,
    as_named,
    count,
    own_config,
    renamed,
    shared_config,
    stack_heads,
    swap_halves,
)
from ...engine.weights.loader import open_weights
from ..decoder import DecoderFile
from .config import FRAMES_A_LATENT, RELEASED_CONFIG, VideoConfig

ROLE = "H3's video VAE"
ANCHOR = "post_quant_conv.weight"
_TO_DIFFUSERS = {
    "x_embedder": "proj_in",
    "to_out": "to_out.0",
    r"ff\.w1": "ff.net.0.proj",
    r"ff\.w2": "ff.net.2",
}
ENCODER_TO_DIFFUSERS = {
    r"\.down\.": ".down_blocks.",
    r"\.block\.": ".resnets.",
    r"\.downsample\.": ".downsamplers.0.",
    "nin_shortcut": "conv_shortcut",
}
_ORIGINAL_FIELDS = {
    "space_down": "spatial_downsample_factors",
    "time_down": "temporal_downsample_factors",
    "vae_clip_length": "clip_length",
    "vae_token_drop": "token_drop",
    "dim_head": "decoder_attention_head_dim",
    "rope_dim_ratio": "decoder_rope_dim_ratio",
    "rope_theta": "decoder_rope_theta",
}


def open_full(path: Path, model_config: ConfigFinder) -> DecoderFile:
    """Open the full VAE's decoder, from diffusers' folder, the original release or ComfyUI's file."""
    header, stated, own = _open_vae(path, model_config)
    with config_errors(path, ROLE):
        config = VideoConfig.from_diffusers(stated)
        if "decoder_num_layers" not in own:
            config = _measured(config, header, "decoder.", "transformer_blocks")
        fused = in_fused_file(config.heads, "decoder.", "transformer_blocks.")
        return _decoder_file(config, header, fused if "decoder.x_embedder.weight" in header.shapes else in_diffusers)


def open_fast(path: Path, model_config: ConfigFinder) -> DecoderFile:
    """Open the Fast VAE, from the released folder, its weight file, or ComfyUI's repack of that file."""
    inner = path / "vae_fast" if (path / "vae_fast").is_dir() else path
    header = Header(open_weights(inner), "the Fast H3 VAE", ANCHOR)
    prefix = "decoder." if "decoder.blocks.0.scale1" in header.shapes else ""
    folder = inner if inner.is_dir() else inner.parent
    beside = [root / "base_model/vae/config.json" for root in (folder, folder.resolve().parent)]
    own = next((read_json(config) for config in beside if config.is_file()), {})
    with config_errors(path, ROLE):
        config = VideoConfig.from_diffusers(RELEASED_CONFIG | (own or latent_statistics(header, model_config)))
        config = _measured(config, header, prefix, "blocks")  # a config's sizes are the full decoder's
        return _decoder_file(config, header, in_fused_file(config.heads, prefix, "blocks."))


def open_encoder(path: Path, model_config: ConfigFinder) -> tuple[dict[str, Any], Checkpoint]:
    """Open the full VAE's encoder, with a config and names that are diffusers'."""
    header, stated, _ = _open_vae(path, model_config)
    stored = {renamed(key, ENCODER_TO_DIFFUSERS): key for key in header.shapes if key.startswith(("enc", "quant"))}
    shapes = {name: header.shapes[key] for name, key in stored.items()}
    header.sizes("encoder.conv_in.weight", 5)
    with config_errors(path, ROLE):
        levels = [f"encoder.down_blocks.{n}.resnets" for n in range(count(shapes, "encoder.down_blocks"))]
        config: dict[str, Any] = stated | {
            "block_out_channels": [shapes[f"{level}.0.conv1.weight"][0] for level in levels],
            "layers_per_block": count(shapes, levels[0]),
            "latent_channels": len(stated["latents_mean"]),
        }
        if any(width % config["norm_num_groups"] for width in config["block_out_channels"]):
            raise InputError(f"the encoder in {path} has other sizes than H3's; put diffusers' config.json beside it")
    return config, header.present(shapes, lambda name: as_named(stored[name]))


def config_around(path: Path) -> Path | None:
    """The full VAE's config in the model folder that holds these weights, for a decoder that has no pipeline."""
    folder = (path if path.is_dir() else path.parent).absolute()
    subfolders = "vae", "video_vae", "FL2VA/video_vae", "Ref2VA/video_vae"
    configs = (root / subfolder / "config.json" for root in (folder, folder.parent) for subfolder in subfolders)
    return next((x for x in configs if x.is_file() and read_json(x).keys() & {"clip_length", "vae_clip_length"}), None)


def latent_statistics(header: Header, model_config: ConfigFinder) -> dict[str, Any]:
    """The config for a VAE that has none: the model's, with the statistics that ComfyUI's files carry, if any."""
    carried = header.present(
        {key: header.shapes[key] for key in header.shapes.keys() & {"latents_mean", "latents_std"}}
    )
    read = {key: carried.read(key, torch.device("cpu")).flatten().tolist() for key in carried.shapes}
    return shared_config(model_config) | read


def decoder_shapes(config: VideoConfig) -> Shapes:
    """The shape of every tensor of a decoder, under its canonical name."""
    channels, width, hidden = config.channels, config.width, config.expansion * config.width
    weights = {
        "post_quant_conv": (channels, channels, 1, 1, 1),
        "x_embedder": (width, channels),
        "norm_out": (width,),
        "proj_out": (3 * FRAMES_A_LATENT * config.patch**2, width),
    }
    shapes: dict[str, tuple[int, ...]] = {"register_tokens": (1, config.registers, width)}
    for n in range(config.layers):
        shapes |= {f"blocks.{n}.{name}": (width,) for name in ("norm1.weight", "norm2.weight", "scale1", "scale2")}
        weights |= {
            f"blocks.{n}.attn.to_qkv": (3 * width, width),
            f"blocks.{n}.attn.to_out": (width, width),
            f"blocks.{n}.ff.w1": (2 * hidden, width),
            f"blocks.{n}.ff.w2": (width, hidden),
        }
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def in_diffusers(name: str) -> Stored:
    """Where diffusers stores a canonical tensor."""
    key = renamed(_stored_name(name, "decoder.", "transformer_blocks."), _TO_DIFFUSERS)
    if "to_qkv" in key:
        return Stored(tuple(key.replace("to_qkv", part) for part in ("to_q", "to_k", "to_v")))
    return Stored((key,), swap_halves if "ff.w1" in name else None)


def in_fused_file(heads: int, prefix: str, blocks: str) -> KeyMap:
    """The key map of the original files and of ComfyUI's, which all interleave q, k and v by head."""
    stack = partial(stack_heads, heads=heads)
    return lambda name: Stored((_stored_name(name, prefix, blocks),), stack if "to_qkv" in name else None)


def _stored_name(name: str, prefix: str, blocks: str) -> str:
    return name if name.startswith("post_quant_conv") else prefix + name.replace("blocks.", blocks)


def _open_vae(path: Path, model_config: ConfigFinder) -> tuple[Header, dict[str, Any], dict[str, Any]]:
    """The VAE's header, all that is known of its config, and the part of that which its own files state."""
    inner = path / "source" if (path / "source").is_dir() else path
    header = Header(open_weights(inner), ROLE, ANCHOR)
    with config_errors(path, ROLE):
        own = own_config(inner, ROLE, "decoder_num_layers", "vit_decoder_kwargs", "vae_clip_length")
        if "vit_decoder_kwargs" in own:  # the original release keeps the statistics a folder further up
            outer = (inner if inner.is_dir() else inner.parent).absolute().parent / "config.json"
            own |= own["vit_decoder_kwargs"] | own_config(outer, ROLE, "vae_clip_length")
        own = {_ORIGINAL_FIELDS.get(name, name): x for name, x in own.items()}
        others = {} if "latents_mean" in own else latent_statistics(header, model_config)
    return header, RELEASED_CONFIG | others | own, own


def _measured(config: VideoConfig, header: Header, prefix: str, blocks: str) -> VideoConfig:
    """The config, with the sizes that the tensors really have."""
    (width,) = header.sizes(f"{prefix}{blocks}.0.scale1", 1)
    down = f"{prefix}{blocks}.0.ff.w2.weight"
    hidden = header.sizes(down if down in header.shapes else down.replace("w2", "net.2"), 2)[1]
    return replace(
        config,
        layers=count(header.shapes, prefix + blocks),
        heads=width // config.head_size,
        registers=header.sizes(f"{prefix}register_tokens", 3)[1],
        expansion=hidden // width,
    )


def _decoder_file(config: VideoConfig, header: Header, key_map: KeyMap) -> DecoderFile:
    weights = header.present(
        decoder_shapes(config),
        key_map,
        spare=lambda key: key.startswith(("encoder.", "quant_conv.", "latents_")) or key.endswith("mask_token"),
    )
    return DecoderFile.of(config, weights)
