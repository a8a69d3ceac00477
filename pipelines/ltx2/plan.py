"""A request to LTX-2 made definite: its stages, and what each will run. No weights are read."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...attention.methods import SparsePolicy
from ...engine.files import read_json
from ...engine.measure.rates import Work
from ...engine.measure.record import RunRecord
from ...engine.ops.precision import plain_scheme
from ...engine.runtime.memory import Footprint
from ...engine.weights.keymap import Component
from ..clip_spec import ClipSpec, FrameRule, canvas_of, make_clip_spec, never_sparse, one_stage_policy, require_tokens
from ..cost import Forward, Workload, file_bytes, planned_attention
from ..denoise import Stage, TransformerCache
from ..family import Plan
from ..media.files import Media
from ..media.inputs import canvas_like, probe_input
from ..request import LoraSpec, Request, asked_loras, asked_policy, asked_size, flag, parse_lora
from .conditioning import FirstFrame
from .cost import forward_work, transformer_footprint
from .gemma import gemma_shapes
from .layout import FRAMES_A_LATENT, HOP, MELS_A_LATENT, SAMPLE_RATE, Ltx2Layout
from .lora import open_loras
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

Ltx2Stage = Stage[Ltx2Weights, Ltx2Schedule, Ltx2Layout]


@dataclass(frozen=True, kw_only=True)
class Ltx2Plan(Plan):
    """LTX-2's plan: one stage, or a stage at half the size, the upsampler, and a stage that refines."""

    model: Ltx2Model
    stages: tuple[Ltx2Stage, ...]
    recipe: Ltx2Recipe
    policy: SparsePolicy  # its steps count through both stages
    text: TextPath
    first_frame: FirstFrame | None
    upsampler: Component | None

    @property
    def prompts(self) -> list[str]:
        """The prompt, and the negative one if CFG reads it."""
        return [prompt for prompt in (self.clip.request.prompt, self.recipe.negative_prompt) if prompt is not None]

    def as_flags(self) -> dict[str, Any]:
        policy, lora = self.policy, self.clip.request.distilled_lora
        flags = self.clip.as_flags() | self.recipe.as_flags() | {"fps": self.clip.fps}
        if lora is not None:
            flags["distilled_lora"] = os.fspath(lora)
        flags["tau"] = None if policy.tau_rise else policy.tau  # no value of the flag gives a rising one
        return flags | {"dense_steps": policy.dense_steps, "dense_layers": policy.dense_layers}

    def write_record(self, record: RunRecord) -> None:
        record.sampling = [_stage_record(stage) for stage in self.stages]

    def footprints(self) -> tuple[Footprint, Footprint]:
        """The memory of encoding, and of denoising with room for either stage or the upsampler: nothing loads twice."""
        dtype = self.weights.compute_format.dtype
        first_frame = Footprint(working=self.first_frame.peak_bytes(dtype) if self.first_frame else 0)
        encoding = max(self.text.footprint(dtype), first_frame, key=Footprint.reserved)
        stages = [self.stage_footprint(stage) for stage in self.stages]
        working = max(self.upsampler_footprint().reserved(), *(stage.working for stage in stages))
        return encoding, replace(stages[-1], working=working)

    def stage_footprint(self, stage: Ltx2Stage) -> Footprint:
        cached = self.clip.request.step_cache > 0
        return transformer_footprint(stage.weights, stage.layout, stage.schedule.passes, cached=cached)

    def upsampler_footprint(self) -> Footprint:
        if self.upsampler is None:
            return Footprint(working=0)
        return upsampler_footprint(self.upsampler[1], self.stages[-1].layout.tokens, self.weights.compute_format.dtype)

    def stage_work(self, stage: Ltx2Stage) -> Forward:
        """The work of one of the stage's steps."""
        return forward_work(stage.weights, stage.layout, self.model.text_length, stage.schedule.guides)

    def workload(self, denoising: Footprint) -> Workload:
        first, last = self.stages[0], self.stages[-1]
        sampled = [self.stage_work(x).steps(x.attention, x.schedule.steps, denoising.host) for x in self.stages]
        steps = {first.name: sampled[0].works}
        if self.upsampler:
            upsampling, parameters = Work(), sum(map(math.prod, self.upsampler[1].shapes.values()))
            tokens = (first.layout.tokens + last.layout.tokens) // 2  # half of it runs at each size
            upsampling.multiply(plain_scheme(self.weights.compute_format), tokens, parameters)
            steps |= {"upsample": [upsampling], last.name: sampled[-1].works}
        gemma, connectors = self.model.text_encoder, self.model.connectors[1]
        text_bytes = file_bytes(gemma.weights, gemma_shapes(gemma.config)) + file_bytes(connectors, connectors.shapes)
        return Workload(
            tokens={"video": last.layout.tokens, "audio": last.layout.audio_tokens, "text": self.model.text_length},
            attention=planned_attention(sampled, last.layout.tokens),
            steps=steps,
            text_bytes=text_bytes,
        )


def make_plan(model: Ltx2Model, request: Request, cell: int, transformers: TransformerCache) -> Ltx2Plan:
    """Plan a request on a model whose latent cells are `cell` pixels wide."""
    image = None if request.first_frame is None else probe_input(request.first_frame, "--first-frame")
    config = model.transformer[0]
    notices: list[str | None] = []
    stage_count = int(request.stages or usual_stages(request, model, notices))
    recipe = choose_recipe(request, model.version, model.recipe, config, stage_count)
    clip, layout = _clip_and_layout(model, request, recipe, image, cell)
    upsampler = model.upsampler if recipe.stages == 2 else None
    if recipe.stages == 1 and "upsampler" in model.overrides:
        notices.append("--upsampler is not used; --stages 2 would use it")
    weights = _weights(model, asked_loras(request), transformers)
    notices += [*clip.notices, *recipe.notices, _scheduler_notice(model) if recipe.name == "dev" else None]

    stages: list[Ltx2Stage] = []

    def add_stage(weights: Ltx2Weights, schedule: Ltx2Schedule, policy: SparsePolicy, layout: Ltx2Layout) -> None:
        weights.device.ranks.require_tokens(layout.tokens)
        attention = weights.attention(request.attention, policy)
        stages.append(Stage(weights, schedule, attention, layout, f"stage_{len(stages) + 1}"))
        notices.extend([*weights.loras.notices, *(x.notice for x in weights.schemes.values()), *attention.notices])

    if recipe.stages == 1:
        policy = one_stage_policy(request, clip.steps)
        add_stage(weights, recipe.schedule(clip.steps, layout.tokens), policy, layout)
    else:
        policy = asked_policy(request, SparsePolicy(dense_steps=clip.steps, dense_layers=1))
        policy = replace(policy, tau_rise=TAU_RISE if request.tau is None else 0)
        half = replace(layout, grid=(layout.grid[0], layout.grid[1] // 2, layout.grid[2] // 2))
        refiner = _refiner(model, request, weights, transformers, notices) if recipe.name == "dev" else weights
        add_stage(weights, recipe.schedule(clip.steps, half.tokens), replace(policy, tau_rise=0), half)
        add_stage(refiner, REFINING, replace(policy, dense_steps=max(policy.dense_steps - clip.steps, 0)), layout)
    notices += never_sparse(request, policy, sum(stage.schedule.steps for stage in stages), config.layers)

    text, first_frame = TextPath(model, weights.loras, compat=recipe.compat), None
    if image:
        canvases = [canvas_of(stage.layout.grid, cell) for stage in stages]
        first_frame = FirstFrame(image, canvases, model.video_encoder, recipe.settings.crf, compat=recipe.compat)
        notices += first_frame.notices
    return Ltx2Plan(
        model=model,
        clip=clip,
        stages=tuple(stages),
        recipe=recipe,
        policy=policy,
        text=text,
        first_frame=first_frame,
        upsampler=upsampler,
        notices=[*notices, *text.notices],
    )


def usual_stages(request: Request, model: Ltx2Model, notices: list[str | None]) -> int:
    """The stages of a request without `--stages`: two for a large clip, if the model has the files for them."""
    if request.distilled_lora is not None:
        return 2
    if math.prod(asked_size(request) or model.defaults.size) <= ONE_STAGE_PIXELS:
        return 1
    needed = ["upsampler", "distilled_lora"] if (request.recipe or model.recipe) == "dev" else ["upsampler"]
    if missing := [flag(name) for name in needed if not model.has(name)]:
        notices.append(
            f"running one stage, though two are faster at this size; for those, give {' and '.join(missing)}"
        )
    return 1 if missing else 2


def _clip_and_layout(
    model: Ltx2Model, request: Request, recipe: Ltx2Recipe, image: Media | None, cell: int
) -> tuple[ClipSpec, Ltx2Layout]:
    """The clip, by default in the shape of its first frame `image`, and the layout of its last stage."""
    multiple, defaults = recipe.stages * cell, model.defaults_for(recipe.stages, recipe.usual_steps)
    if image:
        defaults = replace(defaults, size=canvas_like(image.size, defaults.size, multiple))
    clip = make_clip_spec(request, defaults, fps=request.fps or FPS, cell=cell, multiple=multiple, frames=FRAMES)
    audio_tokens = max(round(clip.frames / clip.fps * AUDIO_TOKENS_A_SECOND), 1)
    layout = Ltx2Layout(clip.grid, audio_tokens, clip.fps, has_first_frame=image is not None)
    require_tokens(layout.tokens + audio_tokens)
    return clip, layout


def _weights(model: Ltx2Model, loras: Sequence[LoraSpec], transformers: TransformerCache) -> Ltx2Weights:
    """The model's transformer with these LoRAs."""
    return transformers.weights(Ltx2Weights, *model.transformer, open_loras(loras, model))


def _refiner(
    model: Ltx2Model, request: Request, first: Ltx2Weights, transformers: TransformerCache, notices: list[str | None]
) -> Ltx2Weights:
    """The weights of the dev recipe's second stage: the `first` stage's, with the distilled LoRA if there is one."""
    if request.distilled_lora is not None:
        lora = parse_lora(request.distilled_lora)
    elif model.distilled_lora:
        lora = LoraSpec(model.distilled_lora)
    else:
        notices.append(
            "stage 2's three steps need the distilled LoRA, and this model has none, so the clip may be blurry; "
            "give it with --distilled-lora, or use --stages 1"
        )
        return first
    refiner, connectors = _weights(model, [*asked_loras(request), lora], transformers), model.connectors[1].shapes
    if refiner.loras.identity_at(connectors) != first.loras.identity_at(connectors):
        notices.append(f"the prompt is encoded once, so the changes of {lora.path} to the connectors are left out")
    return refiner


def _scheduler_notice(model: Ltx2Model) -> str | None:
    """The notice that the dev recipe overrules the folder's scheduler, which in 2.5 is set for the distilled one."""
    scheduler = model.find("scheduler/scheduler_config.json")
    if scheduler and not read_json(scheduler).get("use_dynamic_shifting"):
        return "the model's scheduler has no shift and is not used: the dev recipe runs its own shifted noise levels"
    return None


def _stage_record(stage: Ltx2Stage) -> dict[str, Any]:
    """A stage's entry in the run record's `sampling`."""
    schedule, policy = stage.schedule, stage.attention.policy
    record: dict[str, Any] = {
        "grid": list(stage.layout.grid),
        "sampler": "ancestral" if schedule.ancestral else "euler",
        "sigmas": list(schedule.sigmas),
        "passes": schedule.passes,
    }
    if stage.attention.method == "sparse":
        record["taus"] = [policy.tau_at(step) if step >= policy.dense_steps else None for step in range(schedule.steps)]
    return record
