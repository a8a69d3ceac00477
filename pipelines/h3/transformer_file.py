"""The transformer from any layout: its sizes, the order of its fused rows, and its weights under canonical names."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint, config_errors
from ...engine.errors import InputError
from ...engine.headers import ConfigFinder, Header, as_named, count, own_config, shared_config
from ...engine.keymap import KeyMap, Stored, stack_heads
from ...engine.weights import open_weights
from ..lora_spec import QKV_ORDERS
from . import keys, qkv_order
from .config import PATCH, H3Config
from .places import PARTITIONS, partition_of

ROLE = "H3's transformer (variants such as HyperFlow-Flash, PDD and p-h3-image are not)"
QKV_LAYOUTS = "auto", *QKV_ORDERS
ANCHORS = "audio_patch_proj.weight", "context_embedder.weight"

# Our fields, under the names that diffusers' config and the original one give them.
_SIZES: dict[str, tuple[str, ...]] = {
    "layers": ("num_layers",),
    "refiner_layers": ("num_refiner_layers", "token_refiner_num_layers"),
    "width": ("hidden_size",),
    "heads": ("num_attention_heads",),
    "head_size": ("attention_head_dim",),
    "hidden": ("ffn_dim", "ffn_hidden_size"),
    "video_channels": ("in_channels", "latents_dim"),
    "audio_channels": ("audio_in_channels", "audio_latents_dim"),
    "text_width": ("text_dim",),
}
_CONSTANTS: dict[str, tuple[str, ...]] = {
    "rope_frequencies": ("rope_freq_dim", "rope_inv_freq_len"),
    "rope_theta": ("rope_theta",),
    "eps": ("norm_eps",),
    "qk_eps": ("qk_norm_eps",),
    "final_eps": ("final_norm_eps",),
}
_SPARE = re.compile(r"rope\.inv_freq|comfy_attention|to_gate_compress|adaln_basis|adaln_mean")


@dataclass(frozen=True)
class H3TransformerFile:
    config: H3Config
    weights: Checkpoint
    facts: dict[str, Any]  # for the run record
    notices: list[str]


def open_transformer(path: Path, model_config: ConfigFinder, qkv_layout: str) -> H3TransformerFile:
    file = open_weights(path)
    header = Header(file, ROLE, *ANCHORS)
    fused = ANCHORS[0] in header.shapes
    key_map = as_named if fused else partial(_in_diffusers, folded="norm_out.folded_bias" in header.shapes)
    config = _measured(header, key_map)
    with config_errors(path, "H3's transformer"):
        config = _as_stated(config, path, file.metadata, model_config)
    if "rope.inv_freq" in header.shapes:
        config = replace(config, rope_frequencies=header.sizes("rope.inv_freq", 1)[0])
    if not 0 < 6 * config.rope_frequencies <= config.head_size:
        raise InputError(f"the heads of {path} cannot take {config.rope_frequencies} RoPE frequencies; use {ROLE}")
    shapes = keys.transformer_shapes(config)
    weights = header.present(shapes, key_map, spare=_SPARE.search)

    stated = None if qkv_layout == "auto" else qkv_layout
    if fused:
        (order, evidence, _), notices = qkv_order.of_transformer(path, file, weights, config, stated)
    else:
        order, evidence = "separate", "tensor names"
        notices = [f"--qkv-layout is not used: {path} holds q, k and v apart"] if stated else []
    if order == "interleaved":
        stack = partial(stack_heads, heads=config.heads)
        weights = header.present(shapes, lambda name: Stored((name,), stack if "qkv_proj" in name else None))
    if any("to_gate_compress" in key for key in header.shapes):
        notices.append(f"{path} was trained for VSA attention, which h3gen lacks; its to_gate_compress is not used")
    if "h3gen_random" in file.metadata:
        notices.append(f"{path} has random weights, and draws noise")

    partition = file.metadata.get("partition", "").lower()
    facts = {
        "transformer": str(path),
        "layout": "original" if fused else "diffusers",
        "pruned": config.pruned,
        "partition": partition if partition in PARTITIONS else partition_of(path),
        "qkv_layout": order,
        "qkv_evidence": evidence,
    }
    return H3TransformerFile(config, weights, facts, notices)


def _in_diffusers(name: str, folded: bool) -> Stored:
    """Pruned models keep AdaLN's biases beside its linears."""
    stored = keys.in_diffusers(name)
    if folded and name.endswith("adaln_proj.linear.bias"):
        return as_named(stored.keys[0].replace("linear.bias", "folded_bias"))
    return stored


def _measured(header: Header, key_map: KeyMap) -> H3Config:
    def stored(name: str) -> str:
        return key_map(name).keys[0]

    def sizes(layer: str, dimensions: int = 2) -> tuple[int, ...]:
        return header.sizes(stored(f"{layer}.weight"), dimensions)

    width, patch = sizes("video_patch_proj")
    (head_size,) = sizes("blocks.0.attn.q_norm", 1)
    config = H3Config(
        layers=count(header.shapes, stored("blocks")),
        refiner_layers=count(header.shapes, stored("token_refiner.blocks")),
        width=width,
        heads=sizes("blocks.0.attn.out_proj")[1] // head_size,
        head_size=head_size,
        hidden=sizes("blocks.0.mlp.fc2")[1],
        video_channels=patch // PATCH**2,
        audio_channels=sizes("audio_patch_proj")[1],
        text_width=sizes("condition_proj")[1],
        time_width=sizes("final_layer.adaln_proj.linear")[1],
    )
    if stored(keys.CURVE) in header.shapes:
        return replace(config, curve_points=header.sizes(stored(keys.CURVE), 2)[0])
    time_hidden, time_features = sizes("time_embedder.proj_in")
    return replace(config, time_hidden=time_hidden, time_features=time_features)


def _as_stated(config: H3Config, path: Path, metadata: Mapping[str, str], model_config: ConfigFinder) -> H3Config:
    """What shapes cannot tell. A folder's own config gives the sizes too, so that its weights are held to them."""
    names: dict[str, tuple[str, ...]]
    if "h3gen_config" in metadata:
        stated, names = json.loads(metadata["h3gen_config"]), {field: (field,) for field in _CONSTANTS}
    else:
        stated = own_config(path, ROLE, "time_embed_dim")
        names = _CONSTANTS | _SIZES if path.is_dir() and stated else _CONSTANTS
        stated = stated or shared_config(model_config)
    if list(stated.get("patch_size", [1, PATCH, PATCH])) != [1, PATCH, PATCH]:
        raise InputError(f"the patch of {path} is {stated['patch_size']}, not [1, 2, 2]; use MiniMax H3's transformer")
    given = {field: stated[name] for field in names for name in names[field] if name in stated}
    return replace(config, **{field: type(getattr(config, field))(x) for field, x in given.items()})
