"""The path of a request on a loaded model: plan, encode, denoise, decode, write."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..engine.errors import InputError, choice
from ..engine.files import PathLike, user_path
from ..engine.measure.record import Progress, Run, environment
from ..engine.precompile import Precompiler
from ..engine.runtime.device import ONE_RANK, Device
from ..engine.runtime.memory import Footprint, Memory, SharedMemory
from ..vae.options import DECODERS, require_limit
from .clip_spec import drawn_seed
from .decoding import Decoders
from .denoise import Probe
from .editing.edit import Edit
from .editing.flags import CLIP_FLAGS, check_editing, editing_flags
from .editing.original import DELIVERED, delivered_span, encoded_notice
from .editing.source import sounds_beside
from .editing.splice import Audio, audio_from, from_frame, spliced_audio, spliced_output
from .editing.timeline import SourceLatents
from .estimate import estimate, forecast, require_runnable
from .family import Family, Model, Plan, planned
from .models.registry import require_own
from .origin import decoding_origin, embedded_text, note_origin
from .outputs.destination import Destination, Outputs
from .outputs.latents import Latents, audio_beside, output_size
from .outputs.result import ClipOutput, LatentsRescue, Result
from .outputs.writers import LivePreview
from .request import LoadOptions, Request, asked_size, files_read, parse_lora
from .rewriting.rewrite import Prompts
from .upscale import with_draft_settings

Footprints = dict[str, Footprint]  # by phase
Write = Callable[[], Result]  # finishes a clip's files; it needs no device, so it may run beside the next request

PRECOMPILER = Precompiler(f"{__package__}.dry_run")


class CheckedRequest(NamedTuple):
    """A request that `Runner.check` has accepted."""

    plan: Plan
    settings: dict[str, Any]  # the flags that would repeat it, with every default filled in
    warnings: list[str]
    record: dict[str, Any]  # the run record of the plan phase, for reports


class Runner:
    """A model on a device, with the weights that it keeps between requests. `Pipeline` and the commands use it."""

    def __init__(
        self,
        family: Family,
        model: Model,
        options: LoadOptions,
        device: Device,
        shared_memory: SharedMemory | None = None,
    ) -> None:
        if (options.precision, options.decoder_precision) == ("fp32", "auto"):
            options = replace(options, decoder_precision="fp32")
        self.family, self.model, self.options, self.device = family, model, options, device
        self.memory = shared_memory or Memory(self.device, options.max_vram)
        self._foreign_bytes = shared_memory.foreign_bytes if shared_memory else lambda: 0
        self._denoiser = family.denoiser(options, self.device, self.memory)
        self._precompiles = device.kernels and device.torch_device.type == "cuda"
        self._prompts = Prompts(family.name, self.device, self.memory)
        self.decoders = family.decoders(model, options.decoder_precision, self.device, self.memory)

    def start(
        self,
        request: Request,
        output: PathLike | None = None,
        save_latents: PathLike | None = None,
        preview: PathLike | None = None,
        *,
        keep_frames: bool = True,
        progress: Progress | None = None,
    ) -> Write:
        """Run a request as far as its last decoded frame, and return the call that finishes writing it."""
        outputs = self._outputs(output, save_latents, preview, inputs=self.input_files(request))
        if outputs.clip and (size := asked_size(request)):  # now, because planning may start a download
            outputs.clip.require_fit(*size)
        ranks = self.device.ranks

        with self.running(progress) as run, ExitStack() as stack:
            if self._precompiles:
                stack.enter_context(PRECOMPILER.clip(self._kind(request)))
            with run.planning():
                plan, footprints = self._prepare(request, bool(outputs.preview), run, outputs.latents)
                clip = _clip_output(plan, outputs.clip, keep_frames, run)
            stack.enter_context(self._compiling_ahead(request))  # again, since the files may only now be downloaded

            whole = keep_frames or bool(outputs.latents)
            latents, to_decode = self._sample(plan, footprints, outputs.preview, Probe(), run, whole=whole)

            decoders = self.decoders.for_model(plan.model)
            seconds = plan.decoded.frames / plan.clip.fps
            decode = partial(
                self.decode, decoders, to_decode, request.decoder, request.min_psnr_full, clip, run, seconds
            )
            if ranks.rank:  # only the first rank has files to write, or to rescue
                return decode()
            rescue = LatentsRescue(latents, outputs, run, shared=ranks.size > 1)
            with rescue.guarding():
                write = decode(partial(spliced_audio, plan.edit) if plan.edit else None)

        return partial(rescue.finish, lambda: replace(write(), latents=latents))

    def check(self, request: Request, clip: Destination | None = None, *, preview: bool = False) -> CheckedRequest:
        """Plan a request, and refuse it if `start` would. This disturbs no run of another `Runner`."""
        run = self._begin(Run(self.device, aside=True))
        with self.device.current(), run.stage("plan"):
            plan, _ = self._plan_with_memory(request, preview, run)
            if clip:
                clip.require_fit(*plan.clip.size)
        return CheckedRequest(plan, run.record.request, run.warnings, run.as_json())

    def plan_report(self, request: Request, *, preview: bool) -> dict[str, Any]:
        """Describe what a request would run, and estimate its memory and time. Nothing is downloaded."""
        with self.running(None) as run, run.planning(), self.model.without_downloads():
            plan = self._plan(request, preview, run)
            note_origin(run, request, plan.model, self.options)
            return forecast(plan, self.decoders.for_model(plan.model), run, preview=preview)

    def rewrite(self, request: Request, progress: Progress | None) -> tuple[Request, list[str]]:
        """The request with its seed drawn and its prompt as the model would read it, and the warnings about that."""
        request = replace(request, seed=drawn_seed(request))
        with self.running(progress) as run:
            plan = self._plan(request, False, run)
            run.warnings.clear()  # those about the clip
            if rewritten := self._prompts.rewritten(plan, run):
                request = rewritten.applied(request)
            return request, [*run.warnings, *self._prompts.notices(plan, request.prompt)]

    def encode_ahead(self, requests: Sequence[Request], progress: Progress | None = None) -> None:
        """Put the requests' prompts into the text cache, in as few passes over the text encoder as memory allows."""
        with self.running(progress) as run:
            plans = [self._plan_with_memory(request, False, run) for request in requests]
            self._prompts.write_ahead([plan for plan, _ in plans], run)
            for number, request in enumerate(requests):
                if rewritten := self._prompts.rewritten(plans[number][0], run):
                    plans[number] = self._plan_with_memory(rewritten.applied(request), False, run)
            if plans:
                self.memory.make_room(max((footprints["encode"] for _, footprints in plans), key=Footprint.reserved))
                self._denoiser.encode_ahead([plan for plan, _ in plans], run)

    def denoise(
        self, request: Request, probe: Probe, progress: Progress | None, *, whole: bool = True
    ) -> tuple[Latents, dict[str, Any]]:
        """Run a request as far as its latents, which are `whole` as in `_sample`. Return them with the run record."""
        with self.running(progress) as run:
            with run.planning():
                plan, footprints = self._prepare(request, False, run)
            return self._sample(plan, footprints, None, probe, run, whole=whole)[0], run.as_json()

    def decode(
        self,
        decoders: Decoders,
        latents: Latents,
        decoder: str,
        min_psnr_full: float,
        clip: ClipOutput,
        run: Run,
        seconds: float,
        splice: Callable[[Audio | None], Audio | None] | None = None,
    ) -> Write:
        """Decode the audio, then stream the video into `clip`. Ranks after the first only decode tiles for it.

        The latents last so many `seconds`. `splice` turns their sound into the clip's.
        """
        ranks, spec = self.device.ranks, decoders.specs.get(decoder)
        shares_tiles = spec is not None and spec.decoder.shares_tiles
        if ranks.rank:
            if shares_tiles:
                deque(decoders.video(decoder, latents, min_psnr_full, run).shared(ranks).stream(latents.video), 0)
            result = Result(
                frames=None, fps=clip.fps, sound=None, sample_rate=None, latents=latents, record=run.as_json()
            )
            return lambda: result
        if ranks.size > 1 and not shares_tiles:
            run.warn(f"this {decoder} decoder has no tiles to share out, so the first rank decodes alone")
        audio = None if latents.audio is None else decoders.audio(latents.audio, seconds, run)
        if splice:
            with run.stage("decode"):
                audio = splice(audio)
        video_decoder = decoders.video(decoder, latents, min_psnr_full, run).shared(ranks)
        return clip.stream(latents, video_decoder, audio, run)

    def decode_saved(
        self,
        latents: Latents | PathLike,
        *,
        decoder: str,
        min_psnr_full: float,
        output: PathLike | None,
        keep_frames: bool,
        progress: Progress | None,
        crf: int | None = None,
        comment: str | None = None,
        edit: Edit | None = None,
    ) -> Result:
        """Check the latents of an earlier run, then decode and write them, with the source of any `edit` spliced in."""
        file = None if isinstance(latents, Latents) else os.fspath(latents)
        outputs = self._outputs(
            output, inputs=[*self.input_files(), *([user_path(file), audio_beside(user_path(file))] if file else [])]
        )
        decoder = choice("--decoder", decoder, DECODERS)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        latents = edit.to_decode(latents) if edit else latents
        decoders = self.decoders.for_model(self.model.for_latents(latents.request))
        settings = {"decoder": decoder, "min_psnr_full": min_psnr_full}
        with self.running(progress) as run:
            with run.planning():
                decoders.require_family(latents)
                self.require_own(settings)
                config = decoders.plan(decoders.choices(decoder), run)
                latents = decoders.adopt(latents, decoder, run)
                decoders.require_decodable(latents, config)
                decoders.require_room(decoders.choices(decoder), latents)
                frames, fps = config.frames(latents.video.shape[1]), decoders.fps(latents, run)
                span, size = delivered_span(latents, frames), output_size(latents, config.patch)
                crf, splice = latents.request.get("crf") if crf is None else crf, partial(from_frame, first=span.start)
                clip = ClipOutput(
                    size, len(span), fps, outputs.clip, keep_frames, crf=crf, splice=splice, comment=comment
                )
                sound = partial(audio_from, seconds=span.start / fps)
                if edit:
                    clip, sound = spliced_output(edit, clip), partial(spliced_audio, edit)
                else:
                    run.warn(encoded_notice(latents, (*CLIP_FLAGS, "audio"), "--from repeats the run with it"))
            run.record.request = {"latents": file, **settings, **self.options.as_flags()}
            run.record.latents_request, run.record.fps = latents.request, clip.fps
            run.record.origin = decoding_origin(latents.origin)
            return self.decode(decoders, latents, decoder, min_psnr_full, clip, run, frames / fps, sound)()

    def require_own(self, settings: dict[str, Any]) -> None:
        """Refuse the settings that only another family takes."""
        require_own(self.family.name, self.model.name, settings)

    def input_files(self, request: Request | None = None) -> list[PathLike]:
        """The model's files and the request's, which no output may replace."""
        request = request and with_draft_settings(request)
        files = [*files_read(self.model.with_own_loras(request)), *sounds_beside(request)] if request else []
        return [*self.model.weight_files(), *files]

    def sharing(self, memory: SharedMemory, **precisions: Any) -> "Runner":
        """A runner of this model at other precisions. Those on one `memory` share decoders, and take turns to fit."""
        return Runner(self.family, self.model, replace(self.options, **precisions), self.device, memory)

    @contextmanager
    def running(self, progress: Progress | None) -> Iterator[Run]:
        """Begin a run, with the device current and the memory limit in force."""
        with self.device.current(), self.memory.enforced():
            yield self._begin(Run(self.device, progress, self._foreign_bytes))

    def _begin(self, run: Run) -> Run:
        """Give a new run the facts and warnings that hold for every request on this runner."""
        run.record.model = {"name": self.model.name, "family": self.family.name}
        run.record.ranks = self.device.ranks.size
        run.warn(*self.model.name_notices)
        if self.device.kernel_fault:
            run.warn(f"our Triton kernels cannot run ({self.device.kernel_fault}); slower torch code runs instead")
        if self.options.max_vram is not None and not self.device.is_gpu:
            run.warn("on a CPU, --max-vram plans as it would on a GPU, but saves no memory")
        return run

    def _compiling_ahead(self, request: Request) -> AbstractContextManager[None]:
        """Have `dry_run` compile the request's kernels in another process, should any be missing from the disk."""
        return PRECOMPILER.serving(partial(self._dry_job, request)) if self._precompiles else nullcontext()

    def _kind(self, request: Request) -> object:
        """What requests have in common if they are likely to launch the same kernels."""
        given = [name for name, value in vars(request).items() if value and name not in ("seed", "_earlier")]
        shape = request.size, request.frames, request.seconds, len(request.references), len(request.loras)
        return environment(self.device), self.options, given, shape, request.attention, request.decoder

    def _dry_job(self, request: Request) -> tuple[Any, ...]:
        """The arguments of `dry_run`: the request as one rank would run it, with no rewriter and no limit on memory."""
        from ..engine.kernels.compile_only import AbsentDriver

        request = replace(request, rewrite=False, rewriter=None, rewriter_adapter=None, _earlier=None)
        options = replace(self.options, model=self.options.model if self.model.named else None, max_vram=None)
        return self.family.name, options, replace(self.device, ranks=ONE_RANK), request, AbsentDriver.like_active()

    def _outputs(self, *paths: PathLike | None, inputs: Iterable[PathLike]) -> Outputs:
        """Check the paths of the clip, the latents and the preview. Ranks after the first write none of them."""
        return Outputs.checked(None) if self.device.ranks.rank else Outputs.checked(*paths, inputs=inputs)

    def _plan(self, request: Request, preview: bool, run: Run) -> Plan:
        """Check everything about a request but its memory, and note in the record what will run."""
        self.require_own(vars(request))
        check_editing(request)
        request = with_draft_settings(request)
        self.family.check(request)
        model = self.model.for_request(request)
        decoders = self.decoders.for_model(model)
        choices = decoders.choices(request.decoder)
        if preview:
            choices = [*choices, decoders.reference("preview")]
        self._approve_download(model, request, [name for name, _ in choices], preview)
        transformer = model.transformer[0]
        config = decoders.plan(choices, run)
        decoders.require_channels(
            transformer.video_channels, transformer.audio_channels, config, "the transformer makes"
        )
        plan = planned(self.family, self._denoiser, decoders, model.with_own_loras(request), config, run)
        if plan.edit:
            plan.edit.require_version(model.facts.get("version"))

        run.warn(*model.notices, *plan.notices, *(plan.edit.notices if plan.edit else []))
        run.record.request = self._settings(plan, request)
        run.record.fps = plan.edit.output_fps if plan.edit else plan.clip.fps
        run.record.model |= model.facts
        plan.write_record(run.record)
        self._prompts.check(plan, run)
        return plan

    def _plan_with_memory(self, request: Request, preview: bool, run: Run) -> tuple[Plan, Footprints]:
        """Plan a request, and fit each of its phases into memory. One that cannot fit is refused."""
        with self._compiling_ahead(request):
            plan = self._plan(request, preview, run)
        footprints = estimate(plan, self.decoders.for_model(plan.model), self.memory, preview=preview)
        run.record.memory.estimated_bytes = {phase: footprint.peak for phase, footprint in footprints.items()}
        return plan, footprints

    def _prepare(
        self, request: Request, preview: bool, run: Run, latents: Path | None = None
    ) -> tuple[Plan, Footprints]:
        """Plan a request that is about to run, with the seed and the prompt that all ranks share; note its origin."""
        seeded = replace(request, seed=self.device.ranks.agree(drawn_seed(request)))
        plan, footprints = self._plan_with_memory(seeded, preview, run)
        if rewritten := self._prompts.rewritten(plan, run):
            request = rewritten.applied(request)
            plan, footprints = self._plan_with_memory(rewritten.applied(seeded), preview, run)
        self.memory.remember(plan.sole_weights, footprints["denoise"], [footprints["encode"], footprints["decode"]])
        note_origin(run, request, plan.model, self.options, latents)
        run.record.origin |= rewritten.origin if rewritten else {}
        return plan, footprints

    def _approve_download(self, model: Model, request: Request, decoders: list[str], preview: bool) -> None:
        """Refuse what this machine cannot run or hold before any weights are fetched, and ask once about them all."""
        components, generic = self._denoiser.before_download(model, request)
        components |= {self.decoders.specs[name].component: bool for name in decoders}
        if download := model.download_of(components):
            for lora in map(parse_lora, request.loras):
                if not lora.path.exists():
                    raise InputError(f"there is no file {lora.path}; check --lora")
            require_runnable(download, generic, self.family, self.options, self.device, self.memory, preview=preview)
            download.hub.approve(download.names)

    def _settings(self, plan: Plan, request: Request) -> dict[str, Any]:
        """The flags that repeat a request's plan on this model. Records and latents hold them as `request`."""
        length = {"frames": plan.edit.asked_frames} if plan.edit else {}
        return plan.as_flags() | editing_flags(request) | length | self.options.as_flags()

    def _sample(
        self, plan: Plan, footprints: Footprints, preview: Destination | None, probe: Probe, run: Run, *, whole: bool
    ) -> tuple[Latents, Latents]:
        """Encode and denoise a plan. Return the clip's latents, and those to decode.

        They differ when a file of pixels is extended: the first then include all of it, if the `whole` is wanted.
        """
        prompt, edit = self._encode(plan, footprints, run), plan.edit
        denoise = partial(self._denoiser.denoise, plan, prompt, footprints["denoise"])
        if edit is None:
            latents = self._latents(plan, denoise(self._live_preview(plan, preview, run), run, probe), run)
            return latents, latents

        with run.stage("encode"):
            encoder = self._denoiser.source_encoder(plan, run)
            sampled, earlier = edit.encode(encoder), edit.earlier(encoder, whole=whole)
            del encoder  # and with it any weights that it has loaded
        if not edit.kept.everything:
            made = denoise(self._live_preview(plan, preview, run), run, probe, sampled)
            sampled = edit.restored(SourceLatents(*made), sampled)
        joined = edit.timeline.joined(earlier, sampled, edit.overlap, plan.clip.fps) if earlier else sampled
        latents = self._latents(plan, joined, run)
        return latents, latents if edit.original and edit.original.latents else self._latents(plan, sampled, run)

    def _encode(self, plan: Plan, footprints: Footprints, run: Run) -> Any:
        """Encode a plan's prompt, and note what is kept of the text encoder for the next."""
        layers, read_before = self.memory.layers, self.memory.layers.bytes_read
        self.memory.expect(list(footprints.values()))
        prompt = self._denoiser.encode(plan, footprints["encode"], run)
        if self.memory.keeps_layers:
            run.record.memory.text_encoder = {
                "read_bytes": layers.bytes_read - read_before,
                "device_bytes": layers.device_bytes,
                "host_bytes": layers.host_bytes,
            }
        return prompt

    def _live_preview(self, plan: Plan, preview: Destination | None, run: Run) -> LivePreview | None:
        """What refreshes the GIF at `preview`, if there is one."""
        if not preview:
            return None
        decoders = self.decoders.for_model(plan.model)
        with run.stage("load"):
            decoder = decoders.kept(decoders.reference("preview"), plan.clip.grid)
        return LivePreview(preview, decoder, plan.clip.fps, run)

    def _latents(self, plan: Plan, streams: tuple[Tensor, Tensor], run: Run) -> Latents:
        """The video and audio latents of a plan, with what their file says of them."""
        (video, audio), record = streams, run.record
        origin = record.origin | ({DELIVERED: plan.edit.span_in(video)} if plan.edit else {})
        version = plan.model.facts.get("version")
        return Latents(
            video=video,
            audio=audio,
            family=self.family.name,
            version=version,
            request=dict(record.request),
            origin=origin,
        )


def _clip_output(plan: Plan, destination: Destination | None, keep_frames: bool, run: Run) -> ClipOutput:
    """The clip that a plan delivers, with the source's own pixels wherever its edit keeps them."""
    clip, request, edit = plan.clip, plan.clip.request, plan.edit
    comment = embedded_text(run.record.as_json()) if request.embed_settings else None
    output = ClipOutput(clip.size, clip.delivered, clip.fps, destination, keep_frames, crf=request.crf, comment=comment)
    return spliced_output(edit, output) if edit else output
