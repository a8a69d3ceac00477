"""The video decoders' tensors. Canonical names are the Fast VAE's, with q, k, v stacked and SwiGLU's gate first."""

from torch import Tensor

from ..engine.checkpoint import Shapes
from ..engine.keymap import KeyMap, Stored, swap_halves
from .config import FRAMES_A_LATENT, VideoConfig

_TO_DIFFUSERS = {
    "x_embedder": "proj_in",
    "blocks.": "transformer_blocks.",
    "to_out": "to_out.0",
    "ff.w1": "ff.net.0.proj",
    "ff.w2": "ff.net.2",
}


def decoder_shapes(config: VideoConfig) -> Shapes:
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
    key = name if name.startswith("post_quant_conv") else f"decoder.{name}"
    for ours, theirs in _TO_DIFFUSERS.items():
        key = key.replace(ours, theirs)
    if "to_qkv" in key:
        return Stored(tuple(key.replace("to_qkv", part) for part in ("to_q", "to_k", "to_v")))
    return Stored((key,), swap_halves if "ff.w1" in name else None)


def in_fast_file(config: VideoConfig, prefix: str) -> KeyMap:
    """These files interleave q, k and v head by head. ComfyUI's put a prefix on all but the first convolution."""

    def stack(x: Tensor) -> Tensor:
        return x.unflatten(0, (config.heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    def stored(name: str) -> Stored:
        return Stored(
            (name if name.startswith("post_quant_conv") else prefix + name,), stack if "to_qkv" in name else None
        )

    return stored
