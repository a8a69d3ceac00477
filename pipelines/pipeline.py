"""The public API: `load` opens a model, and its `Pipeline` turns requests into clips."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..engine.errors import InputError, choice
from ..engine.files import PathLike, cache_folder, user_path
from ..engine.measure.record import Progress
from ..engine.runtime.device import find_device
from ..engine.runtime.ranks import join
from ..vae.options import DECODER_PRECISIONS, MIN_PSNR_FULL
from .family import Family
from .measuring.validation import validate
from .models.detect import family_of, model_name
from .models.registry import family_named, require_own
from .outputs.destination import Outputs
from .outputs.latents import Latents
from .outputs.result import Result
from .repeating import LOAD_OPTIONS, REQUEST_FIELDS, Source, read_settings, repeated_settings
from .request import PRECISIONS, LoadOptions, Request
from .runner import PRECOMPILER, Runner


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
    keep_text_encoder: bool = True,
) -> "Pipeline":
    """Open a folder, a hub id, `demo` or `synthetic[:h3|ltx2]`; by default H3GEN_MODEL, else `demo`.

    The family is read from the files. Weights are read when a request first needs them, and then kept.
    So is the text encoder, in memory that the pipeline does not need otherwise, with `keep_text_encoder`.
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
    options = LoadOptions(
        model=None if model is None else os.fspath(model),
        overrides=overrides,
        qkv_layout=qkv_layout,
        precision=choice("--precision", precision, PRECISIONS),
        decoder_precision=choice("--decoder-precision", decoder_precision, DECODER_PRECISIONS),
        device=str(device),
        max_vram=None if max_vram is None else float(max_vram),
    )

    family: Family = family_named(family_of(options.model, overrides)).pipeline()
    require_own(family.name, model_name(options.model) or ("this" if overrides else "demo"), options.as_flags())
    opened = family.open(options)
    if options.device != "cpu" and not os.path.exists(cache_folder() / "self-tests") and torch.cuda.is_available():  # noqa: PTH110
        PRECOMPILER.start()  # a first run: its imports pass beside the device's self-test
    found = find_device(device)
    found = replace(found, ranks=join(found.torch_device)) if distributed else found
    runner = Runner(family, opened, replace(options, model=opened.name), found)
    runner.memory.keeps_layers = keep_text_encoder
    return Pipeline(runner)


def repeat(
    source: Source,
    *,
    pipeline: "Pipeline | None" = None,
    output: PathLike | None = None,
    save_latents: PathLike | None = None,
    preview: PathLike | None = None,
    keep_frames: bool = True,
    progress: Progress | None = None,
    **changes: Any,
) -> Result:
    """Make a clip again from its file, its latents file or its run record, as `h3gen --from` does.

    `changes` are fields of `Request` and options of `load`, and None leaves one out. With a `pipeline`, that model
    runs in place of the recorded one.
    """
    if unknown := sorted(changes.keys() - {*REQUEST_FIELDS, *(() if pipeline else LOAD_OPTIONS)}):
        raise InputError(f"repeat cannot change {unknown[0]}; give fields of Request, and a pipeline or load's options")
    values = repeated_settings(source, {*changes, *(LOAD_OPTIONS if pipeline else ())})
    values |= {name: value for name, value in changes.items() if value is not None}
    request = Request(
        **{name: x for name, x in values.items() if name in REQUEST_FIELDS}, _earlier=read_settings(source)
    )
    Outputs.checked(output, save_latents, preview, inputs=[] if isinstance(source, Mapping) else [source])
    options = {name: value for name, value in values.items() if name in LOAD_OPTIONS}
    pipeline = pipeline or load(**options, keep_text_encoder=False)
    return pipeline.generate(
        request, output=output, save_latents=save_latents, preview=preview, keep_frames=keep_frames, progress=progress
    )


def _require_request(request: object) -> None:
    if not isinstance(request, Request):
        raise InputError(f"the request must be a Request, not {type(request).__name__}; write Request(prompt=...)")


def runner_of(pipeline: "Pipeline") -> Runner:
    """The runner behind a pipeline, for the commands and benchmarks. It is not public API."""
    return pipeline._runner


class Pipeline:
    """A model on a device, as `load` returns it. It serves one request at a time."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def close(self) -> None:
        """Free the weights that are kept on the device and in host memory. A later request loads them again."""
        self._runner.memory.clear()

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
        _require_request(request)
        finish = self._runner.start(request, output, save_latents, preview, keep_frames=keep_frames, progress=progress)
        return finish()

    def plan(self, request: Request, *, preview: bool = False) -> dict[str, Any]:
        """Describe what `generate` would do, from headers alone, as `h3gen plan --json` does."""
        _require_request(request)
        return self._runner.plan_report(request, preview=preview)

    def decode(
        self,
        latents: Latents | PathLike,
        *,
        decoder: str = "full",
        min_psnr_full: float = MIN_PSNR_FULL,
        crf: int | None = None,
        output: PathLike | None = None,
        keep_frames: bool = True,
        progress: Progress | None = None,
    ) -> Result:
        """Decode latents, or a file of them, into the clip that `generate` would have made."""
        return self._runner.decode_saved(
            latents,
            decoder=decoder,
            min_psnr_full=min_psnr_full,
            output=output,
            keep_frames=keep_frames,
            progress=progress,
            crf=crf,
        )

    def validate_vae(
        self,
        latents: Latents | PathLike,
        *,
        repeat: int = 3,
        min_psnr: float | None = None,
        min_psnr_full: float = MIN_PSNR_FULL,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Time and compare the model's decoders. The result is what `h3gen validate-vae --json` writes."""
        return validate(self._runner, latents, repeat, min_psnr, min_psnr_full, progress)[0]
