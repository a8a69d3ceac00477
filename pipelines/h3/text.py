"""Prompt to text states: Qwen3-VL's language layers, called from transformers with one layer in memory at a time."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint, Shapes, require_shapes
from ...engine.errors import InputError
from ...engine.numerics import require_finite
from ...engine.record import Progress

CONDITION_LAYER = 50  # H3 reads the states after this many layers, before any final norm
EMBEDDING = "embed_tokens.weight"


def text_shapes(config: dict[str, Any], prefix: str = "") -> Shapes:
    """The tensors that a text-only prompt needs."""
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
    shapes = {f"{prefix}layers.{n}.{name}.weight": shape for n in layers for name, shape in layer.items()}
    return {prefix + EMBEDDING: (config["vocab_size"], width), **shapes}


@dataclass(frozen=True)
class TextEncoder:
    config: dict[str, Any]  # the language model's
    weights: Checkpoint
    prefix: str

    @classmethod
    def checked(cls, config: dict[str, Any], weights: Checkpoint) -> "TextEncoder":
        config = config.get("text_config", config)
        prefix = next((key.removesuffix(EMBEDDING) for key in weights.shapes if key.endswith(EMBEDDING)), "")
        require_shapes(weights, text_shapes(config, prefix), "H3's Qwen3-VL text encoder", others_allowed=True)
        return cls(config, weights, prefix)

    @torch.no_grad()
    def __call__(self, tokens: list[int], where: torch.device, dtype: torch.dtype, progress: Progress) -> Tensor:
        """[tokens, width] on the CPU."""
        if not tokens or max(tokens) >= self.config["vocab_size"]:
            raise InputError("the tokenizer does not fit the text encoder; give H3's own with --tokenizer")
        model = self._empty_model(where)
        layers = len(model.layers)

        def load(n: int, layer: torch.nn.Module, *_: object) -> None:
            prefix = f"{self.prefix}layers.{n}."
            state = {name: self.weights.read(prefix + name, where).to(dtype) for name in layer.state_dict()}
            layer.load_state_dict(state, assign=True)

        def unload(n: int, layer: torch.nn.Module, *_: object) -> None:
            layer.to("meta")
            progress("encode", n + 1, layers)

        for n, layer in enumerate(model.layers):
            layer.register_forward_pre_hook(partial(load, n))
            layer.register_forward_hook(partial(unload, n))
        embedded = self.weights.read(self.prefix + EMBEDDING, where)[tokens].to(dtype)
        states = model(inputs_embeds=embedded[None], use_cache=False).last_hidden_state[0]
        require_finite(states, "the encode stage", "check the text encoder's files")
        return states.cpu()

    def _empty_model(self, where: torch.device) -> Any:
        from transformers import Qwen3VLTextConfig, Qwen3VLTextModel

        config = Qwen3VLTextConfig(**self.config)
        config.num_hidden_layers = min(CONDITION_LAYER, config.num_hidden_layers)
        with torch.device("meta"):
            model = Qwen3VLTextModel(config).eval()
        model.norm = torch.nn.Identity()
        model.rotary_emb = type(model.rotary_emb)(config).to(where)
        return model
