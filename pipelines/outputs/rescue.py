"""Minutes of denoising must outlive a decode that fails or is interrupted."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...engine.errors import RunError, shell_line
from ...engine.files import user_path
from ...engine.record import Run
from ..request import Request, flag
from .delivery import Result
from .destination import Destination, Outputs, has_content, unused_name
from .latents import Latents

SAVED = "the latents are saved"
_PATH_FLAGS = ("model", "vae", "fast_vae", "diffusion_vae", "preview_vae", "audio_vae")
_DECODE_FLAGS = {  # and their defaults
    **dict.fromkeys((*_PATH_FLAGS, "max_vram")),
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
                error.add_note(f"{SAVED}; finish with: {command}")
            else:
                error.add_note("the latents could not be saved either")
            raise


def rescued_elsewhere(folder: Path) -> list[Path]:
    """The latents that were saved in the temporary folder, for outputs in a folder of this name."""
    return list(Path(tempfile.gettempdir()).glob(f"*-latents-{_tag(folder)}-*.safetensors"))


def _tag(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]


def _save_somewhere(latents: Latents, destination: Destination | None) -> Path | None:
    output = destination.path if destination else Path("h3gen")
    stem = f"{output.stem[:40]}-latents"
    if destination:
        with suppress(OSError, RunError):  # they hold the prompt, so they are as private as an earlier record
            mode = destination.record.stat().st_mode if destination.record.exists() else 0o666
            (path := unused_name(output.parent, stem, ".safetensors")).touch(mode & 0o666, exist_ok=False)
            return _filled(path, latents)
    # The output's disk may be what failed. Only its owner can read a file from mkstemp.
    with suppress(OSError, RunError):
        descriptor, name = tempfile.mkstemp(".safetensors", f"{stem}-{_tag(output.parent)}-")
        os.close(descriptor)
        return _filled(Path(name), latents)
    return None


def _filled(empty: Path, latents: Latents) -> Path:
    """Save latents under a name that an empty file reserves, and with that file's permissions."""
    try:
        latents.save(empty)
    finally:
        if not has_content(empty):
            empty.unlink()
    return empty


def _decode_command(latents: Latents, saved: Path, destination: Destination | None) -> str:
    """A command that works from any folder."""
    words, request = ["h3gen", "decode", str(saved.absolute())], dict(latents.request)
    # With no --model, the model has its transformer's name. Only LTX-2's file works as one, and it may hold the VAEs.
    transformer = request.get("transformer")
    if transformer == request.get("model") and not (latents.family == "ltx2" and user_path(str(transformer)).is_file()):
        request.pop("model", None)
    for name, default in _DECODE_FLAGS.items():
        if (value := request.get(name, default)) != default:
            is_path = name in _PATH_FLAGS and str(value).lower() != "demo" and user_path(str(value)).exists()
            words += [flag(name), str(user_path(str(value)).absolute() if is_path else value)]
    if destination:
        words += ["-o", destination.as_flag]
    return shell_line(words)
