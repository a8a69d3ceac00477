"""Token ids to the hidden states of every layer of Gemma 3 or Gemma 4."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...engine.checkpoint import Shapes
from ...engine.record import Progress
from ..text.language import LanguageModel, layer_shapes, model_shapes
from ..text.tokenizers import Tokenizer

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


def _full_layers(config: dict[str, Any]) -> list[int]:
    """Those of Gemma 4 that see the whole prompt. Their heads are larger, and may take their keys as values."""
    last, kinds = config["num_hidden_layers"] - 1, config.get("layer_types")
    return [n for n in range(last) if (kinds[n] == FULL if kinds else n % 6 == 5)] + [last]


def gemma_shapes(config: dict[str, Any]) -> Shapes:
    gain = (config["hidden_size"],)
    own = {"pre_feedforward_layernorm.weight": gain, "post_feedforward_layernorm.weight": gain}
    layers = [layer_shapes(config) | own] * config["num_hidden_layers"]
    if config["model_type"] == MODEL_TYPES[4]:
        heads = {"head_dim": config["global_head_dim"], "num_key_value_heads": config["num_global_key_value_heads"]}
        full = layer_shapes(config | heads) | own
        if config["attention_k_eq_v"]:
            del full["self_attn.v_proj.weight"]
        numbers = _full_layers(config)
        layers = [(full if n in numbers else layer) | {"layer_scalar": (1,)} for n, layer in enumerate(layers)]
    return model_shapes(config, layers) | {"norm.weight": gain}


@dataclass(frozen=True)
class Gemma(LanguageModel):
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

    def peak_bytes(self, rows: int, dtype: torch.dtype) -> int:
        return self._peak_bytes(rows, 5 * rows * self.config["intermediate_size"], dtype)

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[list[int]], where: torch.device, dtype: torch.dtype, progress: Progress
    ) -> list[Tensor]:
        """Each prompt's [layers + 1, tokens, width] on the CPU: its embeddings, and then each layer's result."""
        states = [torch.empty(self.layers + 1, len(ids), self.width, dtype=dtype) for ids in prompts]
        for stack, words in zip(states, self._embedded(prompts, where, dtype), strict=True):
            stack[0] = words * torch.tensor(self.width**0.5).to(dtype)  # Gemma rounds its scale too
        model = self._empty("Gemma4UnifiedText" if self.generation == 4 else "Gemma3Text", where)
        norm = self._filled(model.norm, "norm", where, dtype)
        for n, layer in enumerate(self._layers(model, where, dtype, progress)):
            for stack in (stack for stack in states if stack.numel()):
                x, positions = stack[n, None].to(where), torch.arange(stack.shape[1], device=where)[None]
                rope = model.rotary_emb(x, positions, model.config.layer_types[n])
                x = layer(x, position_embeddings=rope, shared_kv_states={})[0]
                stack[n + 1] = norm(x) if n + 1 == self.layers else x
        return states
