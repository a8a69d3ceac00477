"""H3's text encoder, Qwen3-VL: opening it from any layout, and running its language layers on a prompt."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ...engine.errors import InputError
from ...engine.measure.record import Progress
from ...engine.numerics import require_finite
from ...engine.weights.checkpoint import Checkpoint, Shapes, anything, config_errors, require_shapes
from ...engine.weights.keymap import (
    ConfigFinder,
    Header,
    Reshaped,
    Stored,
    as_named,
    count,
    own_config,
    renamed,
    shared_config,
)
from ...engine.weights.loader import open_weights
from ..text.encoder import ANCHORS, EMBEDDING, TO_LLAMA_CPP, WRONG_TOKENIZER, LanguageModel, layer_shapes, model_shapes
from .encoders import Sight
from .files import CONDITION_LAYER, in_vision_tower, reads_text

ROLE = "H3's Qwen3-VL text encoder"
RUN_ROWS = 4096  # references bring tens of thousands of rows, whose temporaries would fill a small card


def text_shapes(config: dict[str, Any]) -> Shapes:
    """The language model's tensors that H3 uses."""
    return model_shapes(config, [layer_shapes(config)] * min(CONDITION_LAYER, config["num_hidden_layers"]))


class TextEncoder(LanguageModel):
    @classmethod
    def checked(cls, config: dict[str, Any], weights: Checkpoint) -> Self:
        config = config.get("text_config", config)
        require_shapes(weights, text_shapes(config), ROLE, spare=anything)
        return cls(config, weights)

    def peak_bytes(self, rows: int, dtype: torch.dtype) -> int:
        stream, queries = self.config["hidden_size"], self.config["num_attention_heads"] * self.config["head_dim"]
        running = max(4.5 * rows * queries, rows * stream + 3 * min(rows, RUN_ROWS) * self.config["intermediate_size"])
        return self._peak_bytes(rows, running, dtype)

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Sequence[int | Sight]], device: torch.device, dtype: torch.dtype, progress: Progress
    ) -> list[Tensor]:
        """Each prompt's [rows, width] on the CPU. A sight takes a row for each of its tokens."""
        if not all(prompts):
            raise InputError(WRONG_TOKENIZER)
        words = self._embedded([[x for x in tokens if isinstance(x, int)] for tokens in prompts], device, dtype)
        runs = [_Prompt(tokens, embedded) for tokens, embedded in zip(prompts, words, strict=True)]
        model = self._empty(
            "Qwen3VLText", device, num_hidden_layers=min(CONDITION_LAYER, self.config["num_hidden_layers"])
        )
        for n, layer in enumerate(self._layers(model, device, dtype, progress)):
            for part in (layer.input_layernorm, layer.post_attention_layernorm, layer.self_attn.q_norm, layer.mlp):
                part.forward = partial(_in_runs, part.forward)
            for run in runs:
                run.through(layer, n, model.rotary_emb, device)
                if len(runs) > 1:
                    run.states = run.states.cpu()
        for run in runs:
            require_finite(run.states, "the encode stage", "check the text encoder's files")
        return [run.states.cpu() for run in runs]


class _Prompt:
    """On its way through the layers."""

    def __init__(self, tokens: Sequence[int | Sight], words: Tensor) -> None:
        self._positions, self._seen = _places(tokens)
        self.states = words.new_empty(len(self._seen), words.shape[1])
        self.states[~self._seen] = words
        self._added: list[Tensor] = []  # to the sights' rows, after each of the first layers
        if sights := [token.features for token in tokens if isinstance(token, Sight)]:
            self.states[self._seen], *self._added = torch.cat(sights, 1)

    def through(self, layer: Any, n: int, rope: Any, device: torch.device) -> None:
        x = self.states = self.states.to(device)
        self.states = layer(x[None], position_embeddings=rope(x, self._positions[:, None].to(device)))[0]
        if n < len(self._added):
            self.states[self._seen.to(device)] += self._added[n].to(device)


def _places(tokens: Sequence[int | Sight]) -> tuple[Tensor, Tensor]:
    """Each row's position [3, rows] as (t, h, w), and whether it belongs to a sight."""
    places, seen, start = [], [], 0
    for token in tokens:
        down, across = token.grid if isinstance(token, Sight) else (1, 1)
        places += [(start, start + y, start + x) for y in range(down) for x in range(across)]
        seen += [isinstance(token, Sight)] * (down * across)
        start += max(down, across)
    return torch.tensor(places).T, torch.tensor(seen)


def _in_runs(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    for start in range(0, x.shape[1], RUN_ROWS):
        out[:, start : start + RUN_ROWS] = forward(x[:, start : start + RUN_ROWS])
    return out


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
