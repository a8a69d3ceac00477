"""The sizes of LTX-2's transformer, and the canonical names of its weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from ...engine.errors import InputError

TIME_FEATURES = 256
# What diffusers can vary and no released model does, with diffusers' defaults, which are right but for `rope_type`.
FIXED = {
    "patch_size": 1,
    "patch_size_t": 1,
    "audio_patch_size": 1,
    "audio_patch_size_t": 1,
    "vae_scale_factors": [8, 32, 32],
    "pos_embed_max_pos": 20,
    "audio_pos_embed_max_pos": 20,
    "base_height": 2048,
    "base_width": 2048,
    "audio_scale_factor": 4,
    "audio_sampling_rate": 16000,
    "audio_hop_length": 160,
    "activation_fn": "gelu-approximate",
    "norm_elementwise_affine": False,
    "attention_bias": True,
    "attention_out_bias": True,
    "audio_ff_bias": True,
    "use_prompt_adaln_single": True,
    "rope_theta": 10000,
    "rope_double_precision": True,
    "rope_type": "split",
    "causal_offset": 1,
    "timestep_scale_multiplier": 1000,
    "cross_attn_timestep_scale_multiplier": 1000,
}


class Heads(NamedTuple):
    """The sizes of one of a block's six attentions."""

    number: int
    size: int
    query_width: int
    source_width: int | None = None  # of what it attends to; None for self-attention

    @property
    def width(self) -> int:
        return self.number * self.size


@dataclass(frozen=True, kw_only=True)
class Ltx2Config:
    """The sizes and features of an LTX-2 transformer. The defaults are those of version 2.5."""

    layers: int = 48
    heads: int = 32
    head_size: int = 128
    audio_heads: int = 32
    audio_head_size: int = 64
    video_channels: int = 128
    audio_channels: int = 128
    caption_width: int = 0  # 2.0 projects the connectors' text itself, from 3840
    gated: bool = True  # a gate for each head, since 2.3
    modulates_text: bool = True  # since 2.3
    perturbable: bool = True  # where this is false, diffusers' STG pass equals the plain one
    ff_bias: bool = False  # of the video's feed-forward; until 2.3
    keyframes: bool = True  # the vector that marks latent frame 0, since 2.5
    eps: float = 1e-6

    @classmethod
    def from_diffusers(cls, stated: dict[str, Any]) -> Self:
        """Read diffusers' config, and refuse one that no released model has."""
        get = stated.get
        config = cls(
            layers=get("num_layers", 48),
            heads=get("num_attention_heads", 32),
            head_size=get("attention_head_dim", 128),
            audio_heads=get("audio_num_attention_heads", 32),
            audio_head_size=get("audio_attention_head_dim", 64),
            video_channels=get("in_channels", 128),
            audio_channels=get("audio_in_channels", 128),
            caption_width=get("caption_channels", 3840) if get("use_prompt_embeddings", True) else 0,
            gated=get("gated_attn", False),
            modulates_text=get("cross_attn_mod", False),
            perturbable=get("perturbed_attn", False),
            ff_bias=get("ff_bias", True),
            keyframes=get("use_keyframes_abs_pos_embedding", False),
            eps=get("norm_eps", 1e-6),
        )
        for name, value in FIXED.items():
            found = get(name, "interleaved" if name == "rope_type" else value)
            if (list(found) if isinstance(found, tuple) else found) != value:
                raise InputError(f"h3gen runs LTX-2 with {name} = {value!r}, not {found!r}; use a released model")
        return config

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def audio_width(self) -> int:
        return self.audio_heads * self.audio_head_size

    @property
    def text_widths(self) -> tuple[int, int]:
        """The widths of the connectors' text, for video and for audio."""
        return self.caption_width or self.width, self.caption_width or self.audio_width

    @cached_property
    def attentions(self) -> dict[str, Heads]:
        """The six attentions of a block, by name."""
        video, audio = (self.heads, self.head_size), (self.audio_heads, self.audio_head_size)
        return {
            "attn1": Heads(*video, self.width),
            "audio_attn1": Heads(*audio, self.audio_width),
            "attn2": Heads(*video, self.width, self.width),
            "audio_attn2": Heads(*audio, self.audio_width, self.audio_width),
            "audio_to_video_attn": Heads(*audio, self.width, self.audio_width),
            "video_to_audio_attn": Heads(*audio, self.audio_width, self.width),
        }

    @property
    def embedders(self) -> dict[str, tuple[int, int]]:
        """The timestep's MLPs by name, each with the number and the width of the modulation vectors that it gives."""
        vectors, video, audio = 9 if self.modulates_text else 6, self.width, self.audio_width
        of_text = {"prompt_adaln": (2, video), "audio_prompt_adaln": (2, audio)} if self.modulates_text else {}
        return of_text | {
            "time_embed": (vectors, video),
            "audio_time_embed": (vectors, audio),
            "av_cross_attn_video_scale_shift": (4, video),
            "av_cross_attn_audio_scale_shift": (4, audio),
            "av_cross_attn_video_a2v_gate": (1, video),
            "av_cross_attn_audio_v2a_gate": (1, audio),
        }

    @cached_property
    def block_linears(self) -> dict[str, tuple[int, int]]:
        """A block's linears by name, as (outputs, inputs). Projections of one input are stacked, but for the gates."""
        linears = {}
        for name, heads in self.attentions.items():
            if heads.source_width is None:
                linears[f"{name}.to_qkv"] = 3 * heads.width, heads.query_width
            else:
                linears[f"{name}.to_q"] = heads.width, heads.query_width
                linears[f"{name}.to_kv"] = 2 * heads.width, heads.source_width
            if self.gated:
                linears[f"{name}.to_gate_logits"] = heads.number, heads.query_width
            linears[f"{name}.to_out.0"] = heads.query_width, heads.width
        for name, width in (("ff", self.width), ("audio_ff", self.audio_width)):
            linears |= {f"{name}.net.0.proj": (4 * width, width), f"{name}.net.2": (width, 4 * width)}
        return linears

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor, under diffusers' name unless it is stacked."""
        linears: dict[str, tuple[int, int]] = {}
        shapes: dict[str, tuple[int, ...]] = {"keyframes_abs_pos_embedding": (1, self.width)} if self.keyframes else {}
        block: dict[str, tuple[int, ...]] = {}
        modalities = ("", self.width, self.video_channels), ("audio_", self.audio_width, self.audio_channels)
        for prefix, width, channels in modalities:
            linears |= {f"{prefix}proj_in": (width, channels), f"{prefix}proj_out": (channels, width)}
            if self.caption_width:
                linears[f"{prefix}caption_projection.linear_1"] = width, self.caption_width
                linears[f"{prefix}caption_projection.linear_2"] = width, width
            shapes[f"{prefix}scale_shift_table"] = 2, width
            block[f"{prefix}scale_shift_table"] = self.embedders[f"{prefix}time_embed"]
            block[f"{prefix or 'video_'}a2v_cross_attn_scale_shift_table"] = 5, width
            if self.modulates_text:
                block[f"{prefix}prompt_scale_shift_table"] = 2, width
        for name, (vectors, width) in self.embedders.items():
            linears[f"{name}.emb.timestep_embedder.linear_1"] = width, TIME_FEATURES
            linears[f"{name}.emb.timestep_embedder.linear_2"] = width, width
            linears[f"{name}.linear"] = vectors * width, width
        block |= {f"{name}.norm_{x}.weight": (heads.width,) for name, heads in self.attentions.items() for x in "qk"}
        for n in range(self.layers):
            shapes |= {f"transformer_blocks.{n}.{name}": shape for name, shape in block.items()}
            linears |= {f"transformer_blocks.{n}.{name}": shape for name, shape in self.block_linears.items()}
        for name, shape in linears.items():
            shapes[f"{name}.weight"] = shape
            if self.ff_bias or ".ff." not in name:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes
