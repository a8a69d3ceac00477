"""Prompt to text states: Qwen3-VL's language layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint, Shapes, anything, require_shapes
from ...engine.errors import InputError
from ...engine.numerics import require_finite
from ...engine.record import Progress
from ..text.language import WRONG_TOKENIZER, LanguageModel, layer_shapes, model_shapes
from .places import CONDITION_LAYER
from .vision import Sight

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
        self, prompts: Sequence[Sequence[int | Sight]], where: torch.device, dtype: torch.dtype, progress: Progress
    ) -> list[Tensor]:
        """Each prompt's [rows, width] on the CPU. A sight takes a row for each of its tokens."""
        if not all(prompts):
            raise InputError(WRONG_TOKENIZER)
        words = self._embedded([[x for x in tokens if isinstance(x, int)] for tokens in prompts], where, dtype)
        runs = [_Prompt(tokens, embedded) for tokens, embedded in zip(prompts, words, strict=True)]
        model = self._empty(
            "Qwen3VLText", where, num_hidden_layers=min(CONDITION_LAYER, self.config["num_hidden_layers"])
        )
        for n, layer in enumerate(self._layers(model, where, dtype, progress)):
            for part in (layer.input_layernorm, layer.post_attention_layernorm, layer.self_attn.q_norm, layer.mlp):
                part.forward = partial(_in_runs, part.forward)
            for run in runs:
                run.through(layer, n, model.rotary_emb, where)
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

    def through(self, layer: Any, n: int, rope: Any, where: torch.device) -> None:
        x = self.states = self.states.to(where)
        self.states = layer(x[None], position_embeddings=rope(x, self._positions[:, None].to(where)))[0]
        if n < len(self._added):
            self.states[self._seen.to(where)] += self._added[n].to(where)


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
