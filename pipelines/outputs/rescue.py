"""Minutes of denoising must outlive a decode that fails or is interrupted."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...engine.errors import RunError
from ...engine.record import Run
from ..request import Request, flag
from .delivery import Result
from .destination import Destination, Outputs, unused_name
from .latents import Latents

_DECODE_FLAGS = {  # and their defaults
    **dict.fromkeys(("model", "vae", "fast_vae", "diffusion_vae", "preview_vae", "audio_vae", "max_vram")),
    "decoder": Request.decoder,
    "min_psnr_full": Request.min_psnr_full,
    "decoder_precision": "auto",
    "device": "auto",
}


class Rescue:
    def __init__(self, latents: Latents, outputs: Outputs, run: Run, *, shared: bool) -> None:
        """Saves the latents now if that was asked for, or if `shared`: waiting on a failed rank ends in a kill."""
        self._latents, self._destination = latents, outputs.clip
        self._saved: Path | None = None
        self._spare: Path | None = None
        if outputs.latents:
            with self.guarding(), run.stage("write"):
                latents.save(outputs.latents)
            self._saved = outputs.latents
        elif shared:
            with self.guarding(), run.stage("write"):
                self._saved = self._spare = _save_somewhere(latents, outputs.clip)

    def finished(self, finish: Callable[[], Result]) -> Result:
        with self.guarding():
            result = finish()
        if self._spare:
            self._spare.unlink(missing_ok=True)
        return result

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """If the block fails, save them anyway and note how to go on."""
        try:
            yield
        except BaseException as error:
            if saved := self._saved or _save_somewhere(self._latents, self._destination):
                command = _decode_command(self._latents, saved, self._destination)
                error.add_note(f"the latents are saved; finish with: {command}")
            else:
                error.add_note("the latents could not be saved either")
            raise


def _save_somewhere(latents: Latents, destination: Destination | None) -> Path | None:
    beside = [destination.path.parent] if destination else []
    stem = destination.path.stem[:50] if destination else "h3gen"
    for folder in [*beside, Path(tempfile.gettempdir())]:  # the output's disk may be what failed
        try:
            path = unused_name(folder, f"{stem}-latents", ".safetensors")
            latents.save(path)
        except (OSError, RunError):
            continue
        return path
    return None


def _decode_command(latents: Latents, saved: Path, destination: Destination | None) -> str:
    words = ["h3gen", "decode", str(saved.absolute())]
    for name, default in _DECODE_FLAGS.items():
        if (value := latents.request.get(name, default)) != default:
            words += [flag(name), str(value)]
    if destination:
        words += ["-o", destination.as_flag]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
