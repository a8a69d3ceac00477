"""The transformer's tensors. Canonical names are the original release's, with q, k, v stacked and the gate first."""

from ...engine.checkpoint import Shapes
from ...engine.headers import renamed
from ...engine.keymap import Stored, swap_halves
from .config import PATCH, H3Config

CURVE = "adaln_t_table"

_TO_DIFFUSERS = {
    CURVE: "time_embedder.table",
    r"time_embedder\.proj_in": "time_embedder.linear_1",
    r"time_embedder\.proj_out": "time_embedder.linear_2",
    r"video_patch_proj": "proj_in",
    r"audio_patch_proj": "audio_proj_in",
    r"condition_proj": "context_embedder",
    r"^blocks": "transformer_blocks",
    r"token_refiner\.blocks": "token_refiner.refiner_blocks",
    r"([qk])_norm": r"norm_\1",
    r"out_proj": "to_out.0",
    r"mlp\.fc1": "ff.net.0.proj",
    r"mlp\.fc2": "ff.net.2",
    r"final_layer\.norm": "norm_out.norm",
    r"final_layer\.adaln_proj": "norm_out",
    r"final_layer\.video_out": "proj_out",
    r"final_layer\.audio_out": "audio_proj_out",
}


def transformer_shapes(config: H3Config) -> Shapes:
    width, video = config.width, config.video_channels * PATCH**2
    time_embedder = {
        "time_embedder.proj_in": (config.time_hidden, config.time_features),
        "time_embedder.proj_out": (config.time_width, config.time_hidden),
    }
    biased = {
        "video_patch_proj": (width, video),
        "audio_patch_proj": (width, config.audio_channels),
        "condition_proj": (width, config.text_width),
        **({} if config.pruned else time_embedder),
        "final_layer.adaln_proj.linear": (2 * width, config.time_width),
        "final_layer.video_out": (video, width),
        "final_layer.audio_out": (config.audio_channels, width),
        **{f"blocks.{n}.adaln_proj.linear": (3 * 6 * width, config.time_width) for n in range(config.layers)},
    }
    block = {
        "norm1": (width,),
        "attn.qkv_proj": (3 * config.attention_width, width),
        "attn.q_norm": (config.head_size,),
        "attn.k_norm": (config.head_size,),
        "attn.out_proj": (width, config.attention_width),
        "norm2": (width,),
        "mlp.fc1": (2 * config.hidden, width),
        "mlp.fc2": (width, config.hidden),
    }
    blocks = [f"blocks.{n}" for n in range(config.layers)]
    blocks += [f"token_refiner.blocks.{n}" for n in range(config.refiner_layers)]
    return {
        **{f"{name}.weight": shape for name, shape in biased.items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
        **{f"{prefix}.{name}.weight": shape for prefix in blocks for name, shape in block.items()},
        "token_refiner.final_norm.weight": (width,),
        "final_layer.norm.weight": (width,),
        **({CURVE: (config.curve_points, config.time_width)} if config.pruned else {}),
    }


def in_diffusers(name: str) -> Stored:
    key = renamed(name, _TO_DIFFUSERS)
    if "qkv_proj" in key:
        return Stored(tuple(key.replace("qkv_proj", part) for part in ("to_q", "to_k", "to_v")))
    return Stored((key,), swap_halves if "mlp.fc1" in name else None)
