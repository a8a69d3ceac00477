"""The models that need no files: `synthetic`, at the released size for timing, and the tiny `demo`."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...engine.checkpoint import Checkpoint, Shapes
from ...engine.random_weights import RandomWeights
from ...vae.config import RELEASED, VideoConfig
from ...vae.keys import decoder_shapes
from ...vae.preview import RELEASED_WIDTHS, preview_shapes
from ...vae.sources import Source
from ..defaults import Defaults
from .config import DEFAULTS, TransformerConfig


@dataclass(frozen=True, kw_only=True)
class RandomModel:
    name: str
    transformer: TransformerConfig
    text_encoder: dict[str, Any]
    vae: VideoConfig
    fast_layers: int
    preview_widths: tuple[int, ...]
    audio_vae: dict[str, Any]
    defaults: Defaults
    portable: bool

    def weights(self, shapes: Shapes) -> Checkpoint:
        return RandomWeights(self.name, shapes, torch.bfloat16, portable=self.portable)

    def decoder(self, component: str) -> Source:
        if component == "preview_vae":
            return Source(self.vae, self.weights(preview_shapes(self.vae.channels, self.preview_widths)))
        config = replace(self.vae, layers=self.fast_layers) if component == "fast_vae" else self.vae
        return Source(config, self.weights(decoder_shapes(config)))


def _text_config(layers: int, width: int, hidden: int, heads: int, head_size: int, vocabulary: int) -> dict[str, Any]:
    third = head_size * 5 // 32
    sections = [head_size // 2 - 2 * third, third, third]
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 8, 1),
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections},
    }


SYNTHETIC = RandomModel(
    name="synthetic",
    transformer=TransformerConfig(),
    text_encoder=_text_config(layers=50, width=5120, hidden=25600, heads=64, head_size=128, vocabulary=151936),
    vae=RELEASED,
    fast_layers=24,
    preview_widths=RELEASED_WIDTHS,
    audio_vae={"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32},
    defaults=replace(DEFAULTS, notice="the synthetic model has random weights: it is for timing, and draws noise"),
    portable=False,
)

DEMO = RandomModel(
    name="demo",
    transformer=TransformerConfig(
        layers=4, refiner_layers=1, width=128, heads=2, hidden=256, text_width=64, time_hidden=64, time_width=64
    ),
    text_encoder=_text_config(layers=2, width=64, hidden=128, heads=2, head_size=32, vocabulary=256),
    vae=VideoConfig(mean=(0.0,) * 24, std=(1.0,) * 24, layers=2, heads=2),
    fast_layers=2,
    preview_widths=(16, 8, 8, 8),
    audio_vae=SYNTHETIC.audio_vae
    | {"encoder_dim": 4, "latent_dim": 64, "num_attention_heads": 2, "decoder_dim": 128}
    | {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]},
    defaults=Defaults(
        size=(320, 192),
        frames=56,
        steps=5,
        trained_frames=(1, DEFAULTS.trained_frames[1]),
        trained_pixels=(1, DEFAULTS.trained_pixels[1]),
        notice="the demo model is tiny and has random weights: it runs every stage, but draws noise",
    ),
    portable=True,
)

RANDOM_MODELS = {"demo": DEMO, "synthetic": SYNTHETIC, "synthetic:h3": SYNTHETIC}
