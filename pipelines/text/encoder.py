"""What the text encoders share: transformers' layers, loaded one at a time, and the disk cache of text states."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.errors import InputError
from ...engine.measure.record import Progress, Run
from ...engine.tensor_cache import TensorCache, Tensors
from ...engine.weights.checkpoint import Checkpoint, Shapes

EMBEDDING = "embed_tokens.weight"
ANCHORS = EMBEDDING, "token_embd.weight"
DECODING_BYTES = 10  # for each value of a quantised weight, while it is read
WRONG_TOKENIZER = "the tokenizer does not fit the text encoder; give the model's own with --tokenizer"
TO_LLAMA_CPP = {
    "embed_tokens": "token_embd",
    "^layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.(.)_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}

Prompt = TypeVar("Prompt")


def layer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that a layer has in both Qwen and Gemma."""
    width, hidden, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        "mlp.gate_proj.weight": (hidden, width),
        "mlp.up_proj.weight": (hidden, width),
        "mlp.down_proj.weight": (width, hidden),
    }


def model_shapes(config: dict[str, Any], layers: Sequence[Shapes]) -> dict[str, tuple[int, ...]]:
    """The shapes of the embedding table and of these layers."""
    shapes = {f"layers.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()}
    return {EMBEDDING: (config["vocab_size"], config["hidden_size"]), **shapes}


@dataclass(frozen=True)
class LanguageModel:
    """The base of both text encoders. It holds one layer's weights on the device at a time.

    Each layer runs every prompt by itself, so a prompt's states never depend on what it is encoded with.
    """

    config: dict[str, Any]  # transformers'
    weights: Checkpoint

    def _peak_bytes(self, tokens: int, running: float, dtype: torch.dtype) -> int:
        """The device memory of the embedding table, or of one layer as it is read or runs with `running` values."""
        layers: dict[str, list[int]] = {}
        for key, shape in self.weights.shapes.items():
            if key.startswith("layers."):
                layers.setdefault(key.split(".")[1], []).append(math.prod(shape))
        layer, states = max(layers.values(), key=sum), tokens * self.config["hidden_size"] * dtype.itemsize
        table = 0 if EMBEDDING in self.weights.encodings else 2 * math.prod(self.weights.shapes[EMBEDDING])
        reading = max(layer) * (DECODING_BYTES if self.weights.encodings else 2)
        held = sum(layer) * dtype.itemsize + 3 * states
        return max(table + states, held + max(reading, int(running * dtype.itemsize)))

    def _embed(self, prompts: Sequence[list[int]], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Each prompt's token embeddings, on the CPU."""
        if any(token >= self.config["vocab_size"] for ids in prompts for token in ids):
            raise InputError(WRONG_TOKENIZER)
        # Decoding a quantised table would take more than a small card has.
        table = self.weights.read(EMBEDDING, torch.device("cpu") if EMBEDDING in self.weights.encodings else device)
        return [table[ids].to(dtype).cpu() for ids in prompts]

    def _empty_model(self, name: str, device: torch.device, **changes: object) -> Any:
        """transformers' model of that name, with no weights."""
        import transformers

        transformers.AttentionInterface.register("h3gen_text", _attend)
        settings = deepcopy(self.config) | changes | {"attn_implementation": "h3gen_text"}
        config = getattr(transformers, f"{name}Config")(**settings)
        with torch.device("meta"):
            model = getattr(transformers, f"{name}Model")(config).eval()
        model.rotary_emb = type(model.rotary_emb)(config).to(device)
        return model

    def _layers(self, model: Any, device: torch.device, dtype: torch.dtype, progress: Progress) -> Iterator[Any]:
        """The model's layers in turn. Each has its weights until the next is asked for."""
        for n, layer in enumerate(model.layers):
            yield self._load(layer, f"layers.{n}", device, dtype)
            layer.to("meta")
            progress("encode", n + 1, len(model.layers))

    def _load(self, module: Any, name: str, device: torch.device, dtype: torch.dtype) -> Any:
        state = {key: self.weights.read(f"{name}.{key}", device).to(dtype) for key in module.state_dict()}
        module.load_state_dict(state, assign=True)
        return module


def _attend(
    _layer: object, q: Tensor, k: Tensor, v: Tensor, *_: object, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """Causal attention, one key head at a time: with grouped queries, torch may build the whole matrix of scores."""
    out, group, tokens, mask = torch.empty_like(q), q.shape[1] // k.shape[1], q.shape[2], None
    if tokens > (window := options.get("sliding_window") or tokens):
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).tril().triu(1 - window)
    for head in range(k.shape[1]):
        heads = slice(head * group, (head + 1) * group)
        keys, values = (x[:, head : head + 1].repeat(1, group, 1, 1) for x in (k, v))
        out[:, heads] = F.scaled_dot_product_attention(
            q[:, heads], keys, values, mask, is_causal=mask is None, scale=scaling
        )
    return out.transpose(1, 2), None


def cached_texts(
    prompts: Iterable[tuple[object, Prompt]], encode: Callable[[list[Prompt]], list[Tensors]], at_once: int, run: Run
) -> Iterator[Tensors]:
    """Each prompt's states, from the disk cache or else from `encode`, which gets up to `at_once` prompts a call.

    `prompts` are pairs of a key, which holds everything that the states depend on, and the prompt.
    """
    cache, remaining = TensorCache("text", "the prompt's states", run.warn), iter(prompts)
    run.record.text.cached = True
    while group := list(islice(remaining, at_once)):
        texts = [cache.get(key) for key, _ in group]
        if missing := [n for n, text in enumerate(texts) if not text]:
            run.record.text.cached = False
            for n, text in zip(missing, encode([group[n][1] for n in missing]), strict=True):
                texts[n] = text
                cache.put(group[n][0], text)
        yield from texts
