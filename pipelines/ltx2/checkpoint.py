"""LTX-2's transformer from any layout: its version, its sizes, and its weights under diffusers' names."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...engine.weights.checkpoint import Checkpoint, config_errors
from ...engine.weights.keymap import ConfigFinder, Header, Stored, count, own_config, shared_config
from ...engine.weights.loader import open_weights
from .config import FIXED, Ltx2Config

ROLE = "LTX-2's transformer"
BLOCK = "transformer_blocks.0"

_OTHER_COMPONENTS = re.compile(r"(video|audio)_connector\.|(video_|audio_)?text_proj_in\.|(audio_)?vae\.|vocoder\.")
_OFFICIAL_FIELDS = {
    "positional_embedding_theta": "rope_theta",
    "av_ca_timestep_scale_multiplier": "cross_attn_timestep_scale_multiplier",
}
# Segments of the official names, with what diffusers has in their place.
_TO_DIFFUSERS = {
    "q_norm": "norm_q",
    "k_norm": "norm_k",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
    "text_embedding_projection.aggregate_embed": "text_proj_in",
}
for _prefix, _modality in ("", "video"), ("audio_", "audio"):
    _TO_DIFFUSERS |= {
        f"{_prefix}patchify_proj": f"{_prefix}proj_in",
        f"{_prefix}adaln_single": f"{_prefix}time_embed",
        f"{_prefix}prompt_adaln_single": f"{_prefix}prompt_adaln",
        f"scale_shift_table_a2v_ca_{_modality}": f"{_modality}_a2v_cross_attn_scale_shift_table",
        f"av_ca_{_modality}_scale_shift_adaln_single": f"av_cross_attn_{_modality}_scale_shift",
        f"{_modality}_embeddings_connector.transformer_1d_blocks": f"{_modality}_connector.transformer_blocks",
        f"{_modality}_embeddings_connector.learnable_registers": f"{_modality}_connector.learnable_registers",
        f"text_embedding_projection.{_modality}_aggregate_embed": f"{_modality}_text_proj_in",
    }


def _renamer(names: dict[str, str]) -> Callable[[str], str]:
    """Make a function that renames whole segments of a key, since several of the names are parts of others."""
    pattern = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, names))})(?![^.])")
    return lambda key: pattern.sub(lambda found: names[found[0]], key)


to_diffusers = _renamer(_TO_DIFFUSERS)
in_official = _renamer({name: official for official, name in _TO_DIFFUSERS.items()})


def in_diffusers(name: str) -> Stored:
    """Map a canonical name to diffusers' layout, which differs only in keeping q, k and v apart."""
    if stacked := re.search(r"\.to_(qkv|kv)\.", name):
        return Stored(tuple(name.replace(stacked[0], f".to_{part}.") for part in stacked[1]))
    return Stored((name,))


@dataclass(frozen=True)
class Ltx2TransformerFile:
    """A transformer whose headers have been read and checked."""

    config: Ltx2Config
    weights: Checkpoint
    gemma_version: str | None = None  # of the Gemma fine-tune that it was trained with
    facts: dict[str, Any] = field(default_factory=dict)  # for the run record
    notices: list[str] = field(default_factory=list)

    @property
    def version(self) -> str:
        return "2.0" if not self.config.gated else "2.3" if self.config.ff_bias else "2.5"


def open_transformer(path: Path, model_config: ConfigFinder) -> Ltx2TransformerFile:
    """Open a transformer from its headers, also within a file that holds other components."""
    file = open_weights(path)
    header = Header(file, ROLE, f"{BLOCK}.audio_to_video_attn.to_q.weight", rename=to_diffusers)
    with config_errors(path, ROLE):
        own = own_config(path, ROLE, "audio_num_attention_heads")
        if "h3gen_config" in file.metadata:
            config = Ltx2Config(**json.loads(file.metadata["h3gen_config"]))
        elif own and path.is_dir():  # its weights are held to its sizes
            config = Ltx2Config.from_diffusers(own)
        else:
            official = {_OFFICIAL_FIELDS.get(name, name): x for name, x in official_config(file.metadata).items()}
            config = Ltx2Config.from_diffusers(_config_from_shapes(header, FIXED | (official or own), model_config))
        for block in range(config.layers):  # before listing the tensors of however many it claims
            header.sizes(f"transformer_blocks.{block}.scale_shift_table", 2)
        weights = header.present(config.shapes(), in_diffusers, spare=_OTHER_COMPONENTS.match)
        gemma = dict(json.loads(file.metadata.get("gemma_source_checkpoint", "{}"))).get("gemma_version")
    layout = "original" if any("patchify_proj" in key for key in file.shapes) else "diffusers"
    notices = [f"{path} has random weights, and draws noise"] if "h3gen_random" in file.metadata else []
    return Ltx2TransformerFile(config, weights, gemma, {"transformer": str(path), "layout": layout}, notices)


def official_config(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Read the config of the transformer and connectors from an official file's metadata. Many repacks drop it."""
    return dict(json.loads(metadata.get("config", "{}")).get("transformer", {}))


def _config_from_shapes(header: Header, stated: dict[str, Any], model_config: ConfigFinder) -> dict[str, Any]:
    """Complete a config, under diffusers' names, with what the tensors' shapes tell."""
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
    for prefix, usual in ("", Ltx2Config.head_size), ("audio_", Ltx2Config.audio_head_size):
        width, config[f"{prefix}in_channels"] = header.sizes(f"{prefix}proj_in.weight", 2)
        heads = count_heads(header, f"{BLOCK}.{prefix}attn1", prefix, stated, model_config, usual)
        config |= {f"{prefix}num_attention_heads": heads, f"{prefix}attention_head_dim": width // heads}
    return config


def count_heads(
    header: Header, attention: str, prefix: str, stated: dict[str, Any], model_config: ConfigFinder, usual: int
) -> int:
    """Count an attention's heads: by their gates since 2.3, else by the file's, the model's or the usual head size."""
    if (gates := f"{attention}.to_gate_logits.weight") in header.shapes:
        return header.sizes(gates, 2)[0]
    width, field = header.sizes(f"{attention}.to_q.weight", 2)[0], f"{prefix}attention_head_dim"
    if not (size := stated.get(field)):
        shared = shared_config(model_config)  # which may be of another version
        size = shared[field] if shared.get(field, 0) * shared.get(f"{prefix}num_attention_heads", 0) == width else usual
    if width % size:
        raise ValueError(f"a width of {width} cannot have heads of {size}")
    return width // size
