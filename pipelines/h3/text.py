"""Prompt to text states: Qwen3-VL's language layers, called from transformers with one layer in memory at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.checkpoint import Checkpoint, Shapes, require_shapes
from ...engine.errors import InputError
from ...engine.numerics import require_finite
from ...engine.record import Progress
from .places import CONDITION_LAYER
from .vision import Sight

EMBEDDING = "embed_tokens.weight"
DECODING_BYTES = 10  # for each value of a quantised weight, while it is read
RUN_ROWS = 4096  # references bring tens of thousands of rows, whose temporaries would fill a small card


def text_shapes(config: dict[str, Any]) -> Shapes:
    """The language model's tensors that H3 uses."""
    width, hidden, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    layers = range(min(CONDITION_LAYER, config["num_hidden_layers"]))
    shapes = {f"layers.{n}.{name}.weight": shape for n in layers for name, shape in layer.items()}
    return {EMBEDDING: (config["vocab_size"], width), **shapes}


@dataclass(frozen=True)
class TextEncoder:
    config: dict[str, Any]  # the language model's
    weights: Checkpoint

    @classmethod
    def checked(cls, config: dict[str, Any], weights: Checkpoint) -> "TextEncoder":
        config = config.get("text_config", config)
        require_shapes(weights, text_shapes(config), "H3's Qwen3-VL text encoder", others_allowed=True)
        return cls(config, weights)

    def peak_bytes(self, rows: int, dtype: torch.dtype) -> int:
        """On the device: the embedding table, or one layer as it is read or as it runs."""
        sizes = {key: math.prod(shape) for key, shape in text_shapes(self.config).items()}
        layer = [size for key, size in sizes.items() if key.startswith("layers.0.")]
        reading = DECODING_BYTES if self.weights.encodings else 2
        table = 0 if EMBEDDING in self.weights.encodings else 2 * sizes[EMBEDDING]
        stream, queries = self.config["hidden_size"], self.config["num_attention_heads"] * self.config["head_dim"]
        running = max(4.5 * rows * queries, rows * stream + 3 * min(rows, RUN_ROWS) * self.config["intermediate_size"])
        held = (sum(layer) + 3 * rows * stream) * dtype.itemsize
        return max(
            table + rows * stream * dtype.itemsize, held + max(max(layer) * reading, int(running * dtype.itemsize))
        )

    @torch.no_grad()
    def __call__(
        self, tokens: Sequence[int | Sight], where: torch.device, dtype: torch.dtype, progress: Progress
    ) -> Tensor:
        """[rows, width] on the CPU. A sight takes a row for each of its tokens."""
        ids = [token for token in tokens if isinstance(token, int)]
        if not ids or max(ids) >= self.config["vocab_size"]:
            raise InputError("the tokenizer does not fit the text encoder; give H3's own with --tokenizer")
        model = self._empty_model(where)
        layers = len(model.layers)

        def load(n: int, layer: torch.nn.Module, *_: object) -> None:
            state = {name: self.weights.read(f"layers.{n}.{name}", where).to(dtype) for name in layer.state_dict()}
            layer.load_state_dict(state, assign=True)

        def unload(n: int, layer: torch.nn.Module, *_: object) -> None:
            layer.to("meta")
            progress("encode", n + 1, layers)

        for n, layer in enumerate(model.layers):
            layer.register_forward_pre_hook(partial(load, n))
            layer.register_forward_hook(partial(unload, n))
            for part in (layer.input_layernorm, layer.post_attention_layernorm, layer.self_attn.q_norm, layer.mlp):
                part.forward = partial(_in_runs, part.forward)

        positions, seen = (x.to(where) for x in _places(tokens))
        embedded = torch.empty(len(seen), self.config["hidden_size"], dtype=dtype, device=where)
        # Decoding a quantised table would take more than a small card has.
        table_at = torch.device("cpu") if EMBEDDING in self.weights.encodings else where
        embedded[~seen] = self.weights.read(EMBEDDING, table_at)[ids].to(where, dtype)
        pictures = {}
        if sights := [token.features for token in tokens if isinstance(token, Sight)]:
            first, *added = torch.cat(sights, 1)
            embedded[seen] = first.to(where)
            pictures = {"visual_pos_masks": seen[None], "deepstack_visual_embeds": added}
        out = model(inputs_embeds=embedded[None], position_ids=positions[:, None], use_cache=False, **pictures)
        states = out.last_hidden_state[0]
        require_finite(states, "the encode stage", "check the text encoder's files")
        return states.cpu()

    def _empty_model(self, where: torch.device) -> Any:
        from transformers import AttentionInterface, Qwen3VLTextConfig, Qwen3VLTextModel

        AttentionInterface.register("h3gen_text", _attend)
        config = Qwen3VLTextConfig(**self.config | {"attn_implementation": "h3gen_text"})
        config.num_hidden_layers = min(CONDITION_LAYER, config.num_hidden_layers)
        with torch.device("meta"):
            model = Qwen3VLTextModel(config).eval()
        model.norm = torch.nn.Identity()
        model.rotary_emb = type(model.rotary_emb)(config).to(where)
        return model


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


def _attend(_layer: object, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
    """Causal, one key head at a time. Given shared heads, torch may fall back to a whole matrix of scores."""
    out, group = torch.empty_like(q), q.shape[1] // k.shape[1]
    for head in range(k.shape[1]):
        heads = slice(head * group, (head + 1) * group)
        keys, values = (x[:, head : head + 1].repeat(1, group, 1, 1) for x in (k, v))
        out[:, heads] = F.scaled_dot_product_attention(q[:, heads], keys, values, is_causal=True)
    return out.transpose(1, 2), None
