"""Gemma 3 and Gemma 4 from any layout: token ids to the hidden states of every layer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...engine.errors import InputError
from ...engine.measure.record import Progress
from ...engine.weights.checkpoint import Checkpoint, Shapes, config_errors
from ...engine.weights.files import weight_files
from ...engine.weights.keymap import (
    ConfigFinder,
    Header,
    KeyMap,
    Stored,
    as_named,
    count,
    own_config,
    renamed,
    shared_config,
)
from ...engine.weights.loader import open_weights
from ..text.encoder import ANCHORS, EMBEDDING, TO_LLAMA_CPP, LanguageModel, layer_shapes, model_shapes
from ..text.tokenizers import GgufTokenizer, Tokenizer, tensor_tokenizer
from .files import reads_gemma

ROLE = "LTX-2's Gemma text encoder"
MODEL_TYPES = {3: "gemma3_text", 4: "gemma4_unified_text"}
FULL = "full_attention"
_12B = {
    "num_hidden_layers": 48,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "vocab_size": 262144,
    "sliding_window": 1024,
}
RELEASED: dict[int, dict[str, Any]] = {  # transformers' defaults give the rest
    3: _12B | {"model_type": MODEL_TYPES[3], "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    4: _12B
    | {"model_type": MODEL_TYPES[4], "global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
}
_TO_LLAMA_CPP = TO_LLAMA_CPP | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    "^norm": "output_norm",
}


def _full_layers(config: dict[str, Any]) -> list[int]:
    """The layers of Gemma 4 that see the whole prompt. Their heads are larger, and may use their keys as values."""
    last, layer_types = config["num_hidden_layers"] - 1, config.get("layer_types")
    return [n for n in range(last) if (layer_types[n] == FULL if layer_types else n % 6 == 5)] + [last]


def gemma_shapes(config: dict[str, Any]) -> Shapes:
    """The shape of every tensor of Gemma's language model."""
    norm = (config["hidden_size"],)
    own = {"pre_feedforward_layernorm.weight": norm, "post_feedforward_layernorm.weight": norm}
    layers = [layer_shapes(config) | own] * config["num_hidden_layers"]
    if config["model_type"] == MODEL_TYPES[4]:
        heads = {"head_dim": config["global_head_dim"], "num_key_value_heads": config["num_global_key_value_heads"]}
        full = layer_shapes(config | heads) | own
        if config["attention_k_eq_v"]:
            del full["self_attn.v_proj.weight"]
        numbers = _full_layers(config)
        layers = [(full if n in numbers else layer) | {"layer_scalar": (1,)} for n, layer in enumerate(layers)]
    return model_shapes(config, layers) | {"norm.weight": norm}


@dataclass(frozen=True)
class Gemma(LanguageModel):
    """LTX-2's text encoder, which runs one layer at a time."""

    version: str | None = None  # the name of a fine-tune; "" if its config has none, and None if it has no config
    tokenizer: Tokenizer | None = None  # the one inside its file

    @property
    def generation(self) -> int:
        return 4 if self.config["model_type"] == MODEL_TYPES[4] else 3

    @property
    def width(self) -> int:
        return self.config["hidden_size"]

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    def peak_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """The most device memory that a prompt of so many tokens takes."""
        return self._peak_bytes(tokens, 5 * tokens * self.config["intermediate_size"], dtype)

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[list[int]], device: torch.device, dtype: torch.dtype, progress: Progress
    ) -> list[Tensor]:
        """Each prompt's states [layers + 1, tokens, width] on the CPU: its embeddings, then each layer's output."""
        states = [torch.empty(self.layers + 1, len(ids), self.width, dtype=dtype) for ids in prompts]
        for stack, embeddings in zip(states, self._embed(prompts, device, dtype), strict=True):
            stack[0] = embeddings * torch.tensor(self.width**0.5).to(dtype)  # Gemma rounds its scale too
        model = self._empty_model("Gemma4UnifiedText" if self.generation == 4 else "Gemma3Text", device)
        norm = self._load(model.norm, "norm", device, dtype)
        for n, layer in enumerate(self._layers(model, device, dtype, progress)):
            for stack in (stack for stack in states if stack.numel()):
                x, positions = stack[n, None].to(device), torch.arange(stack.shape[1], device=device)[None]
                rope = model.rotary_emb(x, positions, model.config.layer_types[n])
                x = layer(x, position_embeddings=rope, shared_kv_states={})[0]
                stack[n + 1] = norm(x) if n + 1 == self.layers else x
        return states


def open_gemma(path: Path, model_config: ConfigFinder) -> Gemma:
    """Open Gemma from transformers', ComfyUI's or llama.cpp's files. Only headers and configs are read."""
    file = open_weights(path, reads_gemma)
    header = Header(file, ROLE, *ANCHORS)
    llama_cpp = EMBEDDING not in header.shapes
    key_map = _in_llama_cpp if llama_cpp else as_named
    if key_map("layers.0.post_feedforward_layernorm.weight").keys[0] not in header.shapes:
        raise InputError(f"{path} is a language model, but no Gemma; give --text-encoder the one that LTX-2 names")
    generation = 4 if key_map("layers.0.layer_scalar").keys[0] in header.shapes else 3
    with config_errors(path, ROLE):
        own = json.loads(file.metadata.get("gemma_config", "{}")) or own_config(path, ROLE, "text_config", "head_dim")
        shared = shared_config(model_config)
        if own and not _describes(own, generation):
            raise InputError(f"the config of {path} is not that of Gemma {generation}; restore it, or remove it")
        stated = own or (shared if _describes(shared, generation) else RELEASED[generation])
        config = _measured(header, key_map, dict(stated.get("text_config", stated)), generation)
        version = own.get("gemma_version", "") if own else None
        weights = header.present(gemma_shapes(config), key_map, spare=lambda key: not re.match("layers|blk", key))
    tokenizer = GgufTokenizer(weight_files(path, reads_gemma)[0]) if llama_cpp else tensor_tokenizer(file)
    gemma = Gemma(config, _NormsLessOne(weights) if llama_cpp and generation == 3 else weights, version, tokenizer)
    if generation == 4:
        require_version(gemma, shared.get("gemma_version"))
    return gemma


def require_version(gemma: Gemma, wanted: str | None) -> None:
    """Refuse a Gemma whose config says that it is not the fine-tune that the model was trained with."""
    if wanted and gemma.version not in (None, wanted):
        raise InputError(
            f"{gemma.weights.name} is {gemma.version or 'a stock Gemma'}, and this model was trained with the "
            f"fine-tuned {wanted}; give --text-encoder the one that was released with it"
        )


def _describes(config: dict[str, Any], generation: int) -> bool:
    return config.get("model_type") in (MODEL_TYPES[generation], MODEL_TYPES[generation].removesuffix("_text"))


def _measured(header: Header, key_map: KeyMap, stated: dict[str, Any], generation: int) -> dict[str, Any]:
    """The stated config, with the sizes that the tensors really have."""

    def stored(module: str) -> str:
        return key_map(f"{module}.weight").keys[0]

    def heads(layer: int) -> tuple[int, int, int]:
        """A layer's head size, and its numbers of query heads and of key heads."""
        (size,) = header.sizes(stored(f"layers.{layer}.self_attn.q_norm"), 1)
        queries, keys = (header.sizes(stored(f"layers.{layer}.self_attn.{x}_proj"), 2)[0] // size for x in "qk")
        return size, queries, keys

    config = stated | {"model_type": MODEL_TYPES[generation]}
    config["num_hidden_layers"] = layers = count(header.shapes, key_map("layers").keys[0])
    config["vocab_size"], config["hidden_size"] = header.sizes(stored("embed_tokens"), 2)
    config["intermediate_size"] = header.sizes(stored("layers.0.mlp.up_proj"), 2)[0]
    config["head_dim"], config["num_attention_heads"], config["num_key_value_heads"] = heads(0)
    if len(config.get("layer_types") or ()) != layers:
        config.pop("layer_types", None)
    if generation == 4:
        config.pop("per_layer_config", None)  # how later versions of transformers state the next two
        config["global_head_dim"], _, config["num_global_key_value_heads"] = heads(layers - 1)
        config["attention_k_eq_v"] = stored(f"layers.{layers - 1}.self_attn.v_proj") not in header.shapes
    return config


def _in_llama_cpp(name: str) -> Stored:
    return as_named(renamed(name, _TO_LLAMA_CPP))


class _NormsLessOne(Checkpoint):
    """Gemma 3's norms multiply by one plus their weight, and llama.cpp stores that sum."""

    def __init__(self, source: Checkpoint) -> None:
        self.name, self.identity, self.shapes = source.name, source.identity, source.shapes
        self.encodings, self._source = source.encodings, source

    def read(self, key: str, device: torch.device) -> Tensor:
        tensor = self._source.read(key, device)
        return tensor.float() - 1 if key.endswith("norm.weight") else tensor
