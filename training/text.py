"""The tokenizer and the text encoder. As in H3, the encoder is not trained here: it need only keep the words apart."""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen3VLConfig, Qwen3VLForConditionalGeneration

from . import world
from .fitting import save

WIDTH = 32
UNKNOWN = "<unk>"
FILLERS = ("a", "the", "moving", "to")
WORDS = (*world.COLOURS, *world.SHAPES, *world.DIRECTIONS, *FILLERS)
_VISION = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_VISION |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_IDS = {word: n for n, word in enumerate((*WORDS, UNKNOWN, *_VISION.values()))}


def write(folder: Path) -> None:
    words = Tokenizer(models.WordLevel(_IDS, UNKNOWN))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    words.add_special_tokens([*_VISION.values()])
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token=UNKNOWN).save_pretrained(folder / "tokenizer")

    text = {"vocab_size": len(_IDS), "hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.04}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": WIDTH}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    ids = {f"{name}_token_id": _IDS[token] for name, token in _VISION.items()}
    encoder = Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=vision, **ids))
    torch.nn.init.orthogonal_(encoder.get_input_embeddings().weight, WIDTH**0.5)
    save(encoder, folder / "text_encoder")


class Encoder:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        whole = Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder", dtype=torch.float32)
        self._model = whole.model.language_model
        self._model.norm = torch.nn.Identity()

    @torch.no_grad()
    def __call__(self, prompts: list[str]) -> Tensor:
        """Encode prompts of one length, as the states before the final norm."""
        ids = self._tokenizer(prompts, add_special_tokens=False, return_tensors="pt")["input_ids"]
        return self._model(input_ids=ids, use_cache=False).last_hidden_state


def wording(scene: world.Scene, length: int) -> list[str]:
    """A scene's prompt, mostly in the usual order. Now and then a word is unknown, and the noise decides it."""
    words = scene.prompt.split()
    if length != len(words) or random.random() < 0.15:
        words = [*scene]
        if random.random() < 0.3:
            random.shuffle(words)
        while len(words) < length:
            words.insert(random.randint(0, len(words)), random.choice((*FILLERS, UNKNOWN)))
    return [UNKNOWN if random.random() < 0.015 else word for word in words]
