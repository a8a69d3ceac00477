"""The decode and write stages: latents to a result, and to the files that were asked for."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...engine.record import Run
from ...vae.audio import Waveform
from ...vae.decoder import Decoder, Frames
from .destination import Destination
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
class Delivery:
    size: tuple[int, int]  # frames are centre-cropped to it
    frames: int
    fps: float
    destination: Destination | None
    keep_frames: bool

    def __post_init__(self) -> None:
        if self.destination:
            self.destination.require_fit(*self.size)

    def __call__(
        self, latents: Latents, video: Decoder, sound: tuple[Waveform, int] | None, run: Run
    ) -> Callable[[], Result]:
        """The encoder works beside the decoder. What is returned waits for it, and needs no device."""
        clip = Clip(self.frames, *self.size, self.fps)
        if sound:
            clip = replace(clip, sound=sound[0], sample_rate=sound[1])
            if self.destination and not self.destination.holds_sound:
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
            frames = self._stream(latents, video, clip, write, run)
            run.warn(video.notice())
            run.facts["decoder"] = video.report()
            record, writing = run.record(), stack.pop_all()
        rate = clip.sample_rate or None
        result = Result(frames=frames, fps=clip.fps, sound=clip.sound, sample_rate=rate, latents=latents, record=record)

        def finish() -> Result:
            nonlocal closing_since
            closing_since = time.perf_counter()
            writing.close()
            return result

        return finish

    def _stream(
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
