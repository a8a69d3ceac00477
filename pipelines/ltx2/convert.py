"""What `convert` writes of LTX-2, under the official names."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...engine.errors import InputError
from ...engine.weights.checkpoint import Checkpoint
from ...engine.weights.loader import open_weights
from ..models.convert import Contents, Entry
from ..text.tokenizers import JSON_TENSOR, PIECES_TENSOR
from .checkpoint import in_diffusers, in_official
from .files import reads_gemma
from .model import Ltx2Model
from .weights import GATE

_PROJECTION = "text_embedding_projection."


def open_model(name: str | None, overrides: dict[str, Path], options: dict[str, Any]) -> Ltx2Model:
    return Ltx2Model(name, overrides).for_recipe(options["recipe"])


def transformer(model: Ltx2Model, options: dict[str, Any]) -> Contents:
    """List the transformer's tensors, and those of the connectors and the text projection, which stay in 16 bits."""
    config, weights = model.transformer
    large = {f"transformer_blocks.{n}.{x}.weight" for n in range(config.layers) for x in config.block_linears}
    entries = [_official_entry(weights, key, key in large and GATE not in key) for key in weights.shapes]
    file = None if model.has_synthetic_transformer else open_weights(Path(weights.name))
    stated = {
        "config": file and file.metadata.get("config"),
        "model_version": f"{model.version}.0",
        "gemma_source_checkpoint": model.gemma_version and json.dumps({"gemma_version": model.gemma_version}),
        "h3gen_config": json.dumps(asdict(config)),
        "h3gen_recipe": model.recipe or options["recipe"],
        "h3gen_random": "true" if file is None else file.metadata.get("h3gen_random"),
    }
    metadata, notices = {name: value for name, value in stated.items() if value}, list(model.file_notices)
    try:
        settings, connectors = model.connectors
    except InputError as error:
        if "connectors" in model.overrides:
            raise
        return Contents(entries, metadata, notices=[*notices, f"the new file will hold no connectors: {error}"])
    entries += [_official_entry(connectors, key) for key in connectors.shapes]
    return Contents(entries, metadata | {"h3gen_connectors": json.dumps(settings)}, notices=notices)


def text_encoder(model: Ltx2Model) -> Contents:
    """List Gemma's tensors, and the tokenizer and the text projection if its file has them as tensors."""
    gemma = model.text_encoder
    weights, model_type = gemma.weights, gemma.config["model_type"].removesuffix("_text")
    entries = [Entry(weights, key, (f"model.{key}",), key.endswith("_proj.weight")) for key in weights.shapes]
    if (path := Path(weights.name)).exists():
        file = open_weights(path, reads_gemma)
        kept = re.compile(f"{_PROJECTION}|hf_asset__|{JSON_TENSOR}|{PIECES_TENSOR}")
        entries += [Entry(file, key, (key,)) for key in file.shapes if kept.match(key)]
    loses_tokenizer = gemma.tokenizer and not any(entry.key in (JSON_TENSOR, PIECES_TENSOR) for entry in entries)
    config = {"model_type": model_type, "gemma_version": gemma.version, "text_config": gemma.config}
    notices = ["the new file will hold no tokenizer, so give --tokenizer with it"] if loses_tokenizer else []
    return Contents(entries, {"gemma_config": json.dumps(config)}, notices=notices)


def _official_entry(weights: Checkpoint, key: str, large: bool = False) -> Entry:
    names = map(in_official, in_diffusers(key).keys)
    return Entry(
        weights, key, tuple(x if x.startswith(_PROJECTION) else f"model.diffusion_model.{x}" for x in names), large
    )
