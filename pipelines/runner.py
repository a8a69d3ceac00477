"""A model on a device, with what it keeps between requests, and the stages of a request on it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ..engine.errors import InputError, choice
from ..engine.files import PathLike
from ..engine.measure.record import Progress, Run
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Footprint, Memory, SharedMemory
from ..vae.options import DECODERS, require_limit
from .clip_spec import drawn_seed
from .denoise import Probe
from .estimate import estimate, forecast, require_runnable
from .family import Family, Model, Plan
from .models.registry import require_own
from .outputs.destination import Destination, Outputs
from .outputs.latents import Latents, delivered_size
from .outputs.result import Delivery, Rescue, Result
from .outputs.writers import LivePreview
from .request import LoadOptions, Request, asked_size, files_read, parse_lora

Footprints = dict[str, Footprint]  # by stage


class Runner:
    """Behind a `Pipeline`, and behind the commands."""

    def __init__(
        self, family: Family, model: Model, options: LoadOptions, device: Device, ledger: SharedMemory | None = None
    ) -> None:
        if (options.precision, options.decoder_precision) == ("fp32", "auto"):
            options = replace(options, decoder_precision="fp32")
        self.family, self.model, self.options, self.device = family, model, options, device
        self.memory = ledger or Memory(self.device, options.max_vram)
        self._foreign_bytes = ledger.foreign_bytes if ledger else lambda: 0
        self._denoiser = family.denoiser(model, options, self.device, self.memory)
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
    ) -> Callable[[], Result]:
        """As far as the last decoded frame. What it returns finishes the files, and may run beside the next request."""
        outputs = self._outputs(output, save_latents, preview, inputs=self.input_files(request))
        if outputs.clip and (size := asked_size(request)):  # now, because planning may start a download
            outputs.clip.require_fit(*size)
        with self.running(progress) as run:
            with run.planning():
                request = replace(request, seed=self.device.ranks.agree(drawn_seed(request)))
                job, footprints = self._plan(request, bool(outputs.preview), run)
                deliver = Delivery(job.clip.size, job.clip.frames, job.clip.fps, outputs.clip, keep_frames)
            latents = self._latents(job, footprints, outputs.preview, Probe(), run)
            if self.device.ranks.rank:
                return self.decode(latents, request.decoder, request.min_psnr_full, deliver, run)
            rescue = Rescue(latents, outputs, run, shared=self.device.ranks.size > 1)
            with rescue.guarding():
                finish = self.decode(latents, request.decoder, request.min_psnr_full, deliver, run)
        return partial(rescue.finished, finish)

    def check(self, request: Request, clip: Destination | None = None, *, preview: bool = False) -> dict[str, Any]:
        """Refuse what `start` would refuse, and give the record so far. It disturbs no run of another `Runner`."""
        run = self._run(Run(self.device, aside=True))
        with self.device.current(), run.stage("plan"):
            job, _ = self._plan(request, preview, run)
            if clip:
                clip.require_fit(*job.clip.size)
        return run.as_json() | {"forwards": job.forwards}

    def encode_ahead(self, requests: Sequence[Request], progress: Progress | None = None) -> None:
        """Put their prompts into the text cache, in as few passes over the text encoder's weights as memory allows."""
        with self.running(progress) as run:
            planned = [self._plan(request, False, run) for request in requests]
            if planned:
                self.memory.make_room(max((footprints["encode"] for _, footprints in planned), key=Footprint.reserved))
                self._denoiser.encode_ahead([job for job, _ in planned], run)

    def denoise(self, request: Request, probe: Probe, progress: Progress | None) -> tuple[Latents, dict[str, Any]]:
        """As far as the latents, with the record."""
        with self.running(progress) as run:
            with run.planning():
                job, footprints = self._plan(request, False, run)
            return self._latents(job, footprints, None, probe, run), run.as_json()

    def forecast(self, request: Request, *, preview: bool) -> dict[str, Any]:
        with self.running(None) as run, run.planning(), self.model.without_downloads():
            return forecast(self._job(request, preview, run), self.family, self.decoders, run, preview=preview)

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
        """Latents from an earlier run, which are checked first."""
        decoders = self.decoders
        file = None if isinstance(latents, Latents) else os.fspath(latents)
        outputs = self._outputs(output, inputs=[*self.input_files(), *filter(None, [file])])
        decoder = choice("--decoder", decoder, DECODERS)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        with self.running(progress) as run:
            with run.planning():
                decoders.require_family(latents)
                self.require_own({"decoder": decoder, "min_psnr_full": min_psnr_full})
                config = decoders.plan(decoders.choices(decoder), run)
                latents = decoders.adopt(latents, decoder, run)
                decoders.require_decodable(latents, config)
                decoders.require_room(decoders.choices(decoder), latents)
                frames, fps = config.frames(latents.video.shape[1]), decoders.fps(latents, run)
                deliver = Delivery(delivered_size(latents, config.patch), frames, fps, outputs.clip, keep_frames)
            asked = {"latents": file, "decoder": decoder, "min_psnr_full": min_psnr_full}
            run.record.request = asked | self.options.as_flags()
            run.record.latents_request, run.record.fps = latents.request, fps
            return self.decode(latents, decoder, min_psnr_full, deliver, run)()

    def decode(
        self, latents: Latents, decoder: str, min_psnr_full: float, deliver: Delivery, run: Run
    ) -> Callable[[], Result]:
        """Of several ranks, the first delivers. The others only decode tiles for it."""
        ranks, kind = self.device.ranks, self.decoders.specs.get(decoder)
        shares = kind is not None and kind.decoder.shares_tiles
        if ranks.rank:
            if shares:
                deque(self.decoders.video(decoder, latents, min_psnr_full, run).shared(ranks).stream(latents.video), 0)
            nothing = Result(
                frames=None, fps=deliver.fps, sound=None, sample_rate=None, latents=latents, record=run.as_json()
            )
            return lambda: nothing
        if ranks.size > 1 and not shares:
            run.warn(f"this {decoder} decoder has no tiles to share out, so the first rank decodes alone")
        seconds = deliver.frames / deliver.fps
        sound = None if latents.audio is None else self.decoders.audio(latents.audio, seconds, run)
        return deliver(latents, self.decoders.video(decoder, latents, min_psnr_full, run).shared(ranks), sound, run)

    def require_own(self, given: dict[str, Any]) -> None:
        require_own(self.family.name, self.model.name, given)

    def input_files(self, request: Request | None = None) -> list[PathLike]:
        """What no output may replace."""
        return [*self.model.weight_files(), *(files_read(self.model.with_own_loras(request)) if request else [])]

    def sharing(self, ledger: SharedMemory, precision: str) -> "Runner":
        """The same model at another precision. Runners on one ledger share their decoders, and take turns to fit."""
        return Runner(self.family, self.model, replace(self.options, precision=precision), self.device, ledger)

    @contextmanager
    def running(self, progress: Progress | None) -> Iterator[Run]:
        with self.device.current(), self.memory.enforced():
            yield self._run(Run(self.device, progress, self._foreign_bytes))

    def _run(self, run: Run) -> Run:
        run.record.model = {"name": self.model.name, "family": self.family.name}
        run.record.ranks = self.device.ranks.size
        run.warn(*self.model.name_notices)
        if self.device.kernel_fault:
            run.warn(f"our Triton kernels cannot run ({self.device.kernel_fault}); slower torch code runs instead")
        if self.options.max_vram is not None and not self.device.is_gpu:
            run.warn("on a CPU, --max-vram plans as it would on a GPU, but saves no memory")
        return run

    def _outputs(self, *paths: PathLike | None, inputs: Iterable[PathLike]) -> Outputs:
        """The clip, the latents and the preview. Only the first rank writes."""
        return Outputs.checked(None) if self.device.ranks.rank else Outputs.checked(*paths, inputs=inputs)

    def _job(self, request: Request, preview: bool, run: Run) -> Plan:
        """Check everything but memory, and note in the record what will run."""
        model, decoders = self.model, self.decoders
        self.require_own(vars(request))
        self.family.check(model, request)
        choices = decoders.choices(request.decoder) + [decoders.reference("preview")] * preview
        self._approve_download(request, [name for name, _ in choices], preview)
        transformer = model.transformer[0]
        config = decoders.plan(choices, run)
        decoders.require_channels(
            transformer.video_channels, transformer.audio_channels, config, "the transformer makes"
        )
        job = self._denoiser.plan(model.with_own_loras(request), config.patch)

        run.warn(*model.notices, *job.notices)
        run.record.request, run.record.fps = self._settings(job), job.clip.fps
        run.record.model |= model.facts
        job.write_record(run.record)
        return job

    def _settings(self, job: Plan) -> dict[str, Any]:
        return job.as_flags() | self.options.as_flags()

    def _approve_download(self, request: Request, decoders: list[str], preview: bool) -> None:
        """Refuse what this machine cannot run or hold before any weights are fetched, and ask once about them all."""
        components, generic = self._denoiser.before_download(request)
        components |= {self.decoders.specs[name].component: bool for name in decoders}
        if download := self.model.download_of(components):
            for lora in map(parse_lora, request.loras):
                if not lora.path.exists():
                    raise InputError(f"there is no file {lora.path}; check --lora")
            require_runnable(download, generic, self.family, self.options, self.device, self.memory, preview=preview)
            download.hub.approve(download.names)

    def _plan(self, request: Request, preview: bool, run: Run) -> tuple[Plan, Footprints]:
        job = self._job(request, preview, run)
        footprints = estimate(job, self.decoders, self.memory, preview=preview)
        run.record.memory.estimated_bytes = {stage: footprint.peak for stage, footprint in footprints.items()}
        return job, footprints

    def _latents(
        self, job: Plan, footprints: Footprints, preview: Destination | None, probe: Probe, run: Run
    ) -> Latents:
        prompt, live = self._denoiser.encode(job, footprints["encode"], run), None
        if preview:
            with run.stage("load"):
                previewer = self.decoders.kept(self.decoders.reference("preview"), job.clip.grid)
            live = LivePreview(preview, previewer, job.clip.fps, run)
        video, audio = self._denoiser.denoise(job, prompt, footprints["denoise"], live, run, probe)
        version = self.model.facts.get("version")
        return Latents(video=video, audio=audio, family=self.family.name, version=version, request=self._settings(job))
