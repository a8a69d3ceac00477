"""A request's one way through the engine: plan, encode, denoise, decode, write."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..engine.device import find_device
from ..engine.errors import InputError, choice
from ..engine.files import user_path
from ..engine.record import Progress, Run
from ..vae.config import VideoConfig
from ..vae.limits import MIN_PSNR, MIN_PSNR_FULL, require_limit
from ..vae.names import DECODER_PRECISIONS, DECODERS
from .delivery import Delivery, Result
from .destination import Outputs, PathLike
from .h3.config import FPS
from .h3.decoding import Decoders
from .h3.denoiser import Denoiser
from .h3.model import Model
from .h3.validation import validate
from .latents import Latents
from .live_preview import LivePreview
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
    for name, path in overrides.items():
        if not path.exists():
            raise InputError(f"there is no file or folder {path}; check --{name.replace('_', '-')}")
    precision = choice("--precision", precision, PRECISIONS)
    decoder_precision = choice("--decoder-precision", decoder_precision, DECODER_PRECISIONS)
    if precision == "fp32" and decoder_precision == "auto":
        decoder_precision = "fp32"
    return Pipeline(Model(None if model is None else os.fspath(model), overrides), precision, decoder_precision, device)


class Pipeline:
    """Made by `load`. It serves one request at a time."""

    def __init__(self, model: Model, precision: str, decoder_precision: str, device: str | torch.device) -> None:
        self._model, self._device = model, find_device(device)
        self._denoiser = Denoiser(model, precision, self._device)
        self._decoders = Decoders(model, decoder_precision, self._device)
        self._flags = {
            "model": model.name,
            **{name: str(path) for name, path in model.overrides.items()},
            "precision": precision,
            "decoder_precision": decoder_precision,
            "device": str(device),
        }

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
        inputs = [*self._model.weight_files(), *request.media, *(file for file, _ in request.lora_files)]
        outputs = Outputs.checked(output, save_latents, preview, inputs=inputs)
        decoder = request.decoder.lower()
        if outputs.clip and request.width_and_height:  # now, because planning may start a download
            outputs.clip.require_fit(*request.width_and_height)
        previewer = self._decoders.reference("preview")
        with self._running(progress) as run:
            with run.planning():
                transformer = self._model.transformer[0]
                config = self._decoders.plan(self._decoders.choices(decoder) + [previewer] * bool(preview), run)
                channels = transformer.video_channels, transformer.audio_channels
                self._decoders.require_channels(*channels, config, "the transformer makes")
                plan, attention = self._denoiser.plan(request, config.patch)
                deliver = Delivery(plan.size, FPS, outputs.clip, keep_frames)
            run.facts["model"]["shifts"] = list(self._model.shifts)
            run.warn(*self._model.notices, *plan.notices, self._denoiser.route.notice, *attention.notices)
            run.facts["request"] = plan.as_flags() | self._flags

            self._make_room(self._denoiser.bytes_to_load(plan.layout(0).rows), self._decoders.release)
            text_states = self._denoiser.encode(request.prompt, run)
            live = None
            if outputs.preview:
                with run.stage("load"):
                    live = LivePreview(outputs.preview, self._decoders.kept(previewer), FPS, run)
            video, audio = self._denoiser.denoise(text_states, plan, attention, live, run)
            latents = Latents(video=video, audio=audio, request=run.facts["request"])
            with rescuing(latents, outputs, run):
                return self._finish(latents, decoder, request.min_psnr_full, deliver, run)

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
        outputs = Outputs.checked(output, inputs=[file] if file else [])
        decoder = choice("--decoder", decoder, DECODERS)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        with self._running(progress) as run:
            with run.planning():
                config = self._decoders.plan(self._decoders.choices(decoder), run)
                latents = self._decoders.adopt(latents, decoder, run)
                self._decoders.require_decodable(latents, config)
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
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Time and compare the model's decoders. The result is what `h3gen validate-vae --json` writes."""
        require_count("--repeat", repeat, MAX_REPEAT)
        require_limit("--min-psnr", min_psnr)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        with self._running(progress) as run:
            return validate(self._decoders, latents, repeat, min_psnr, min_psnr_full, run)

    @contextmanager
    def _running(self, progress: Progress | None) -> Iterator[Run]:
        run = Run(self._device, progress)
        run.facts["model"] = {"name": self._model.name, "family": "h3"}
        run.warn(*self._model.notices)
        if self._device.kernel_fault:
            run.warn(f"our Triton kernels cannot run ({self._device.kernel_fault}); slower torch code runs instead")
        with self._device.current():
            yield run

    def _make_room(self, needed: int, release: Callable[[], None]) -> None:
        """On a 24 GB card the transformer and a decoder take turns."""
        if not self._device.has_room(needed):
            release()
            gc.collect()
            torch.cuda.empty_cache()

    def _finish(self, latents: Latents, decoder: str, min_psnr_full: float, deliver: Delivery, run: Run) -> Result:
        with run.stage("load"):
            self._make_room(self._decoders.bytes_to_load(decoder), self._denoiser.release)
            video = self._decoders.video(decoder, min_psnr_full)
            audio = None if latents.audio is None else self._decoders.audio
        return deliver(latents, video, audio, run)


def _delivered_size(latents: Latents, config: VideoConfig) -> tuple[int, int]:
    """The size that was asked for, if the latents still have the canvas that it was rounded up to."""
    canvas = latents.video.shape[3] * config.patch, latents.video.shape[2] * config.patch
    asked = parse_size(str(latents.request["size"])) if "size" in latents.request else canvas
    fits = all(0 <= whole - part < 2 * config.patch for whole, part in zip(canvas, asked, strict=True))
    return asked if fits else canvas
