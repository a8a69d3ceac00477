"""A request's one way through the engine: plan, encode, denoise, decode, write."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..engine.device import find_device
from ..engine.errors import InputError, choice
from ..engine.files import user_path
from ..engine.ledger import Ledger
from ..engine.memory import Footprint, Memory
from ..engine.record import Progress, Run
from ..vae.config import VideoConfig, frame_count
from ..vae.decoder import Frames
from ..vae.limits import MIN_PSNR, MIN_PSNR_FULL, require_limit
from ..vae.names import DECODER_PRECISIONS, DECODERS
from .delivery import Delivery, Result
from .destination import Destination, Outputs, PathLike
from .h3.config import FPS
from .h3.decoding import Decoders
from .h3.denoiser import Denoiser, Job
from .h3.estimate import estimate
from .h3.forecast import forecast
from .h3.inputs import Inputs
from .h3.model import Model
from .h3.validation import validate
from .latents import Latents
from .live_preview import LivePreview
from .probe import Probe
from .request import PRECISIONS, Request, parse_size, require_count
from .rescue import rescuing

MAX_REPEAT = 1000


def load(
    model: PathLike | None = None,
    *,
    transformer: PathLike | None = None,
    text_encoder: PathLike | None = None,
    tokenizer: PathLike | None = None,
    vae: PathLike | None = None,
    fast_vae: PathLike | None = None,
    preview_vae: PathLike | None = None,
    audio_vae: PathLike | None = None,
    qkv_layout: str = "auto",
    max_vram: float | None = None,
    precision: str = "auto",
    decoder_precision: str = "auto",
    device: str | torch.device = "auto",
) -> "Pipeline":
    """Open a folder, a hub id, `demo` or `synthetic`; by default H3GEN_MODEL, else `demo`.

    Weights are read when a request first needs them, and then kept.
    """
    given = {
        "transformer": transformer,
        "text_encoder": text_encoder,
        "tokenizer": tokenizer,
        "vae": vae,
        "fast_vae": fast_vae,
        "preview_vae": preview_vae,
        "audio_vae": audio_vae,
    }
    overrides = {name: user_path(path) for name, path in given.items() if path is not None}
    if max_vram is not None and not 0 < max_vram < math.inf:
        raise InputError(f"--max-vram must be a positive number of GiB, not {max_vram}")
    precision = choice("--precision", precision, PRECISIONS)
    decoder_precision = choice("--decoder-precision", decoder_precision, DECODER_PRECISIONS)
    opened = Model(None if model is None else os.fspath(model), overrides, qkv_layout=qkv_layout)
    flags: dict[str, Any] = {"model": opened.name, **{name: str(path) for name, path in overrides.items()}}
    flags |= {"qkv_layout": qkv_layout, "precision": precision, "decoder_precision": decoder_precision}
    limit = {} if max_vram is None else {"max_vram": float(max_vram)}
    return Pipeline(opened, flags | {"device": str(device)} | limit)


class Pipeline:
    """Made by `load`. It serves one request at a time."""

    def __init__(self, model: Model, flags: dict[str, Any], ledger: Ledger | None = None) -> None:
        """`flags` are the options of `load`, as the record repeats them."""
        if (flags["precision"], flags["decoder_precision"]) == ("fp32", "auto"):
            flags = flags | {"decoder_precision": "fp32"}
        self._model, self._flags, self.device = model, flags, find_device(flags["device"])
        self._memory = ledger or Memory(self.device, flags.get("max_vram"))
        self._foreign_bytes = ledger.foreign_bytes if ledger else int
        self._denoiser = Denoiser(model, flags["precision"], self.device, self._memory)
        self._decoders = Decoders(model, flags["decoder_precision"], self.device, self._memory)

    def generate(
        self,
        request: Request,
        *,
        output: PathLike | None = None,
        save_latents: PathLike | None = None,
        preview: PathLike | None = None,
        keep_frames: bool = True,
        progress: Progress | None = None,
    ) -> Result:
        """Make one clip. With `output`, frames go to the encoder as they are decoded, and the record goes beside it."""
        outputs = Outputs.checked(output, save_latents, preview, inputs=self.input_files(request))
        if outputs.clip and request.width_and_height:  # now, because planning may start a download
            outputs.clip.require_fit(*request.width_and_height)
        with self._running(progress) as run:
            with run.planning():
                job, footprints = self._plan(request, bool(preview), run)
                deliver = Delivery(job.plan.size, FPS, outputs.clip, keep_frames)
            prompt = self._denoiser.encode(job, footprints["encode"], run)
            live = None
            if outputs.preview:
                with run.stage("load"):
                    previewer = self._decoders.kept(self._decoders.reference("preview"), job.plan.grid)
                live = LivePreview(outputs.preview, previewer, FPS, run)
            video, audio = self._denoiser.denoise(job, prompt, footprints["denoise"], live, run, Probe())
            latents = Latents(video=video, audio=audio, request=run.facts["request"])
            with rescuing(latents, outputs, run):
                return self._finish(latents, request.decoder.lower(), request.min_psnr_full, deliver, run)

    def plan(self, request: Request, *, preview: bool = False) -> dict[str, Any]:
        """What `generate` would do in a new process, from headers alone. It is what `h3gen plan --json` writes."""
        with self._running(None) as run, run.planning(), self._model.without_downloads():
            return forecast(self._job(request, preview, run), self._decoders, self._memory, run, preview=preview)

    def decode(
        self,
        latents: Latents | PathLike,
        *,
        decoder: str = "full",
        min_psnr_full: float = MIN_PSNR_FULL,
        output: PathLike | None = None,
        keep_frames: bool = True,
        progress: Progress | None = None,
    ) -> Result:
        """Latents, or their file, to the clip that `generate` would have made of them."""
        file = None if isinstance(latents, Latents) else os.fspath(latents)
        outputs = Outputs.checked(output, inputs=[*self.input_files(), *filter(None, [file])])
        decoder = choice("--decoder", decoder, DECODERS)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        with self._running(progress) as run:
            with run.planning():
                config = self._decoders.plan(self._decoders.choices(decoder), run)
                latents = self._decoders.adopt(latents, decoder, run)
                self._decoders.require_decodable(latents, config)
                self._decoders.require_room(self._decoders.choices(decoder), latents)
                deliver = Delivery(_delivered_size(latents, config), FPS, outputs.clip, keep_frames)
            run.facts["request"] = {"latents": file, "decoder": decoder, "min_psnr_full": min_psnr_full, **self._flags}
            run.facts["latents_request"] = latents.request
            return self._finish(latents, decoder, min_psnr_full, deliver, run)

    def validate_vae(
        self,
        latents: Latents | PathLike,
        *,
        repeat: int = 3,
        min_psnr: float = MIN_PSNR,
        min_psnr_full: float = MIN_PSNR_FULL,
        on_frames: Callable[[str, Frames], None] | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Time and compare the model's decoders. The result is what `h3gen validate-vae --json` writes."""
        require_count("--repeat", repeat, MAX_REPEAT)
        require_limit("--min-psnr", min_psnr)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        with self._running(progress) as run:
            return validate(self._decoders, latents, repeat, min_psnr, min_psnr_full, run, on_frames)

    def input_files(self, request: Request | None = None) -> list[PathLike]:
        """What no output may replace."""
        given = [*request.media, *(file for file, _ in request.lora_files)] if request else []
        return [*self._model.weight_files(), *given]

    def sharing(self, ledger: Ledger, precision: str) -> "Pipeline":
        """The same model at another precision. Pipelines on one ledger share their decoders, and take turns to fit."""
        return Pipeline(self._model, self._flags | {"precision": precision}, ledger)

    def check(self, request: Request, clip: Destination | None = None) -> dict[str, Any]:
        """Refuse what `generate` would refuse. Gives the record so far."""
        with self._running(None) as run, run.planning():
            job, _ = self._plan(request, False, run)
            if clip:
                clip.require_fit(*job.plan.size)
        return run.record()

    def denoise(self, request: Request, probe: Probe, progress: Progress | None) -> tuple[Latents, dict[str, Any]]:
        """`generate` as far as the latents, with its record."""
        with self._running(progress) as run:
            with run.planning():
                job, footprints = self._plan(request, False, run)
            prompt = self._denoiser.encode(job, footprints["encode"], run)
            video, audio = self._denoiser.denoise(job, prompt, footprints["denoise"], None, run, probe)
        return Latents(video=video, audio=audio, request=run.facts["request"]), run.record()

    def _plan(self, request: Request, preview: bool, run: Run) -> tuple[Job, dict[str, Footprint]]:
        job = self._job(request, preview, run)
        footprints = estimate(job, self._decoders, self._memory, preview=preview)
        run.facts["memory"] = {"estimated_bytes": {stage: footprint.peak for stage, footprint in footprints.items()}}
        return job, footprints

    def _job(self, request: Request, preview: bool, run: Run) -> Job:
        """Check everything but memory, and note in the record what will run."""
        model, decoders = self._model, self._decoders
        inputs = Inputs.opened(request.first_frame, request.last_frame, request.references)
        model.select(references=bool(request.references))
        transformer = model.transformer[0]
        previewer = [decoders.reference("preview")] * preview
        config = decoders.plan(decoders.choices(request.decoder.lower()) + previewer, run)
        channels = transformer.video_channels, transformer.audio_channels
        decoders.require_channels(*channels, config, "the transformer makes")
        job = self._denoiser.plan(request, inputs, config.patch)

        run.warn(*model.notices, *job.notices)
        run.facts["request"] = job.as_flags() | self._flags
        run.facts["model"] |= model.facts | {"shifts": list(model.shifts)}
        run.facts["tags"] = job.conditioning.tags
        return job

    @contextmanager
    def _running(self, progress: Progress | None) -> Iterator[Run]:
        run = Run(self.device, progress, self._foreign_bytes)
        run.facts["model"] = {"name": self._model.name, "family": "h3"}
        run.warn(*self._model.name_notices)
        if self.device.kernel_fault:
            run.warn(f"our Triton kernels cannot run ({self.device.kernel_fault}); slower torch code runs instead")
        if "max_vram" in self._flags and not self.device.is_gpu:
            run.warn("on a CPU, --max-vram plans as it would on a GPU, but saves no memory")
        with self.device.current(), self._memory.enforced():
            yield run

    def _finish(self, latents: Latents, decoder: str, min_psnr_full: float, deliver: Delivery, run: Run) -> Result:
        grid = latents.video.shape[1:]
        sound = None if latents.audio is None else self._decoders.sound(latents.audio, frame_count(grid[0]) / FPS, run)
        return deliver(latents, self._decoders.video(decoder, grid, min_psnr_full, run), sound, run)


def _delivered_size(latents: Latents, config: VideoConfig) -> tuple[int, int]:
    """The size that was asked for, if the latents still have the canvas that it was rounded up to."""
    canvas = latents.video.shape[3] * config.patch, latents.video.shape[2] * config.patch
    asked = parse_size(str(latents.request["size"])) if "size" in latents.request else canvas
    fits = all(0 <= whole - part < 2 * config.patch for whole, part in zip(canvas, asked, strict=True))
    return asked if fits else canvas
