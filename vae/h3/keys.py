"""The video decoders' tensors. Canonical names are the Fast VAE's, with q, k, v stacked and SwiGLU's gate first."""

from functools import partial

from ...engine.checkpoint import Shapes
from ...engine.headers import renamed
from ...engine.keymap import KeyMap, Stored, stack_heads, swap_halves
from .config import FRAMES_A_LATENT, VideoConfig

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
    key = renamed(_placed(name, "decoder.", "transformer_blocks."), _TO_DIFFUSERS)
    if "to_qkv" in key:
        return Stored(tuple(key.replace("to_qkv", part) for part in ("to_q", "to_k", "to_v")))
    return Stored((key,), swap_halves if "ff.w1" in name else None)


def in_fused_file(heads: int, prefix: str, blocks: str) -> KeyMap:
    """The original files and ComfyUI's, which all interleave q, k and v."""
    stack = partial(stack_heads, heads=heads)
    return lambda name: Stored((_placed(name, prefix, blocks),), stack if "to_qkv" in name else None)


def _placed(name: str, prefix: str, blocks: str) -> str:
    return name if name.startswith("post_quant_conv") else prefix + name.replace("blocks.", blocks)
