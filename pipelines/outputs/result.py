"""A run's result and its files, and the rescue of its latents when decoding fails or is interrupted."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.errors import RunError, shell_line
from ...engine.files import user_path
from ...engine.measure.record import Run
from ...vae.decoder import Decoder, Frames, Waveform
from ..request import Request, flag
from .destination import Destination, Outputs, has_content, unused_name
from .latents import Latents
from .writers import Clip, open_writer


@dataclass(frozen=True, kw_only=True)
class Result:
    frames: Frames | None  # uint8 [frames, height, width, 3]; None with `keep_frames=False`
    fps: float
    sound: Waveform | None  # fp32 [2, samples]; None for latents without audio
    sample_rate: int | None
    latents: Latents
    record: dict[str, Any]


@dataclass(frozen=True)
class ClipOutput:
    size: tuple[int, int]  # frames are centre-cropped to it
    frames: int
    fps: float
    destination: Destination | None
    keep_frames: bool

    def __post_init__(self) -> None:
        if self.destination:
            self.destination.require_fit(*self.size)

    def stream(
        self, latents: Latents, video: Decoder, sound: tuple[Waveform, int] | None, run: Run
    ) -> Callable[[], Result]:
        """The encoder works beside the decoder. What is returned waits for it, and needs no device."""
        clip = Clip(self.frames, *self.size, self.fps)
        if sound:
            clip = replace(clip, sound=sound[0], sample_rate=sound[1])
            if self.destination and not self.destination.holds_audio:
                run.warn(f"a {self.destination.kind} file holds no sound; write .mp4 or .mkv to keep it")
        closing_since = 0.0

        def final_record() -> dict[str, Any]:
            """The writer asks for it once the encoder has finished."""
            record["stages"]["write"]["seconds"] += time.perf_counter() - closing_since
            return record

        with ExitStack() as stack:
            with run.stage("write"):
                writer = self.destination and open_writer(self.destination, clip, final_record)
                write = stack.enter_context(writer) if writer else None
            frames = self._decode(latents, video, clip, write, run)
            run.warn(video.notice())
            run.record.decoder = video.report()
            record, writing = run.as_json(), stack.pop_all()
        rate = clip.sample_rate or None
        result = Result(frames=frames, fps=clip.fps, sound=clip.sound, sample_rate=rate, latents=latents, record=record)

        def finish() -> Result:
            nonlocal closing_since
            closing_since = time.perf_counter()
            writing.close()
            return result

        return finish

    def _decode(
        self, latents: Latents, decoder: Decoder, clip: Clip, write: Callable[[Frames], None] | None, run: Run
    ) -> Frames | None:
        # Filled now, so that the decode stage is not charged for the first touch of each page.
        frames = np.full((clip.frames, clip.height, clip.width, 3), 0, np.uint8) if self.keep_frames else None
        with run.stage("decode"):
            done = 0
            run.progress("decode", done, clip.frames)
            for chunk in decoder.stream(latents.video):
                top, left = (chunk.shape[1] - clip.height) // 2, (chunk.shape[2] - clip.width) // 2
                cropped = chunk[:, top : top + clip.height, left : left + clip.width]
                if write:
                    write(cropped)
                if frames is not None:
                    frames[done : done + len(chunk)] = cropped
                done += len(chunk)
                run.progress("decode", done, clip.frames)
        return frames


SAVED = "the latents are saved"
_PATH_FLAGS = ("model", "vae", "fast_vae", "diffusion_vae", "preview_vae", "audio_vae")
_DECODE_FLAGS = {  # and their defaults
    **dict.fromkeys((*_PATH_FLAGS, "max_vram")),
    "decoder": Request.decoder,
    "min_psnr_full": Request.min_psnr_full,
    "decoder_precision": "auto",
    "device": "auto",
}


class LatentsRescue:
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

    def finish(self, finish: Callable[[], Result]) -> Result:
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
