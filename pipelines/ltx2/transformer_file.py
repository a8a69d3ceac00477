"""The transformer from any layout: its version, its sizes, and its weights under canonical names."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint, config_errors
from ...engine.headers import ConfigFinder, Header, count, own_config, shared_config
from ...engine.weights import open_weights
from . import keys
from .config import FIXED, Ltx2Config

ROLE = "LTX-2's transformer"
BLOCK = "transformer_blocks.0"

_OTHER_COMPONENTS = re.compile(r"(video|audio)_connector\.|(video_|audio_)?text_proj_in\.|(audio_)?vae\.|vocoder\.")
_OFFICIAL_FIELDS = {
    "positional_embedding_theta": "rope_theta",
    "av_ca_timestep_scale_multiplier": "cross_attn_timestep_scale_multiplier",
}


@dataclass(frozen=True)
class Ltx2TransformerFile:
    config: Ltx2Config
    weights: Checkpoint
    gemma_version: str | None = None  # of the fine-tune that it was trained with
    facts: dict[str, Any] = field(default_factory=dict)  # for the run record
    notices: list[str] = field(default_factory=list)

    @property
    def version(self) -> str:
        return "2.0" if not self.config.gated else "2.3" if self.config.ff_bias else "2.5"


def official_config(metadata: Mapping[str, str]) -> dict[str, Any]:
    """What an official file says of its transformer and connectors. Many repacks drop it."""
    return dict(json.loads(metadata.get("config", "{}")).get("transformer", {}))


def open_transformer(path: Path, model_config: ConfigFinder) -> Ltx2TransformerFile:
    file = open_weights(path)
    header = Header(file, ROLE, f"{BLOCK}.audio_to_video_attn.to_q.weight", rename=keys.to_diffusers)
    with config_errors(path, ROLE):
        own = own_config(path, ROLE, "audio_num_attention_heads")
        if "h3gen_config" in file.metadata:
            config = Ltx2Config(**json.loads(file.metadata["h3gen_config"]))
        elif own and path.is_dir():  # its weights are held to its sizes
            config = Ltx2Config.from_diffusers(own)
        else:
            official = {_OFFICIAL_FIELDS.get(name, name): x for name, x in official_config(file.metadata).items()}
            config = Ltx2Config.from_diffusers(_measured(header, FIXED | (official or own), model_config))
        for block in range(config.layers):  # before listing the tensors of however many it claims
            header.sizes(f"transformer_blocks.{block}.scale_shift_table", 2)
        weights = header.present(config.shapes(), keys.in_diffusers, spare=_OTHER_COMPONENTS.match)
        gemma = dict(json.loads(file.metadata.get("gemma_source_checkpoint", "{}"))).get("gemma_version")
    layout = "original" if any("patchify_proj" in key for key in file.shapes) else "diffusers"
    notices = [f"{path} has random weights, and draws noise"] * ("h3gen_random" in file.metadata)
    return Ltx2TransformerFile(config, weights, gemma, {"transformer": str(path), "layout": layout}, notices)


def _measured(header: Header, stated: dict[str, Any], model_config: ConfigFinder) -> dict[str, Any]:
    """`stated`, with what the tensors tell, under diffusers' names."""
    gated, captioned = f"{BLOCK}.attn1.to_gate_logits.weight" in header.shapes, "caption_projection.linear_1.weight"
    config = stated | {
        "num_layers": count(header.shapes, "transformer_blocks"),
        "gated_attn": gated,
        "perturbed_attn": gated,
        "cross_attn_mod": f"{BLOCK}.prompt_scale_shift_table" in header.shapes,
        "ff_bias": f"{BLOCK}.ff.net.2.bias" in header.shapes,
        "use_keyframes_abs_pos_embedding": "keyframes_abs_pos_embedding" in header.shapes,
        "use_prompt_embeddings": captioned in header.shapes,
        "caption_channels": header.shapes.get(captioned, (0,))[-1],
    }
    for stream, usual in ("", Ltx2Config.head_size), ("audio_", Ltx2Config.audio_head_size):
        width, config[f"{stream}in_channels"] = header.sizes(f"{stream}proj_in.weight", 2)
        heads = count_heads(header, f"{BLOCK}.{stream}attn1", stream, stated, model_config, usual)
        config |= {f"{stream}num_attention_heads": heads, f"{stream}attention_head_dim": width // heads}
    return config


def count_heads(
    header: Header, attention: str, prefix: str, stated: dict[str, Any], model_config: ConfigFinder, usual: int
) -> int:
    """Each has a gate, since 2.3. Before that only their size tells: the file's, the model's, or the usual."""
    if (gates := f"{attention}.to_gate_logits.weight") in header.shapes:
        return header.sizes(gates, 2)[0]
    width, field = header.sizes(f"{attention}.to_q.weight", 2)[0], f"{prefix}attention_head_dim"
    if not (size := stated.get(field)):
        shared = shared_config(model_config)  # which may be of another version
        size = shared[field] if shared.get(field, 0) * shared.get(f"{prefix}num_attention_heads", 0) == width else usual
    if width % size:
        raise ValueError(f"a width of {width} cannot have heads of {size}")
    return width // size
