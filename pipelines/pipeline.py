"""The public face: `load` opens a model, and a `Pipeline` takes a request through plan, encode, denoise and decode."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from ..engine.device import find_device
from ..engine.errors import InputError, choice
from ..engine.files import user_path
from ..engine.ranks import join
from ..engine.record import Progress
from ..vae.decoder import Frames
from ..vae.limits import MIN_PSNR_FULL, require_limit
from ..vae.names import DECODER_PRECISIONS, DECODERS
from .family import Family
from .forecast import forecast
from .measuring.validation import validate
from .models.families import family_of, model_name
from .outputs.delivery import Delivery, Result
from .outputs.destination import PathLike
from .outputs.latents import Latents
from .own_flags import require_own
from .request import PRECISIONS, Request, require_count
from .runner import Runner

MAX_REPEAT = 1000


def load(
    model: PathLike | None = None,
    *,
    transformer: PathLike | None = None,
    text_encoder: PathLike | None = None,
    tokenizer: PathLike | None = None,
    connectors: PathLike | None = None,
    upsampler: PathLike | None = None,
    vae: PathLike | None = None,
    fast_vae: PathLike | None = None,
    diffusion_vae: PathLike | None = None,
    preview_vae: PathLike | None = None,
    audio_vae: PathLike | None = None,
    qkv_layout: str = "auto",
    max_vram: float | None = None,
    precision: str = "auto",
    decoder_precision: str = "auto",
    device: str | torch.device = "auto",
    distributed: bool = False,
) -> "Pipeline":
    """Open a folder, a hub id, `demo` or `synthetic[:h3|ltx2]`; by default H3GEN_MODEL, else `demo`.

    The family is read from the files. Weights are read when a request first needs them, and then kept.
    With `distributed`, the processes of torchrun share each clip: all make the same calls, and the first gets it.
    """
    given = {
        "transformer": transformer,
        "text_encoder": text_encoder,
        "tokenizer": tokenizer,
        "connectors": connectors,
        "upsampler": upsampler,
        "vae": vae,
        "fast_vae": fast_vae,
        "diffusion_vae": diffusion_vae,
        "preview_vae": preview_vae,
        "audio_vae": audio_vae,
    }
    overrides = {name: user_path(path) for name, path in given.items() if path is not None}
    if max_vram is not None and not 0 < max_vram < math.inf:
        raise InputError(f"--max-vram must be a positive number of GiB, not {max_vram}")
    flags: dict[str, Any] = {name: str(path) for name, path in overrides.items()}
    flags["qkv_layout"] = qkv_layout
    flags["precision"] = choice("--precision", precision, PRECISIONS)
    flags["decoder_precision"] = choice("--decoder-precision", decoder_precision, DECODER_PRECISIONS)
    flags |= {"device": str(device)} | ({} if max_vram is None else {"max_vram": float(max_vram)})

    name = None if model is None else os.fspath(model)
    family: Family = import_module(f".{family_of(name, overrides)}.family", __package__).FAMILY
    require_own(family.name, model_name(name) or ("this" if overrides else "demo"), flags)
    opened = family.open(name, overrides, flags)
    found = find_device(device)
    found = replace(found, ranks=join(found.where)) if distributed else found
    return Pipeline(Runner(family, opened, {"model": opened.name} | flags, found))


def runner_of(pipeline: "Pipeline") -> Runner:
    return pipeline._runner


class Pipeline:
    """Made by `load`. It serves one request at a time."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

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
        files = {"output": output, "save_latents": save_latents, "preview": preview}
        return self._runner.start(request, **files, keep_frames=keep_frames, progress=progress)()

    def plan(self, request: Request, *, preview: bool = False) -> dict[str, Any]:
        """What `generate` would do in a new process, from headers alone. It is what `h3gen plan --json` writes."""
        runner = self._runner
        with runner.running(None) as run, run.planning(), runner.model.without_downloads():
            return forecast(runner.job(request, preview, run), runner.family, runner.decoders, run, preview=preview)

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
        runner, decoders = self._runner, self._runner.decoders
        file = None if isinstance(latents, Latents) else os.fspath(latents)
        outputs = runner.outputs(output, inputs=[*runner.input_files(), *filter(None, [file])])
        decoder = choice("--decoder", decoder, DECODERS)
        require_limit("--min-psnr-full", min_psnr_full)
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        with runner.running(progress) as run:
            with run.planning():
                decoders.require_family(latents)
                runner.require_own({"decoder": decoder, "min_psnr_full": min_psnr_full})
                config = decoders.plan(decoders.choices(decoder), run)
                latents = decoders.adopt(latents, decoder, run)
                decoders.require_decodable(latents, config)
                decoders.require_room(decoders.choices(decoder), latents)
                frames, fps = config.frames(latents.video.shape[1]), decoders.fps(latents, run)
                deliver = Delivery(latents.delivered_size(config.patch), frames, fps, outputs.clip, keep_frames)
            run.facts["request"] = {"latents": file, "decoder": decoder, "min_psnr_full": min_psnr_full, **runner.flags}
            run.facts |= {"latents_request": latents.request, "fps": fps}
            return runner.decode(latents, decoder, min_psnr_full, deliver, run)()

    def validate_vae(
        self,
        latents: Latents | PathLike,
        *,
        repeat: int = 3,
        min_psnr: float | None = None,
        min_psnr_full: float = MIN_PSNR_FULL,
        on_frames: Callable[[str, Frames], None] | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Time and compare the model's decoders. The result is what `h3gen validate-vae --json` writes."""
        require_count("--repeat", repeat, MAX_REPEAT)
        min_psnr = self._runner.decoders.min_psnr if min_psnr is None else min_psnr
        require_limit("--min-psnr", min_psnr)
        require_limit("--min-psnr-full", min_psnr_full)
        self._runner.require_own({"min_psnr_full": min_psnr_full})
        latents = latents if isinstance(latents, Latents) else Latents.load(latents)
        with self._runner.running(progress) as run:
            return validate(self._runner.decoders, latents, repeat, min_psnr, min_psnr_full, run, on_frames)
