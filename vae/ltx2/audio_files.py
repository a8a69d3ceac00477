"""LTX-2's audio VAE and vocoder from any layout, as diffusers' configs and weights under its names."""

from pathlib import Path
from typing import Any

from ...engine.checkpoint import Shapes, config_errors, nothing
from ...engine.headers import Component, ConfigFinder, Header, count, own_config, renamed
from ...engine.weights import open_weights
from .audio_networks import MelDecoder, Vocoder
from .files import STATISTIC_NAMES

RELEASED_AUDIO: dict[str, Any] = {"latent_channels": 8}  # like the next, with diffusers' defaults
RELEASED_VOCODER: dict[str, Any] = {"hidden_channels": 1536, "bwe_hidden_channels": 512}

_VOCODER_NAMES = {
    r"\bups\b": "upsamplers",
    "resblocks": "resnets",
    "conv_pre": "conv_in",
    "conv_post": "conv_out",
    "act_post": "act_out",
    r"downsample\.lowpass": "downsample",
}


def open_audio_vae(path: Path, model_config: ConfigFinder | None = None) -> Component:
    """Its decoder, with the latents' statistics."""
    role, anchor = "LTX-2's audio VAE", "decoder.mid.block_1.conv1.conv.weight"
    header = Header(open_weights(path), role, anchor, rename=lambda key: renamed(key, STATISTIC_NAMES))
    with config_errors(path, role):
        config = RELEASED_AUDIO | (own_config(path, role, "causality_axis") or _measured_vae(header))
        return config, header.present(audio_shapes(config), spare=lambda key: not key.startswith("decoder."))


def open_vocoder(path: Path, model_config: ConfigFinder | None = None) -> Component:
    """Since 2.3 it is two generators, of which the second extends the bandwidth."""
    role = "LTX-2's vocoder"
    anchors = (
        f"{owner}{name}.0.convs1.0.weight" for owner in ("bwe_generator.", "") for name in ("resnets", "resblocks")
    )
    header = Header(open_weights(path), role, *anchors, rename=lambda key: renamed(key, _VOCODER_NAMES))
    with config_errors(path, role):
        if not (config := own_config(path, role, "resnet_dilations")):
            if "mel_stft.mel_basis" in header.shapes:
                config = _measured_generator(header, "vocoder.")
                config |= {f"bwe_{name}": x for name, x in _measured_generator(header, "bwe_generator.").items()}
            else:
                config = _measured_generator(header, "")
        return config, header.present(vocoder_shapes(config), spare=nothing)


def audio_shapes(config: dict[str, Any]) -> Shapes:
    return MelDecoder.of(config).shapes()


def vocoder_shapes(config: dict[str, Any]) -> Shapes:
    return Vocoder.of(config).shapes()


def _measured_vae(header: Header) -> dict[str, Any]:
    levels = range(count(header.shapes, "decoder.up"))
    widths = [header.sizes(f"decoder.up.{n}.block.0.conv2.conv.weight", 4)[0] for n in levels]
    return {
        "latent_channels": header.sizes("decoder.conv_in.conv.weight", 4)[1],
        "base_channels": widths[0],
        "ch_mult": [width // widths[0] for width in widths],
        "num_res_blocks": count(header.shapes, "decoder.up.0.block") - 1,
    }


def _measured_generator(header: Header, owner: str) -> dict[str, Any]:
    """Strides and dilations leave no trace in a shape, and are the released ones."""
    blocks = range(count(header.shapes, f"{owner}resnets") // count(header.shapes, f"{owner}upsamplers"))
    return {
        "hidden_channels": header.sizes(f"{owner}conv_in.weight", 3)[0],
        "resnet_kernel_sizes": [header.sizes(f"{owner}resnets.{n}.convs1.0.weight", 3)[2] for n in blocks],
        "resnet_dilations": [[1, 3, 5][: count(header.shapes, f"{owner}resnets.{n}.convs1")] for n in blocks],
    }
