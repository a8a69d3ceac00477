"""A request made definite: its seed, canvas, length and steps on this model. No weights are read."""

import math
import os
import secrets
from dataclasses import dataclass
from typing import Any

from ...attention.methods import SparsePolicy, parse_attention
from ...engine.errors import InputError
from ...vae.config import BLOCK_FRAMES, BLOCK_LATENTS, frame_count
from ..defaults import Defaults
from ..request import MAX_FRAMES, Request
from .config import AUDIO_LATENTS_A_SECOND, FPS, PATCH
from .layout import Layout, Span

MAX_ROWS = 1_000_000


@dataclass(frozen=True)
class Plan:
    request: Request
    seed: int
    size: tuple[int, int]  # as delivered: the canvas, centre-cropped
    frames: int
    steps: int
    grid: tuple[int, int, int]
    policy: SparsePolicy
    notices: list[str]

    def layout(self, text_rows: int, conditions: tuple[Span, ...] = (), pictured: tuple[range, ...] = ()) -> Layout:
        return Layout(text_rows, round(self.frames / FPS * AUDIO_LATENTS_A_SECOND), self.grid, conditions, pictured)

    def as_flags(self) -> dict[str, Any]:
        """Under the names of `generate`'s flags."""
        request = self.request
        files = {
            "first_frame": request.first_frame and os.fspath(request.first_frame),
            "last_frame": request.last_frame and os.fspath(request.last_frame),
            "reference": [os.fspath(file) for file in request.references],
            "lora": [os.fspath(spec) for spec in request.loras],
        }
        return {
            "prompt": request.prompt,
            **{name: given for name, given in files.items() if given},
            "seed": self.seed,
            "size": "{}x{}".format(*self.size),
            "frames": self.frames,
            "steps": self.steps,
            "attention": request.attention,
            "tau": self.policy.tau,
            "dense_steps": self.policy.dense_steps,
            "dense_layers": self.policy.dense_layers,
            "decoder": request.decoder,
            "min_psnr_full": float(request.min_psnr_full),
        }


def make_plan(request: Request, defaults: Defaults, pixels_a_cell: int, layers: int) -> Plan:
    notices = [defaults.notice] if defaults.notice else []

    width, height = map(int, request.width_and_height or defaults.size)
    step = PATCH * pixels_a_cell
    canvas = width + -width % step, height + -height % step
    if canvas != (width, height):
        notices.append(f"{width}x{height} is off the {step}-pixel grid: computing {canvas[0]}x{canvas[1]} and cropping")

    if request.seconds and request.seconds * FPS > MAX_FRAMES:
        raise InputError(f"--seconds must be at most {MAX_FRAMES // FPS}, not {request.seconds:g}")
    asked = request.frames or (max(round(request.seconds * FPS), 1) if request.seconds else defaults.frames)
    latent_frames = 2 + BLOCK_LATENTS * math.ceil((asked - frame_count(2)) / BLOCK_FRAMES)
    frames = frame_count(latent_frames)
    if frames != asked:
        notices.append(f"H3 makes 17n+5 frames: rounding {asked} up to {frames}")
    notices += _outside_training(defaults, canvas, frames)

    steps = int(request.steps or defaults.steps)
    policy = request.policy(steps)
    if parse_attention(request.attention)[0] == "sparse" and not policy.is_sparse(steps - 1, layers - 1):
        notices.append(
            f"no call is sparse: {policy.dense_steps} of {steps} steps and {policy.dense_layers} of {layers} layers "
            "stay dense, so sage attention runs instead; lower --dense-steps or --dense-layers"
        )

    seed = secrets.randbits(32) if request.seed is None or request.seed == -1 else int(request.seed)
    grid = latent_frames, canvas[1] // pixels_a_cell, canvas[0] // pixels_a_cell
    plan = Plan(request, seed, (width, height), frames, steps, grid, policy, notices)
    require_rows(plan.layout(0).rows)
    return plan


def require_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"that clip needs {rows:,} rows, over the limit of {MAX_ROWS:,}; lower --size or --frames")


def _outside_training(defaults: Defaults, canvas: tuple[int, int], frames: int) -> list[str]:
    notices = []
    least, most = defaults.trained_frames
    if not least <= frames <= most:
        notices.append(f"{frames} frames is outside the trained range of {least} to {most}; quality may suffer")
    least, most = defaults.trained_pixels
    if not least <= math.prod(canvas) <= most or max(canvas) > 4 * min(canvas):
        notices.append(
            f"{canvas[0]}x{canvas[1]} is outside the trained range of {least:,} to {most:,} pixels "
            "and 1:4 to 4:1; quality may suffer"
        )
    return notices
