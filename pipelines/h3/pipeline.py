"""H3 as a family: how it plans, encodes and denoises a request."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attention.interface import Attention
from ...engine.errors import InputError
from ...engine.measure.record import Run, RunRecord, StepCacheRecord
from ...engine.ops.precision import choose_scheme
from ...engine.runtime.device import Device
from ...engine.runtime.memory import Footprint, Memory
from ...engine.runtime.step_cache import StepCache
from ..clip_spec import require_tokens
from ..cost import planned_attention
from ..denoise import Probe, attention_record, warn_of_offloading
from ..estimate import Workload, file_bytes
from ..family import Family
from ..models.folders import Needed
from ..outputs.writers import LivePreview
from ..request import LoadOptions, Request, asked_loras
from ..text.tokenizers import ByteTokenizer
from .conditioning import Conditioning, H3Prompt, Inputs, encode_texts
from .config import PATCH
from .cost import choose_chunking, forward_work, loading_bytes, refining_bytes, step_bytes, transformer_footprint
from .decoding import H3Decoders
from .files import in_vision_tower, reads_text
from .layout import H3Layout
from .lora import H3Loras, find_time_embedder
from .model import H3Model
from .plan import H3ClipSpec, make_h3_clip_spec
from .sampler import H3Schedule, denoise, draw_noise
from .text import text_shapes
from .transformer import H3Transformer
from .weights import H3Weights

BYTES_A_TOKEN = 3  # of UTF-8, to plan memory without a tokenizer: English has 4, Chinese about 3


@dataclass(frozen=True)
class H3Plan:
    """A request that has passed every check. No weights have been read."""

    clip: H3ClipSpec
    schedule: H3Schedule
    conditioning: Conditioning
    weights: H3Weights
    attention: Attention
    notices: list[str | None]
    prompt_tokens: int  # about; they are known once the text is encoded
    model_shifts: tuple[float, float]  # the schedule may have others

    @property
    def layout(self) -> H3Layout:
        return self.clip.layout(self.conditioning.vision_tokens + self.prompt_tokens, self.conditioning.spans)

    @property
    def forwards(self) -> int:
        return self.clip.steps

    def footprints(self) -> tuple[Footprint, Footprint]:
        encoding = self.conditioning.peak_bytes(self.prompt_tokens, self.weights.compute_format.dtype)
        return Footprint(working=encoding), self.denoising(self.layout)

    def denoising(self, layout: H3Layout) -> Footprint:
        cached = self.clip.request.step_cache > 0
        return transformer_footprint(self.weights, layout.tokens, layout.text_tokens, layout.audio_start, cached=cached)

    def as_flags(self) -> dict[str, Any]:
        schedule = self.schedule
        shifts = {"shift": schedule.video_shift, "audio_shift": schedule.audio_shift}
        return self.clip.as_flags() | {"sampler": schedule.sampler, **shifts}

    def write_record(self, record: RunRecord) -> None:
        record.model["shifts"], record.tags = list(self.model_shifts), self.conditioning.tags


class H3Denoiser:
    def __init__(self, model: H3Model, options: LoadOptions, device: Device, memory: Memory) -> None:
        precision = options.precision
        self._model, self._precision, self._device, self._memory = model, precision, device, memory
        choose_scheme(precision, device, [])  # what the device rules out is refused before anything downloads
        self._kept_as = "transformer", precision
        self._loaded: H3Weights | None = None  # what the kept transformer was built from
        self._planned: H3Weights | None = None

    def before_download(self, request: Request) -> tuple[dict[str, Needed], Request]:
        components: dict[str, Needed] = dict.fromkeys(("transformer", "tokenizer", "audio_vae"), bool)
        components["text_encoder"] = reads_text
        if request.first_frame or request.last_frame or request.references:
            components |= {"vae": bool, "text_encoder": lambda key: reads_text(key) or in_vision_tower(key)}
        return components, replace(request, loras=[])

    def plan(self, request: Request, pixels_a_cell: int) -> H3Plan:
        inputs = Inputs.opened(request.first_frame, request.last_frame, request.references)
        model, weights = self._model, self._parts_for(request)
        config, defaults = weights.config, model.defaults
        shift, audio_shift = (None if x is None else float(x) for x in (request.shift, request.audio_shift))
        schedule, notices = weights.loras.schedule(
            steps=None if request.steps is None else int(request.steps),
            shift=shift,
            audio_shift=audio_shift,
            sampler=request.sampler or "euler",
            default=H3Schedule(defaults.steps, *model.shifts),
        )
        notices += weights.loras.mismatches(model.partition)
        size = inputs.size(defaults, PATCH * pixels_a_cell) or defaults.size
        clip = make_h3_clip_spec(
            request, replace(defaults, size=size, steps=schedule.steps), pixels_a_cell, config.layers
        )
        if (width := model.text_encoder.config["hidden_size"]) != config.text_width:
            raise InputError(
                f"the text encoder is {width} wide and the transformer takes {config.text_width}; "
                "give --text-encoder the one that belongs to it"
            )
        prompt_tokens = len(request.prompt.encode())
        if not isinstance(model.tokenizer, ByteTokenizer):  # any other takes seconds to import
            prompt_tokens = math.ceil(prompt_tokens / BYTES_A_TOKEN)
        canvas = clip.grid[2] * pixels_a_cell, clip.grid[1] * pixels_a_cell
        conditioning = Conditioning(inputs, model, canvas, clip.frames, pixels_a_cell)
        attention = weights.attention(request.attention, clip.policy)
        tags = [f"{tag} is {file}" for tag, file in conditioning.tags.items()]
        schemes = [scheme.notice for scheme in weights.schemes.values()]
        said = [*clip.notices, *notices, *tags, *conditioning.notices, *schemes, *attention.notices]
        job = H3Plan(clip, schedule, conditioning, weights, attention, said, prompt_tokens, model.shifts)
        require_tokens(job.layout.tokens)
        self._device.ranks.require_tokens(clip.layout(1, conditioning.spans).tokens)  # a prompt may be one token
        return job

    def encode(self, job: H3Plan, footprint: Footprint, run: Run) -> H3Prompt:
        with run.stage("encode"):
            self._memory.make_room(footprint)
            return job.conditioning.encode(
                job.clip.request.prompt, self._device.torch_device, job.weights.compute_format.dtype, run
            )

    def encode_ahead(self, jobs: Sequence[H3Plan], run: Run) -> None:
        prompts = [(job.conditioning, job.clip.request.prompt) for job in jobs]
        deque(encode_texts(prompts, self._device.torch_device, jobs[0].weights.compute_format.dtype, run), maxlen=0)

    def denoise(
        self, job: H3Plan, prompt: H3Prompt, footprint: Footprint, preview: LivePreview | None, run: Run, probe: Probe
    ) -> tuple[Tensor, Tensor]:
        """The video and audio latents, on the CPU."""
        clip, attention, device = job.clip, job.attention, self._device.torch_device
        layout = clip.layout(len(prompt.states), job.conditioning.spans, prompt.vision_spans)
        if layout.tokens > job.layout.tokens:  # the prompt has more tokens than its length suggested
            working = max(footprint.working, job.denoising(layout).working)
            footprint = self._memory.arranged(replace(footprint, working=working))
        warn_of_offloading(footprint, run)
        with run.stage("load"):
            transformer = self._load(job, layout, footprint, run)
        generator = torch.Generator().manual_seed(clip.seed)
        with run.stage("encode"):
            context = transformer.prepare(prompt.states, layout, prompt.cond_tokens(generator))
        schedule = replace(job.schedule, steps=1) if probe.one_step else job.schedule
        probe.work = forward_work(job.weights, layout).amounts()
        attend, forwards = probe.watching(attention, job.weights.attention), 0
        threshold = float(clip.request.step_cache)
        cache = StepCache(threshold, self._device.ranks) if threshold else None

        levels = job.schedule.levels()  # as precomputed, also for a probe's one step

        def velocity(video: Tensor, audio: Tensor, step: int) -> tuple[Tensor, Tensor]:
            nonlocal forwards
            forwards += 1
            return transformer(video, audio, levels[step], context, partial(attend, step=step), cache)

        def on_step(done: int, predicted: Tensor) -> None:
            if preview:
                preview(layout.video_latent(predicted), last=done == schedule.steps)
            run.progress("denoise", done, schedule.steps)

        transformer.linear_calls.clear()
        with run.stage("denoise"):
            run.progress("denoise", 0, schedule.steps)
            video, audio = (rows.to(device) for rows in draw_noise(generator, layout, transformer.config))
            with probe.around():
                video, audio = denoise(velocity, video, audio, schedule, on_step)
        record = run.record
        record.forwards = forwards
        record.attention = probe.attention = attention_record([attention], layout.tokens)
        record.step_cache = StepCacheRecord(threshold=threshold, hits=cache.hits if cache else 0)
        record.linears = dict(transformer.linear_calls)
        record.loras = job.weights.loras.record()
        record.memory.streamed_blocks = footprint.offloaded
        record.memory.head_groups, record.memory.row_chunks = context.chunking
        return layout.video_latent(video.cpu()), layout.audio_latent(audio.cpu())

    def _parts_for(self, request: Request) -> H3Weights:
        """An earlier request's, if its files were the same: its LoRAs have counted what the kept blocks took."""
        config, weights = self._model.transformer
        partition = self._model.partition or ("ref2va" if request.references else "fl2va")
        loras = H3Loras.opened(
            asked_loras(request), config, weights, partial(find_time_embedder, self._model, partition)
        )
        for known in self._loaded, self._planned:
            if known and known.are_of(weights, loras):
                return known
        self._planned = H3Weights.planned(config, weights, self._precision, loras, self._device)
        return self._planned

    def _load(self, job: H3Plan, layout: H3Layout, footprint: Footprint, run: Run) -> H3Transformer:
        weights = job.weights
        if weights is not self._loaded:
            self._memory.drop(self._kept_as)
            self._loaded = weights
        run.progress("load", 0, weights.config.layers)
        transformer = self._memory.keep(
            self._kept_as, footprint, lambda: H3Transformer(weights, footprint.offloaded, run.progress)
        )
        transformer.precompute(layout, job.schedule.levels(), run)
        run.progress("load", weights.config.layers, weights.config.layers)
        return transformer


def workload(job: H3Plan, model: H3Model, denoising: Footprint) -> Workload:
    weights, layout, text = job.weights, job.layout, model.text_encoder
    steps = forward_work(weights, layout).steps(job.attention, job.clip.steps, denoising.host)
    split = choose_chunking(weights, layout.tokens)
    working = {
        "encode": refining_bytes(weights, layout.text_tokens, layout.audio_start),
        "load": loading_bytes(weights),
    }
    if not job.clip.request.step_cache:  # or the footprint, which counts the cache
        working["denoise"] = step_bytes(weights, layout.tokens, layout.audio_start)
    return Workload(
        tokens={
            "text": layout.text_tokens,
            "conditions": layout.audio_start - layout.text_tokens,
            "audio": layout.prefix - layout.audio_start,
            "video": layout.tokens - layout.prefix,
        },
        attention=planned_attention([steps], layout.tokens, split.head_groups),
        chunking=split._asdict(),
        steps={None: steps.works},
        working=working,
        text_bytes=file_bytes(text.weights, text_shapes(text.config)),
    )


def _check(model: H3Model, request: Request) -> None:
    Inputs.opened(request.first_frame, request.last_frame, request.references)
    model.select(references=bool(request.references))


FAMILY = Family(
    name="h3",
    open=lambda options: H3Model(options.model, dict(options.overrides), options.qkv_layout),
    denoiser=H3Denoiser,
    decoders=H3Decoders,
    workload=workload,
    check=_check,
)
