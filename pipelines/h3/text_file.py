"""Qwen3-VL from any layout: its language layers and its vision tower, under transformers' names with no prefix."""

import re
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint, config_errors
from ...engine.errors import InputError
from ...engine.headers import ConfigFinder, Header, as_named, count, own_config, renamed, shared_config
from ...engine.keymap import Reshaped, Stored
from ...engine.weights import open_weights
from ..text.language import ANCHORS, EMBEDDING, TO_LLAMA_CPP
from .places import CONDITION_LAYER, in_vision_tower, reads_text
from .text import ROLE, TextEncoder, text_shapes

RELEASED_VISION = {"deepstack_visual_indexes": [8, 16, 24], "num_heads": 16}  # what shapes cannot tell


def text_config(
    *, layers: int, width: int, hidden: int, heads: int, key_heads: int, head_size: int, vocabulary: int
) -> dict[str, Any]:
    """Qwen3-VL at these sizes. The released heads of 128 give RoPE sections of 24, 20 and 20."""
    third = head_size * 5 // 32
    sections = [head_size // 2 - 2 * third, third, third]
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections},
    }


def open_text_encoder(path: Path, model_config: ConfigFinder) -> tuple[TextEncoder, str | None]:
    """The encoder, and any sign that it is one of the other Qwens with the same layers."""
    file = open_weights(path, reads_text)
    header = Header(file, ROLE, *ANCHORS)
    key_map = as_named if EMBEDDING in header.shapes else _in_llama_cpp

    def sizes(layer: str, dimensions: int = 2) -> tuple[int, ...]:
        return header.sizes(key_map(f"{layer}.weight").keys[0], dimensions)

    vocabulary, width = sizes("embed_tokens")
    (head_size,) = sizes("layers.0.self_attn.q_norm", 1)
    config = text_config(
        layers=count(header.shapes, key_map("layers").keys[0]),
        width=width,
        hidden=sizes("layers.0.mlp.up_proj")[0],
        heads=sizes("layers.0.self_attn.q_proj")[0] // head_size,
        key_heads=sizes("layers.0.self_attn.k_proj")[0] // head_size,
        head_size=head_size,
        vocabulary=vocabulary,
    )
    with config_errors(path, ROLE):
        if stated := own_config(path, ROLE, "text_config", "head_dim"):
            if not stated.get("model_type", "qwen3_vl").startswith("qwen3_vl"):
                raise InputError(f"{path} is a {stated['model_type']} model; give --text-encoder H3's Qwen3-VL")
            config = stated.get("text_config", stated)
        elif (shared := shared_config(model_config).get("text_config", {})).get("head_dim") == head_size:
            config = shared | {name: x for name, x in config.items() if name != "rope_parameters"}
        weights = header.present(
            text_shapes(config), key_map, spare=lambda key: not (re.match("layers|blk", key) and reads_text(key))
        )
        encoder = TextEncoder.checked(config, weights)
    if config["num_hidden_layers"] < CONDITION_LAYER:
        return encoder, f"has fewer than {CONDITION_LAYER} layers"
    whole = path.is_file() and EMBEDDING in header.shapes  # shards and llama.cpp's files keep the tower apart
    return encoder, "has no vision tower" if whole and not any(map(in_vision_tower, file.shapes)) else None


def open_vision_tower(path: Path, model_config: ConfigFinder) -> tuple[dict[str, Any], Checkpoint]:
    role = "a text encoder with Qwen3-VL's vision tower, which pictures need"
    header = Header(_unfolded(open_weights(path, in_vision_tower)), role, "patch_embed.proj.weight")
    width, channels, frames, patch, _ = header.sizes("patch_embed.proj.weight", 5)
    measured = {
        "depth": count(header.shapes, "blocks"),
        "hidden_size": width,
        "in_channels": channels,
        "temporal_patch_size": frames,
        "patch_size": patch,
        "intermediate_size": header.sizes("blocks.0.mlp.linear_fc1.weight", 2)[0],
        "out_hidden_size": header.sizes("merger.linear_fc2.weight", 2)[0],
        "num_position_embeddings": header.sizes("pos_embed.weight", 2)[0],
    }
    with config_errors(path, ROLE):
        stated = own_config(path, ROLE, "text_config", "head_dim") or shared_config(model_config)
        config = stated.get("vision_config", RELEASED_VISION) | measured
        if max(config["deepstack_visual_indexes"], default=0) >= config["depth"]:
            raise InputError(f"the vision tower in {path} has other sizes than H3's; put its config.json beside it")
    return config, header.present(header.shapes)


def _unfolded(file: Checkpoint) -> Checkpoint:
    """GGUF has at most four dimensions, so there the patch embedding's three colours are folded into its rows."""
    patches = {key: shape for key, shape in file.shapes.items() if key.endswith("patch_embed.proj.weight")}
    folded = {key: shape for key, shape in patches.items() if len(shape) == 4 and shape[0] % 3 == 0}
    return Reshaped(file, {key: (rows // 3, 3, *rest) for key, (rows, *rest) in folded.items()})


def _in_llama_cpp(name: str) -> Stored:
    return as_named(renamed(name, TO_LLAMA_CPP))
