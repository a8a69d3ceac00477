"""The connectors from any layout. Their blocks and the text projection may come from two files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint, config_errors
from ...engine.headers import Component, ConfigFinder, Header, count, own_config
from ...engine.keymap import Joined
from ...engine.weights import open_weights
from .connectors import connector_shapes
from .keys import in_official, to_diffusers
from .transformer_file import count_heads, official_config

ROLE = "LTX-2's connectors"

_WIDTH, _STATES = 3840, 49  # of Gemma 12B
_HEAD_SIZE = 128
_BLOCKS = ("video_connector.learnable_registers",)
_PROJECTIONS = "video_text_proj_in.weight", "text_proj_in.weight"


def open_connectors(
    of_blocks: Path, of_projection: Path, text_width: Callable[[], int], model_config: ConfigFinder
) -> Component:
    """`text_width` gives Gemma's, which the shape of a projection of another size than the released does not tell."""
    files = {path: open_weights(path) for path in (of_blocks, of_projection)}
    blocks, projection = (
        Header(files[path], ROLE, *map(in_official, anchors), *anchors, rename=to_diffusers)
        for path, anchors in ((of_blocks, _BLOCKS), (of_projection, _PROJECTIONS))
    )
    metadata = files[of_blocks].metadata
    with config_errors(of_blocks, ROLE):
        config = json.loads(metadata.get("h3gen_connectors", "{}"))
        config = config or own_config(of_blocks, ROLE, "text_proj_in_factor")
        config = config or _measured(blocks, projection, official_config(metadata), text_width, model_config)
        shapes = connector_shapes(config)

    def part(header: Header, mark: str) -> Checkpoint:
        return header.present({key: x for key, x in shapes.items() if mark in key}, spare=lambda key: mark not in key)

    return config, Joined(part(blocks, "_connector."), part(projection, "text_proj_in."))


def _measured(
    blocks: Header,
    projection: Header,
    official: dict[str, Any],
    text_width: Callable[[], int],
    model_config: ConfigFinder,
) -> dict[str, Any]:
    apart = _PROJECTIONS[0] in projection.shapes
    name = _PROJECTIONS[0 if apart else 1]
    outputs, features = projection.sizes(name, 2)
    caption = outputs if not apart else _WIDTH if features == _WIDTH * _STATES else text_width()
    config = {
        "caption_channels": caption,
        "text_proj_in_factor": features // caption,
        "per_modality_projections": apart,
        "proj_bias": name.replace("weight", "bias") in projection.shapes,
        "rope_type": official.get("rope_type", "split"),
        "connector_rope_base_seq_len": official.get("connector_positional_embedding_max_pos", [4096])[0],
    }
    for stream in "video", "audio":
        connector, attention = f"{stream}_connector", f"{stream}_connector.transformer_blocks.0.attn1"
        registers, width = blocks.sizes(f"{connector}.learnable_registers", 2)
        stated = {f"{connector}_attention_head_dim": official.get("connector_attention_head_dim")} | official
        heads = count_heads(blocks, attention, f"{connector}_", stated, model_config, _HEAD_SIZE)
        config |= {
            f"{connector}_num_attention_heads": heads,
            f"{connector}_attention_head_dim": width // heads,
            f"{connector}_num_layers": count(blocks.shapes, f"{connector}.transformer_blocks"),
            f"{connector}_num_learnable_registers": registers,
            f"{stream}_gated_attn": f"{attention}.to_gate_logits.weight" in blocks.shapes,
            f"{stream}_hidden_dim": width,
        }
    return config
