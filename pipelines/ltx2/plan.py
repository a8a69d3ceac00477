"""A request to LTX-2 made definite: its stages, and what each will run. No weights are read."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...attention.interface import Attention
from ...attention.methods import SparsePolicy
from ...engine.files import read_json
from ...engine.measure.record import RunRecord
from ...engine.runtime.memory import Footprint
from ...engine.weights.keymap import Component
from ..clip_spec import ClipSpec, FrameRule, make_clip_spec, never_sparse, one_stage_policy, require_tokens
from ..media.inputs import canvas_like, probe_input
from ..request import LoraSpec, Request, asked_loras, asked_policy, asked_size, flag, parse_lora
from .conditioning import FirstFrame
from .cost import transformer_footprint
from .layout import FRAMES_A_LATENT, HOP, MELS_A_LATENT, SAMPLE_RATE, Ltx2Layout
from .model import Ltx2Model
from .sampler import REFINING, Ltx2Recipe, Ltx2Schedule, choose_recipe
from .text import TextPath
from .upsampler import upsampler_footprint
from .weights import Ltx2Weights

FPS = 24
FRAMES = FrameRule("LTX-2 makes 8n+1 frames", FRAMES_A_LATENT, 1, lambda frames: frames // FRAMES_A_LATENT + 1)
AUDIO_TOKENS_A_SECOND = SAMPLE_RATE / HOP / MELS_A_LATENT
ONE_STAGE_PIXELS = 1280 * 768  # a larger clip is made in two, unless told otherwise
TAU_RISE = 0.25  # at each step of stage 2

LoraFiles = Sequence[LoraSpec]


@dataclass(frozen=True)
class Ltx2Stage:
    layout: Ltx2Layout
    schedule: Ltx2Schedule
    weights: Ltx2Weights
    attention: Attention

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def passes(self) -> int:
        """Of each step."""
        return 1 + len(self.schedule.guides)


@dataclass(frozen=True)
class Ltx2Plan:
    """A request that has passed every check."""

    clip: ClipSpec
    recipe: Ltx2Recipe
    stages: tuple[Ltx2Stage, ...]
    policy: SparsePolicy  # its steps count through both stages
    text: TextPath
    text_tokens: int
    first_frame: FirstFrame | None
    upsampler: Component | None
    notices: list[str | None]

    @property
    def weights(self) -> Ltx2Weights:
        return self.stages[0].weights

    @property
    def forwards(self) -> int:
        return sum(stage.steps * stage.passes for stage in self.stages)

    @property
    def prompts(self) -> list[str]:
        return [prompt for prompt in (self.clip.request.prompt, self.recipe.negative_prompt) if prompt is not None]

    def write_record(self, record: RunRecord) -> None:
        record.sampling = [_described(stage) for stage in self.stages]

    def as_flags(self) -> dict[str, Any]:
        policy, lora = self.policy, self.clip.request.distilled_lora
        flags = self.clip.as_flags() | self.recipe.as_flags() | {"fps": self.clip.fps}
        flags |= {} if lora is None else {"distilled_lora": os.fspath(lora)}
        flags["tau"] = None if policy.tau_rise else policy.tau  # no value of the flag gives a rising one
        return flags | {"dense_steps": policy.dense_steps, "dense_layers": policy.dense_layers}

    def footprints(self) -> tuple[Footprint, Footprint]:
        """Of encoding, and of denoising. That has room for either stage and the upsampler, so nothing loads twice."""
        dtype = self.weights.compute_format.dtype
        picturing = Footprint(working=self.first_frame.peak_bytes(dtype) if self.first_frame else 0)
        encoding = max(self.text.footprint(dtype), picturing, key=Footprint.reserved)
        stages = [self.stage_footprint(stage) for stage in self.stages]
        working = max(self.upsampling().reserved(), *(stage.working for stage in stages))
        return encoding, replace(stages[-1], working=working)

    def stage_footprint(self, stage: Ltx2Stage) -> Footprint:
        return transformer_footprint(stage.weights, stage.layout, stage.passes, cached=self.clip.request.step_cache > 0)

    def upsampling(self) -> Footprint:
        if self.upsampler is None:
            return Footprint(working=0)
        return upsampler_footprint(self.upsampler[1], self.stages[-1].layout.tokens, self.weights.compute_format.dtype)


def make_plan(
    request: Request, model: Ltx2Model, cell: int, parts_for: Callable[[int, LoraFiles], Ltx2Weights]
) -> Ltx2Plan:
    """`parts_for` gives a stage's transformer with those LoRAs."""
    image = None if request.first_frame is None else probe_input(request.first_frame, "--first-frame")
    config = model.transformer[0]
    notices: list[str | None] = []
    stage_count = int(request.stages or usual_stages(request, model, notices))
    recipe = choose_recipe(request, model.version, model.recipe, config, stage_count)
    multiple, defaults = recipe.stages * cell, model.defaults_for(recipe.stages, recipe.usual_steps)
    size = canvas_like(image.size, defaults.size, multiple) if image else defaults.size
    defaults = replace(defaults, size=size)
    clip = make_clip_spec(request, defaults, fps=request.fps or FPS, cell=cell, multiple=multiple, frames=FRAMES)
    whole = Ltx2Layout(
        clip.grid, max(round(clip.frames / clip.fps * AUDIO_TOKENS_A_SECOND), 1), clip.fps, image is not None
    )
    require_tokens(whole.tokens + whole.audio_tokens)
    upsampler = model.upsampler if recipe.stages == 2 else None
    if recipe.stages == 1 and "upsampler" in model.overrides:
        notices.append("--upsampler is not used; --stages 2 would use it")
    weights = parts_for(0, asked_loras(request))
    notices += [*clip.notices, *recipe.notices, _unshifted(model) if recipe.name == "dev" else None]

    def stage(layout: Ltx2Layout, schedule: Ltx2Schedule, weights: Ltx2Weights, policy: SparsePolicy) -> Ltx2Stage:
        weights.device.ranks.require_tokens(layout.tokens)
        attention = weights.attention(request.attention, policy)
        notices.extend(
            [*weights.loras.notices, *(scheme.notice for scheme in weights.schemes.values()), *attention.notices]
        )
        return Ltx2Stage(layout, schedule, weights, attention)

    stages: tuple[Ltx2Stage, ...]
    if recipe.stages == 1:
        policy = one_stage_policy(request, clip.steps)
        stages = (stage(whole, recipe.schedule(clip.steps, whole.tokens), weights, policy),)
    else:
        policy = asked_policy(request, SparsePolicy(tau=1, dense_steps=clip.steps, dense_layers=1))
        policy = replace(policy, tau_rise=TAU_RISE if request.tau is None else 0)
        half = replace(whole, grid=(whole.grid[0], whole.grid[1] // 2, whole.grid[2] // 2))
        refiner = weights
        if recipe.name == "dev" and (lora := _distilled_lora(request, model, notices)):
            refiner = parts_for(1, [*asked_loras(request), lora])
            if refiner.loras.identity_at(keys := model.connectors[1].shapes) != weights.loras.identity_at(keys):
                notices.append(
                    f"the prompt is encoded once, so the changes of {lora.path} to the connectors are left out"
                )
        stages = (
            stage(half, recipe.schedule(clip.steps, half.tokens), weights, replace(policy, tau_rise=0)),
            stage(whole, REFINING, refiner, replace(policy, dense_steps=max(policy.dense_steps - clip.steps, 0))),
        )
    notices += never_sparse(request, policy, sum(stage.steps for stage in stages), config.layers)

    text, first_frame = TextPath(model, weights.loras, compat=recipe.compat), None
    if image:
        canvases = [(stage.layout.grid[2] * cell, stage.layout.grid[1] * cell) for stage in stages]
        first_frame = FirstFrame(image, canvases, model.video_encoder, recipe.settings.crf, compat=recipe.compat)
        notices += first_frame.notices
    return Ltx2Plan(
        clip, recipe, stages, policy, text, model.text_length, first_frame, upsampler, [*notices, *text.notices]
    )


def usual_stages(request: Request, model: Ltx2Model, notices: list[str | None]) -> int:
    if request.distilled_lora is not None:
        return 2
    if math.prod(asked_size(request) or model.defaults.size) <= ONE_STAGE_PIXELS:
        return 1
    needed = ["upsampler", *["distilled_lora"] * ((request.recipe or model.recipe) == "dev")]
    if missing := [flag(name) for name in needed if not model.has(name)]:
        notices.append(
            f"running one stage, though two are faster at this size; for those, give {' and '.join(missing)}"
        )
    return 1 if missing else 2


def _unshifted(model: Ltx2Model) -> str | None:
    """diffusers would follow the folder's scheduler, which in 2.5's is set for the distilled transformer."""
    scheduler = model.find("scheduler/scheduler_config.json")
    if scheduler and not read_json(scheduler).get("use_dynamic_shifting"):
        return "the model's scheduler has no shift and is not used: the dev recipe runs its own shifted noise levels"
    return None


def _distilled_lora(request: Request, model: Ltx2Model, notices: list[str | None]) -> LoraSpec | None:
    if request.distilled_lora is not None:
        return parse_lora(request.distilled_lora)
    if model.distilled_lora:
        return LoraSpec(model.distilled_lora)
    notices.append(
        "stage 2's three steps need the distilled LoRA, and this model has none, so the clip may be blurry; "
        "give it with --distilled-lora, or use --stages 1"
    )
    return None


def _described(stage: Ltx2Stage) -> dict[str, Any]:
    schedule, attention, policy = stage.schedule, stage.attention, stage.attention.policy
    taus = [policy.tau_at(step) if step >= policy.dense_steps else None for step in range(stage.steps)]
    return {
        "grid": list(stage.layout.grid),
        "sampler": "ancestral" if schedule.ancestral else "euler",
        "sigmas": list(schedule.sigmas),
        "passes": stage.passes,
        **({"taus": taus} if attention.method == "sparse" else {}),
    }
