"""LTX-2 as a family: how it plans and encodes a request, and denoises it in one stage or two."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.measure.record import Run
from ...engine.runtime.device import Device
from ...engine.runtime.memory import Footprint, Memory
from ...engine.runtime.step_cache import StepCache
from ..denoise import Denoising, Probe, Sample, Streams, Trajectory, TransformerCache, warn_of_offloading
from ..family import Family
from ..media.inputs import probe_input
from ..models.folders import Needed
from ..outputs.writers import LivePreview
from ..request import LoadOptions, Request
from .decoding import Ltx2Decoders
from .files import reads_gemma
from .model import Ltx2Model
from .plan import Ltx2Plan, Ltx2Stage, make_plan, usual_stages
from .sampler import Ltx2Schedule, add_noise, audio_latent, draw_noise, sample, video_tokens
from .transformer import Ltx2Context, Ltx2Transformer, Pass, Text
from .upsampler import Upsampler


class Ltx2Prompt(NamedTuple):
    """A request's encoded prompts and first frame, on the CPU."""

    texts: list[Text]  # of the prompt, and of the negative one if it is read
    first_frames: list[Tensor]  # [C, 1, h, w] for each stage that encodes one


class Ltx2Denoiser:
    """Plans, encodes and denoises LTX-2's requests, and keeps the transformers between them."""

    def __init__(self, options: LoadOptions, device: Device, memory: Memory) -> None:
        self._device, self._memory = device, memory
        self._transformers = TransformerCache(options.precision, device, memory)

    def before_download(self, model: Ltx2Model, request: Request) -> tuple[dict[str, Needed], Request]:
        recipe, stages = request.recipe or model.recipe, int(request.stages or usual_stages(request, model, []))
        names = ["transformer", "connectors", "audio_vae"]
        if stages == 2 or request.first_frame:
            names.append(model.own_vae)
        if stages == 2:
            names.append("upsampler")
            if recipe == "dev" and request.distilled_lora is None and model.has("distilled_lora"):
                names.append("distilled_lora")
        components: dict[str, Needed] = dict.fromkeys(names, bool)
        components["text_encoder"] = reads_gemma
        return components, replace(request, recipe=recipe, stages=stages, loras=[], distilled_lora=None)

    def plan(self, model: Ltx2Model, request: Request, cell: int) -> Ltx2Plan:
        return make_plan(model, request, cell, self._transformers)

    def encode(self, plan: Ltx2Plan, footprint: Footprint, run: Run) -> Ltx2Prompt:
        device, dtype = self._device.torch_device, plan.weights.compute_format.dtype
        with run.stage("encode"):
            self._memory.make_room(footprint)
            texts = plan.text.encode(plan.prompts, device, dtype, run)
            return Ltx2Prompt(texts, plan.first_frame.encode(device, dtype) if plan.first_frame else [])

    def encode_ahead(self, plans: Sequence[Ltx2Plan], run: Run) -> None:
        groups: dict[str, list[Ltx2Plan]] = {}  # of the plans whose prompts are encoded alike
        for plan in plans:
            changes = plan.weights.loras.identity_at(plan.text.connectors.weights.shapes)
            groups.setdefault(repr((changes, plan.recipe.compat)), []).append(plan)
        for group in groups.values():
            prompts = [prompt for plan in group for prompt in plan.prompts]
            device, dtype = self._device.torch_device, group[0].weights.compute_format.dtype
            deque(group[0].text.cached(prompts, device, dtype, run), maxlen=0)

    def denoise(
        self,
        plan: Ltx2Plan,
        prompt: Ltx2Prompt,
        footprint: Footprint,
        preview: LivePreview | None,
        run: Run,
        probe: Probe,
    ) -> tuple[Tensor, Tensor]:
        self._transformers.drop_unused(plan.stages)
        denoising = Denoising(plan.stages, plan.clip.request.step_cache, preview, probe, run)
        generator = torch.Generator().manual_seed(plan.clip.seed)
        audio_channels = plan.model.audio_vae[0]["latent_channels"]
        replays = []

        def run_stage(stage: Ltx2Stage, start: Streams, first_frames: list[Tensor]) -> Streams:
            """Load a stage's transformer and denoise. No local outlives the call, so `Memory` can free it."""
            transformer = self._load(plan, stage, footprint, run)
            with run.stage("denoise", part=stage.name):
                context = transformer.prepare(stage.layout, compat=plan.recipe.compat)
                if first_frames:
                    start.video[: stage.layout.frame_tokens] = video_tokens(first_frames[0])
            sampler, transformer.replays = _sampler(plan, stage, transformer, context, prompt.texts), 0
            tokens = denoising.run_stage(stage, transformer, start, sampler, plan.stage_work(stage).step_cost())
            replays.append(transformer.replays)
            return tokens

        first, last = plan.stages[0], plan.stages[-1]
        noise = draw_noise(generator, first.layout, first.weights.config, audio_channels)
        tokens = run_stage(first, noise, prompt.first_frames)
        if last is not first:
            upsampled = self._upsample(plan, first.layout.video_latent(tokens.video), run)
            noised = add_noise(generator, upsampled, tokens.audio, last.layout, last.schedule.sigmas[0])
            refined = run_stage(last, noised, prompt.first_frames[1:])
            tokens = refined if plan.recipe.refines_audio else refined._replace(audio=tokens.audio)

        denoising.write_record()
        run.record.graph_replays, run.record.memory.streamed_blocks = sum(replays), footprint.offloaded
        return last.layout.video_latent(tokens.video).cpu(), audio_latent(tokens.audio, audio_channels).cpu()

    def _load(self, plan: Ltx2Plan, stage: Ltx2Stage, footprint: Footprint, run: Run) -> Ltx2Transformer:
        """The stage's transformer. `footprint` is the last stage's, and has working room for every stage."""
        weights = stage.weights
        if weights is not plan.stages[-1].weights:  # its blocks are smaller by a LoRA
            footprint = self._memory.arranged(replace(footprint, layers=plan.stage_footprint(stage).layers))
        warn_of_offloading(footprint, run)
        with run.stage("load"):
            return self._transformers.load(
                weights, footprint, lambda: Ltx2Transformer(weights, footprint.offloaded, run.progress)
            )

    def _upsample(self, plan: Ltx2Plan, latent: Tensor, run: Run) -> Tensor:
        model, dtype = plan.model, plan.weights.compute_format.dtype
        with run.stage("load"):
            files = model.upsampler[1].identity, model.statistics.identity  # a folder may hold several versions
            upsampler = self._memory.keep(
                ("upsampler", files, dtype),
                plan.upsampler_footprint(),
                lambda: Upsampler(model.upsampler, model.statistics, self._device.torch_device, dtype),
            )
        with run.stage("denoise", part="upsample"):
            return upsampler(latent)


def _sampler(
    plan: Ltx2Plan, stage: Ltx2Stage, transformer: Ltx2Transformer, context: Ltx2Context, texts: list[Text]
) -> Sample[Ltx2Schedule]:
    """LTX-2's sampler, with the transformer's plain pass and guidance passes as its velocities."""
    guided = [Pass(texts[guide.negative], guide.perturbed, guide.isolated) for guide in stage.schedule.guides]
    passes = [Pass(texts[0]), *guided]
    clean_tokens = stage.layout.frame_tokens if stage.layout.has_first_frame else 0

    def trajectory(
        start: Streams, schedule: Ltx2Schedule, attention: Callable[..., Tensor], cache: StepCache | None
    ) -> Trajectory:
        def velocities(tokens: Streams, sigma: float, step: int) -> list[tuple[Tensor, Tensor]]:
            return transformer(*tokens, sigma, passes, context, attention, step, cache)

        return sample(velocities, start, schedule, plan.clip.seed, clean_tokens, compat=plan.recipe.compat)

    return trajectory


def _check(request: Request) -> None:
    if request.first_frame is not None:
        probe_input(request.first_frame, "--first-frame")


FAMILY = Family(
    name="ltx2",
    open=lambda options: Ltx2Model(options.model, dict(options.overrides)),
    check=_check,
    denoiser=Ltx2Denoiser,
    decoders=Ltx2Decoders,
)
