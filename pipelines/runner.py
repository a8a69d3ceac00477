"""The path of a request on a loaded model: plan, encode, denoise, decode, write."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..engine.errors import InputError, choice
from ..engine.files import PathLike
from ..engine.measure.record import Progress, Run
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Footprint, Memory, SharedMemory
from ..vae.options import DECODERS, require_limit
from .clip_spec import drawn_seed
from .decoding import Decoders
from .denoise import Probe
from .estimate import estimate, forecast, require_runnable
from .family import Family, Model, Plan
from .models.registry import require_own
from .outputs.destination import Destination, Outputs
from .outputs.latents import Latents, output_size
from .outputs.result import ClipOutput, LatentsRescue, Result
from .outputs.writers import LivePreview
from .request import LoadOptions, Request, asked_size, files_read, parse_lora

Footprints = dict[str, Footprint]  # by phase
Write = Callable[[], Result]  # finishes a clip's files; it needs no device, so it may run beside the next request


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

        with self.running(progress) as run:
            with run.planning():
                request = replace(request, seed=ranks.agree(drawn_seed(request)))
                plan, footprints = self._plan_with_memory(request, bool(outputs.preview), run)
                clip = ClipOutput(plan.clip.size, plan.clip.frames, plan.clip.fps, outputs.clip, keep_frames)

            prompt = self._denoiser.encode(plan, footprints["encode"], run)
            latents = self._denoise(plan, prompt, footprints["denoise"], outputs.preview, Probe(), run)

            decoders = self.decoders.for_model(plan.model)
            if ranks.rank:  # only the first rank has files to write, or to rescue
                return self.decode(decoders, latents, request.decoder, request.min_psnr_full, clip, run)
            rescue = LatentsRescue(latents, outputs, run, shared=ranks.size > 1)
            with rescue.guarding():
                write = self.decode(decoders, latents, request.decoder, request.min_psnr_full, clip, run)

        return partial(rescue.finish, write)

    def check(self, request: Request, clip: Destination | None = None, *, preview: bool = False) -> CheckedRequest:
        """Plan a request, and refuse it if `start` would. This disturbs no run of another `Runner`."""
        run = self._begin(Run(self.device, aside=True))
        with self.device.current(), run.stage("plan"):
            plan, _ = self._plan_with_memory(request, preview, run)
            if clip:
                clip.require_fit(*plan.clip.size)
        return CheckedRequest(plan, self._settings(plan), run.warnings, run.as_json())

    def plan_report(self, request: Request, *, preview: bool) -> dict[str, Any]:
        """Describe what a request would run, and estimate its memory and time. Nothing is downloaded."""
        with self.running(None) as run, run.planning(), self.model.without_downloads():
            plan = self._plan(request, preview, run)
            return forecast(plan, self.decoders.for_model(plan.model), run, preview=preview)

    def encode_ahead(self, requests: Sequence[Request], progress: Progress | None = None) -> None:
        """Put the requests' prompts into the text cache, in as few passes over the text encoder as memory allows."""
        with self.running(progress) as run:
            planned = [self._plan_with_memory(request, False, run) for request in requests]
            if planned:
                self.memory.make_room(max((footprints["encode"] for _, footprints in planned), key=Footprint.reserved))
                self._denoiser.encode_ahead([plan for plan, _ in planned], run)

    def denoise(self, request: Request, probe: Probe, progress: Progress | None) -> tuple[Latents, dict[str, Any]]:
        """Run a request as far as its latents, and return them with the run record."""
        with self.running(progress) as run:
            with run.planning():
                plan, footprints = self._plan_with_memory(request, False, run)
            prompt = self._denoiser.encode(plan, footprints["encode"], run)
            return self._denoise(plan, prompt, footprints["denoise"], None, probe, run), run.as_json()

    def decode(
        self, decoders: Decoders, latents: Latents, decoder: str, min_psnr_full: float, clip: ClipOutput, run: Run
    ) -> Write:
        """Decode the audio, then stream the video into `clip`. Ranks after the first only decode tiles for it."""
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
        audio = None if latents.audio is None else decoders.audio(latents.audio, clip.frames / clip.fps, run)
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
    ) -> Result:
        """Check the latents of an earlier run, then decode and write them."""
        file = None if isinstance(latents, Latents) else os.fspath(latents)
        outputs = self._outputs(output, inputs=[*self.input_files(), *filter(None, [file])])
        decoder = choice("--decoder", decoder, DECODERS)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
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
                clip = ClipOutput(output_size(latents, config.patch), frames, fps, outputs.clip, keep_frames)
            run.record.request = {"latents": file, **settings, **self.options.as_flags()}
            run.record.latents_request, run.record.fps = latents.request, fps
            write = self.decode(decoders, latents, decoder, min_psnr_full, clip, run)
            return write()

    def require_own(self, settings: dict[str, Any]) -> None:
        """Refuse the settings that only another family takes."""
        require_own(self.family.name, self.model.name, settings)

    def input_files(self, request: Request | None = None) -> list[PathLike]:
        """The model's files and the request's, which no output may replace."""
        return [*self.model.weight_files(), *(files_read(self.model.with_own_loras(request)) if request else [])]

    def sharing(self, memory: SharedMemory, precision: str) -> "Runner":
        """A runner of this model at another precision. Those on one `memory` share decoders, and take turns to fit."""
        return Runner(self.family, self.model, replace(self.options, precision=precision), self.device, memory)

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

    def _outputs(self, *paths: PathLike | None, inputs: Iterable[PathLike]) -> Outputs:
        """Check the paths of the clip, the latents and the preview. Ranks after the first write none of them."""
        return Outputs.checked(None) if self.device.ranks.rank else Outputs.checked(*paths, inputs=inputs)

    def _plan(self, request: Request, preview: bool, run: Run) -> Plan:
        """Check everything about a request but its memory, and note in the record what will run."""
        self.require_own(vars(request))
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
        plan = self._denoiser.plan(model, model.with_own_loras(request), config.patch)

        run.warn(*model.notices, *plan.notices)
        run.record.request, run.record.fps = self._settings(plan), plan.clip.fps
        run.record.model |= model.facts
        plan.write_record(run.record)
        return plan

    def _plan_with_memory(self, request: Request, preview: bool, run: Run) -> tuple[Plan, Footprints]:
        """Plan a request, and fit each of its phases into memory. One that cannot fit is refused."""
        plan = self._plan(request, preview, run)
        footprints = estimate(plan, self.decoders.for_model(plan.model), self.memory, preview=preview)
        run.record.memory.estimated_bytes = {phase: footprint.peak for phase, footprint in footprints.items()}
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

    def _settings(self, plan: Plan) -> dict[str, Any]:
        """The flags that repeat a plan on this model. Records and latents hold them as `request`."""
        return plan.as_flags() | self.options.as_flags()

    def _denoise(
        self, plan: Plan, prompt: Any, footprint: Footprint, preview: Destination | None, probe: Probe, run: Run
    ) -> Latents:
        """Run the plan's stages on an encoded prompt, refreshing the GIF at `preview` if there is one."""
        live_preview = None
        if preview:
            decoders = self.decoders.for_model(plan.model)
            with run.stage("load"):
                preview_decoder = decoders.kept(decoders.reference("preview"), plan.clip.grid)
            live_preview = LivePreview(preview, preview_decoder, plan.clip.fps, run)
        video, audio = self._denoiser.denoise(plan, prompt, footprint, live_preview, run, probe)
        version = plan.model.facts.get("version")
        return Latents(video=video, audio=audio, family=self.family.name, version=version, request=self._settings(plan))
