"""The sizes of H3's transformer, and the constants of the family."""

from dataclasses import dataclass
from typing import Any

from ...engine.errors import InputError
from ..defaults import Defaults

FPS = 24
AUDIO_LATENTS_A_SECOND = 40
PATCH = 2  # latent cells a row, each way
SHIFTS = {"scheduler": 12.0, "audio_scheduler": 3.0}
DEFAULTS = Defaults(
    size=(1344, 768), frames=124, steps=49, trained_frames=(107, 362), trained_pixels=(512 * 512, 1344 * 768)
)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The defaults are the released model's."""

    layers: int = 50
    refiner_layers: int = 2
    width: int = 5376
    heads: int = 56
    head_size: int = 128
    hidden: int = 14336
    video_channels: int = 24
    audio_channels: int = 32
    text_width: int = 5120
    time_features: int = 256
    time_hidden: int = 5376
    time_width: int = 2688
    rope_frequencies: int = 16
    rope_theta: float = 10000.0
    eps: float = 1e-5
    qk_eps: float = 1e-5
    final_eps: float = 1e-5

    @classmethod
    def from_diffusers(cls, config: dict[str, Any]) -> "TransformerConfig":
        if list(config["patch_size"]) != [1, PATCH, PATCH]:
            raise InputError(f"this transformer's patch is {config['patch_size']}, not [1, 2, 2]; use MiniMax H3's")
        return cls(**{ours: config[theirs] for ours, theirs in DIFFUSERS_FIELDS.items()})

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size

    @property
    def block_parameters(self) -> int:
        """Those of the large linears, which is all of the model that stays on the device."""
        return self.layers * self.width * (4 * self.attention_width + 3 * self.hidden)


DIFFUSERS_FIELDS = {
    "layers": "num_layers",
    "refiner_layers": "num_refiner_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "head_size": "attention_head_dim",
    "hidden": "ffn_dim",
    "video_channels": "in_channels",
    "audio_channels": "audio_in_channels",
    "text_width": "text_dim",
    "time_features": "freq_dim",
    "time_hidden": "time_embed_hidden_dim",
    "time_width": "time_embed_dim",
    "rope_frequencies": "rope_freq_dim",
    "rope_theta": "rope_theta",
    "eps": "norm_eps",
    "qk_eps": "qk_norm_eps",
    "final_eps": "final_norm_eps",
}
