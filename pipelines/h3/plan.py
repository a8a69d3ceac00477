"""H3's grid of frames, and its rows."""

from dataclasses import dataclass
from typing import Any

from ...attention.methods import SparsePolicy
from ...vae.h3.config import BLOCK_FRAMES, BLOCK_LATENTS, frame_count
from .. import clip_spec as common
from ..request import Defaults, Request
from .config import AUDIO_LATENTS_A_SECOND, FPS, PATCH
from .layout import H3Layout, Span

FRAMES = common.FrameRule(
    "H3 makes 17n+5 frames", BLOCK_FRAMES, frame_count(2), lambda frames: 2 + frames // BLOCK_FRAMES * BLOCK_LATENTS
)


@dataclass(frozen=True)
class H3ClipSpec(common.ClipSpec):
    policy: SparsePolicy

    def layout(self, text_tokens: int, conditions: tuple[Span, ...] = (), pictured: tuple[range, ...] = ()) -> H3Layout:
        return H3Layout(text_tokens, audio_latents(self.frames / FPS), self.grid, conditions, pictured)

    def as_flags(self) -> dict[str, Any]:
        return super().as_flags() | {
            name: getattr(self.policy, name) for name in ("tau", "dense_steps", "dense_layers")
        }


def audio_latents(seconds: float) -> int:
    return round(seconds * AUDIO_LATENTS_A_SECOND)


def make_h3_clip_spec(request: Request, defaults: Defaults, cell: int, layers: int) -> H3ClipSpec:
    clip = common.make_clip_spec(request, defaults, fps=FPS, cell=cell, multiple=PATCH * cell, frames=FRAMES)
    policy = common.one_stage_policy(request, clip.steps)
    clip.notices.extend(common.never_sparse(request, policy, clip.steps, layers))
    planned = H3ClipSpec(**vars(clip), policy=policy)
    common.require_tokens(planned.layout(0).tokens)
    return planned
