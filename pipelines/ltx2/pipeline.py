"""LTX-2 as a family: how it encodes a request, and denoises it in one stage or two."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.measure.rates import Work
from ...engine.measure.record import Run, StepCacheRecord
from ...engine.ops.precision import choose_scheme, plain_scheme
from ...engine.runtime.device import Device
from ...engine.runtime.memory import Footprint, Memory
from ...engine.runtime.step_cache import StepCache
from ..cost import planned_attention
from ..denoise import Probe, attention_record, require_finite_step, warn_of_offloading
from ..estimate import Workload, file_bytes
from ..family import Family
from ..media.inputs import probe_input
from ..models.folders import Needed
from ..outputs.writers import LivePreview
from ..request import LoadOptions, Request
from .cost import forward_work
from .decoding import Ltx2Decoders
from .files import reads_gemma
from .gemma import gemma_shapes
from .lora import open_loras
from .model import Ltx2Model
from .plan import LoraFiles, Ltx2Plan, Ltx2Stage, make_plan, usual_stages
from .sampler import Streams, sample
from .transformer import Ltx2Transformer, Pass, Text
from .upsampler import Upsampler
from .weights import Ltx2Weights


class Ltx2Prompt(NamedTuple):
    """On the CPU."""

    texts: list[Text]  # of the prompt, and of the negative one if it is read
    first_frames: list[Tensor]  # [C, 1, h, w] for each stage that encodes one


class Ltx2Denoiser:
    def __init__(self, model: Ltx2Model, options: LoadOptions, device: Device, memory: Memory) -> None:
        self._model, self._precision, self._device, self._memory = model, options.precision, device, memory
        choose_scheme(self._precision, device, [])  # what the device rules out is refused before anything downloads
        # What each kept transformer was built from, and the newest plan's. 1 is a second stage with a LoRA of its own.
        self._built: dict[int, Ltx2Weights] = {}
        self._planned: dict[int, Ltx2Weights] = {}

    def before_download(self, request: Request) -> tuple[dict[str, Needed], Request]:
        model = self._model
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

    def plan(self, request: Request, cell: int) -> Ltx2Plan:
        return make_plan(request, self._model, cell, self._parts_for)

    def encode(self, job: Ltx2Plan, footprint: Footprint, run: Run) -> Ltx2Prompt:
        device, dtype = self._device.torch_device, job.weights.compute_format.dtype
        with run.stage("encode"):
            self._memory.make_room(footprint)
            texts = job.text.encode(job.prompts, device, dtype, run)
            return Ltx2Prompt(texts, job.first_frame.encode(device, dtype) if job.first_frame else [])

    def encode_ahead(self, jobs: Sequence[Ltx2Plan], run: Run) -> None:
        groups: dict[str, list[Ltx2Plan]] = {}  # of those whose prompts are encoded alike
        for job in jobs:
            changes = job.weights.loras.identity_at(job.text.connectors.weights.shapes)
            groups.setdefault(repr((changes, job.recipe.compat)), []).append(job)
        for group in groups.values():
            prompts = [prompt for job in group for prompt in job.prompts]
            deque(
                group[0].text.cached(prompts, self._device.torch_device, group[0].weights.compute_format.dtype, run),
                maxlen=0,
            )

    def denoise(
        self,
        job: Ltx2Plan,
        prompt: Ltx2Prompt,
        footprint: Footprint,
        preview: LivePreview | None,
        run: Run,
        probe: Probe,
    ) -> tuple[Tensor, Tensor]:
        """The video and audio latents, on the CPU."""
        first, last = job.stages[0], job.stages[-1]
        self._drop_outdated(job)
        generator, channels = torch.Generator().manual_seed(job.clip.seed), self._model.audio_vae[0]["latent_channels"]
        sampling = _Sampling(job, prompt, preview, run, probe)

        # No name holds a transformer between the stages, so that Memory can free one to make room.
        start = _noise(generator, first, channels)
        rows = sampling.stage(0, self._loaded(job, first, footprint, run), start)
        if last is not first:
            larger = self._upsampled(job, _latent(rows.video, first), run)
            start = _noised(generator, last, larger, rows.audio)
            refined = sampling.stage(1, self._loaded(job, last, footprint, run), start)
            rows = refined if job.recipe.refines_audio else refined._replace(audio=rows.audio)

        record = run.record
        record.attention = attention_record([stage.attention for stage in job.stages], last.layout.tokens)
        record.linears, record.loras = dict(sampling.linears), last.weights.loras.record()
        record.forwards, record.graph_replays = sampling.forwards, sampling.replays
        record.step_cache = StepCacheRecord(threshold=float(job.clip.request.step_cache), hits=sampling.hits)
        record.memory.streamed_blocks = footprint.offloaded
        return _latent(rows.video, last).cpu(), rows.audio.unflatten(1, (channels, -1)).transpose(0, 1).cpu()

    def _parts_for(self, number: int, files: LoraFiles) -> Ltx2Weights:
        """An earlier request's, if its files were the same: its LoRAs have counted what the kept blocks took."""
        config, weights = self._model.transformer
        loras = open_loras(files, self._model)
        for known in self._built.get(number), self._planned.get(number):
            if known and known.are_of(weights, loras):
                return known
        self._planned[number] = Ltx2Weights.planned(config, weights, self._precision, loras, self._device)
        return self._planned[number]

    def _drop_outdated(self, job: Ltx2Plan) -> None:
        """Free the kept transformers that were built from other files than this job's."""
        for stage in job.stages:
            number = int(stage.weights is not job.weights)
            if self._built.get(number) is not stage.weights:
                self._memory.drop(self._kept_as(number))
                self._built[number] = stage.weights

    def _kept_as(self, number: int) -> tuple[str, str]:
        return "refiner" if number else "transformer", self._precision

    def _loaded(self, job: Ltx2Plan, stage: Ltx2Stage, footprint: Footprint, run: Run) -> Ltx2Transformer:
        weights, name = stage.weights, self._kept_as(stage.weights is not job.weights)
        if weights is not job.stages[-1].weights:  # its blocks are smaller by a LoRA
            footprint = self._memory.arranged(replace(footprint, layers=job.stage_footprint(stage).layers))
        warn_of_offloading(footprint, run)
        with run.stage("load"):
            return self._memory.keep(
                name, footprint, lambda: Ltx2Transformer(weights, footprint.offloaded, run.progress)
            )

    def _upsampled(self, job: Ltx2Plan, latent: Tensor, run: Run) -> Tensor:
        model, dtype = self._model, job.weights.compute_format.dtype
        with run.stage("load"):
            upsampler = self._memory.keep(
                ("upsampler", dtype),
                job.upsampling(),
                lambda: Upsampler(model.upsampler, model.statistics, self._device.torch_device, dtype),
            )
        with run.stage("denoise", part="upsample"):
            return upsampler(latent)


@dataclass
class _Sampling:
    """One request's way through its stages, and the counts of what ran."""

    job: Ltx2Plan
    prompt: Ltx2Prompt
    preview: LivePreview | None
    run: Run
    probe: Probe
    done: int = 0  # steps
    forwards: int = 0
    replays: int = 0
    hits: int = 0
    linears: Counter[str] = field(default_factory=Counter)

    def stage(self, number: int, transformer: Ltx2Transformer, start: Streams) -> Streams:
        job, run, texts = self.job, self.run, self.prompt.texts
        stage, steps = job.stages[number], sum(1 if self.probe.one_step else stage.steps for stage in job.stages)
        layout, schedule, compat = stage.layout, stage.schedule, job.recipe.compat
        if self.probe.one_step:
            schedule = replace(schedule, sigmas=(schedule.sigmas[0], 0.0))
        passes = [Pass(texts[0]), *(Pass(texts[x.negative], x.perturbed, x.isolated) for x in schedule.guides)]
        probe = self.probe if stage is job.stages[-1] else Probe()
        probe.work = forward_work(stage.weights, layout, job.text_tokens, schedule.guides).amounts()
        attention = probe.watching(stage.attention, stage.weights.attention)
        threshold = job.clip.request.step_cache
        cache = StepCache(threshold, transformer.device.ranks) if threshold else None

        def velocities(rows: Streams, sigma: float, step: int) -> list[tuple[Tensor, Tensor]]:
            self.forwards += len(passes)
            return transformer(*rows, sigma, passes, context, attention, step, cache)

        transformer.linear_calls.clear()
        transformer.replays = 0
        with run.stage("denoise", part=f"stage_{number + 1}"):
            run.progress("denoise", self.done, steps)
            context = transformer.prepare(layout, compat=compat)
            rows = Streams(*(x.to(transformer.device.torch_device).contiguous() for x in start))
            given = layout.frame_tokens * layout.has_first_frame
            if number < len(self.prompt.first_frames):
                rows.video[:given] = _rows(self.prompt.first_frames[number])
            stepping = sample(velocities, rows, schedule, job.clip.seed, given, compat=compat)
            with probe.around():
                for rows, predicted in stepping:
                    self.done += 1
                    require_finite_step(*rows, self.done, steps)
                    if self.preview:
                        self.preview(_latent(predicted, stage), last=self.done == steps)
                    run.progress("denoise", self.done, steps)
        probe.attention = attention_record([stage.attention], layout.tokens)
        self.linears += transformer.linear_calls
        self.replays += transformer.replays
        self.hits += cache.hits if cache else 0
        return rows


def _noise(generator: torch.Generator, stage: Ltx2Stage, audio_channels: int) -> Streams:
    """In the order and shapes in which diffusers draws it."""
    config, layout = stage.weights.config, stage.layout
    video = torch.randn(config.video_channels, *layout.grid, generator=generator)
    audio = torch.randn(
        audio_channels, layout.audio_tokens, config.audio_channels // audio_channels, generator=generator
    )
    return Streams(_rows(video), audio.transpose(0, 1).flatten(1))


def _noised(generator: torch.Generator, stage: Ltx2Stage, latent: Tensor, audio: Tensor) -> Streams:
    """At the stage's first level, but for a given frame. diffusers draws rows here, unless there is such a frame."""
    layout, sigma, video = stage.layout, stage.schedule.sigmas[0], _rows(latent)
    if layout.has_first_frame:
        noise = _rows(torch.randn(latent.shape, generator=generator)).to(video.device)
        noise[: layout.frame_tokens] = video[: layout.frame_tokens]
    else:
        noise = torch.randn(video.shape, generator=generator).to(video.device)
    return Streams(video.lerp(noise, sigma), audio.lerp(torch.randn(audio.shape, generator=generator).to(audio), sigma))


def _rows(latent: Tensor) -> Tensor:
    return latent.flatten(1).T


def _latent(rows: Tensor, stage: Ltx2Stage) -> Tensor:
    return rows.T.unflatten(1, stage.layout.grid).contiguous()


def workload(job: Ltx2Plan, model: Ltx2Model, denoising: Footprint) -> Workload:
    layout, gemma, connectors = job.stages[-1].layout, model.text_encoder, model.connectors[1]
    sampled = [
        forward_work(stage.weights, stage.layout, job.text_tokens, stage.schedule.guides).steps(
            stage.attention, stage.steps, denoising.host
        )
        for stage in job.stages
    ]
    steps: dict[str | None, list[Work]] = {"stage_1": sampled[0].works}
    if job.upsampler:
        upsampling, weights = Work(), sum(map(math.prod, job.upsampler[1].shapes.values()))
        rows = (job.stages[0].layout.tokens + layout.tokens) // 2  # half of it runs at each size
        upsampling.multiply(plain_scheme(job.weights.compute_format), rows, weights)
        steps |= {"upsample": [upsampling], "stage_2": sampled[1].works}
    return Workload(
        tokens={"video": layout.tokens, "audio": layout.audio_tokens, "text": job.text_tokens},
        attention=planned_attention(sampled, layout.tokens),
        steps=steps,
        text_bytes=file_bytes(gemma.weights, gemma_shapes(gemma.config)) + file_bytes(connectors, connectors.shapes),
    )


def _check(model: Ltx2Model, request: Request) -> None:
    if request.first_frame is not None:
        probe_input(request.first_frame, "--first-frame")
    model.select(request.recipe)


FAMILY = Family(
    name="ltx2",
    open=lambda options: Ltx2Model(options.model, dict(options.overrides)),
    denoiser=Ltx2Denoiser,
    decoders=Ltx2Decoders,
    workload=workload,
    check=_check,
)
