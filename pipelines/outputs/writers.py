"""Writers of frames and audio into each kind of output, and of the preview GIF that is rewritten while denoising."""

import io
import itertools
import math
import wave
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image
from torch import Tensor

from ...engine.errors import RunError, brief
from ...engine.files import atomic
from ...engine.measure.record import PreviewRecord, Run
from ...vae.decoder import Decoder, Frames, Waveform
from .destination import FOLDER, Destination, publishing

Sink = Callable[[Frames], None]
MAX_WAITING_BYTES = 1_200_000_000  # of frames behind a slow encoder: 15 s at 1344x768, so the device need not wait
# Against veryfast's own search, this gives real footage the same PSNR and size in less time, and grain in much less.
X264 = {"preset": "veryfast", "x264-params": "me=dia:partitions=i8x8,p8x8:subme=3"}
PREVIEW_SIDE = 448  # the longest, in pixels


@dataclass(frozen=True)
class Clip:
    """A clip's size, length and audio: all that a writer needs before the frames come."""

    frames: int
    width: int
    height: int
    fps: float
    sound: Waveform | None = None
    sample_rate: int = 0


@contextmanager
def open_writer(
    destination: Destination, clip: Clip, record: Callable[[], dict[str, Any]] | None = None
) -> Iterator[Sink]:
    """Yield a sink that encodes on another thread. If the block succeeds, the output appears whole, with its record."""
    placing = publishing(destination, record) if record else atomic(destination.path)
    waiting: deque[Future[None]] = deque()
    try:
        with placing as path, _WRITERS[destination.kind](path, clip) as sink, _worker() as worker:

            def submit(frames: Frames) -> None:
                while waiting and (waiting[0].done() or len(waiting) * frames.nbytes > MAX_WAITING_BYTES):
                    waiting.popleft().result()
                waiting.append(worker.submit(sink, frames))

            yield submit
            for future in waiting:
                future.result()
    except av.FFmpegError as error:
        raise RunError(f"encoding {destination.path} failed ({brief(error)}); try another kind of output") from error


class LivePreview:
    """Rewrites a GIF from each step's predicted latents.

    Denoising never waits for the GIF encoder: a step that finds it busy is skipped, unless it is the last.
    """

    def __init__(self, destination: Destination, decoder: Decoder, fps: float, run: Run) -> None:
        self._destination, self._decoder, self._fps, self._run = destination, decoder, fps, run
        self._writing: Future[None] | None = None
        self._record = run.record.preview = PreviewRecord()

    def __call__(self, latent: Tensor, last: bool) -> None:
        if self._writing and not self._writing.done() and not last:
            return
        with self._run.stage("preview"):
            frames = torch.cat([_shrink(chunk.frames) for chunk in self._decoder.chunks(latent)]).cpu().numpy()
            self._finish()
            worker = ThreadPoolExecutor(1)
            self._writing = worker.submit(self._write, frames)
            worker.shutdown(wait=False)
            if last:
                self._finish()

    def _write(self, frames: Frames) -> None:
        count, height, width, _ = frames.shape
        with open_writer(self._destination, Clip(count, width, height, self._fps)) as write:
            write(frames)

    def _finish(self) -> None:
        """Wait for the GIF that is being written. A failure is only a warning, being no reason to lose the clip."""
        if self._writing:
            try:
                self._writing.result()
                self._record.refreshes += 1
            except RunError as error:
                self._run.warn(f"the preview is not refreshed: {error}")


class _MuxedFile(io.FileIO):
    """A file that keeps a write's error for `check`. PyAV would print it, and raise another that gives no reason."""

    _fault: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest and not self._fault:
            try:
                rest = rest[super().write(rest) :]
            except OSError as error:
                self._fault = error
        return len(data)

    def check(self) -> None:
        if self._fault:
            raise self._fault


@contextmanager
def _write_container(path: Path, clip: Clip, *, lossless: bool) -> Iterator[Sink]:
    with _MuxedFile(path, "w") as file:
        with encoding(file, clip, lossless=lossless) as sink:

            def add(frames: Frames) -> None:
                sink(frames)
                file.check()

            yield add
        file.check()


@contextmanager
def encoding(file: BinaryIO, clip: Clip, *, lossless: bool = False, max_bit_rate: int | None = None) -> Iterator[Sink]:
    """Yield a sink that encodes frames, and the clip's audio, into a file.

    The file is Matroska if `lossless`. Otherwise it is MP4, scaled to the clip's size and held to `max_bit_rate`.
    """
    rate = Fraction(clip.fps).limit_denominator(1001)
    with av.open(file, "w", format="matroska" if lossless else "mp4") as container:
        if lossless:
            video = container.add_stream("ffv1", rate, options={"level": "3"})
            video.pix_fmt = "bgr0"
        else:
            limited = {"maxrate": str(max_bit_rate), "bufsize": str(max_bit_rate), "preset": "superfast"}
            video = container.add_stream("libx264", rate, options={"crf": "17"} | (limited if max_bit_rate else X264))
            video.pix_fmt = "yuv420p"
            tags = video.codec_context
            tags.colorspace, tags.color_range = Colorspace.ITU709, ColorRange.MPEG
            tags.color_primaries, tags.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        video.width, video.height, video.thread_type = clip.width, clip.height, "AUTO"
        audio = None
        if clip.sound is not None:
            audio = container.add_stream("pcm_f32le" if lossless else "aac", clip.sample_rate, layout="stereo")
            audio.bit_rate = min(max_bit_rate // 4, 128_000) if max_bit_rate else 192_000
        container.start_encoding()  # before two threads use its streams
        reformatter, numbers = VideoReformatter(), itertools.count()

        def video_frame(pixels: Frames) -> av.VideoFrame:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            if not lossless:  # left to itself the encoder would convert as BT.601, whatever its tags say
                frame = reformatter.reformat(
                    frame,
                    clip.width,
                    clip.height,
                    "yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                )
            frame.pts = next(numbers)
            return frame

        def audio_packets(number: int) -> list[av.Packet]:
            start, stop = (round(n * clip.sample_rate / clip.fps) for n in (number, number + 1))
            if audio is None or clip.sound is None or start >= clip.sound.shape[1]:
                return []
            samples = av.AudioFrame.from_ndarray(clip.sound[:, start:stop].copy(), "fltp", "stereo")
            samples.sample_rate, samples.pts = clip.sample_rate, start
            return audio.encode(samples)

        # The video encoder stalls while its caller does anything else. So another thread works ahead of it:
        # on all the audio before the first frames come, and then on their colour conversion.
        with _worker() as ahead:
            packets = ahead.map(audio_packets, range(clip.frames))

            def add(frames: Frames) -> None:
                for frame in ahead.map(video_frame, frames):
                    container.mux(video.encode(frame) + next(packets))

            yield add
        container.mux(video.encode())
        if audio:
            container.mux(audio.encode())


@contextmanager
def _worker() -> Iterator[ThreadPoolExecutor]:
    """Yield one worker thread. Work that it has not begun when the block ends is dropped."""
    worker = ThreadPoolExecutor(1)
    try:
        yield worker
    finally:
        worker.shutdown(cancel_futures=True)


@contextmanager
def _write_gif(path: Path, clip: Clip) -> Iterator[Sink]:
    images: list[Image.Image] = []
    yield lambda frames: images.extend(Image.fromarray(x).quantize(method=Image.Quantize.FASTOCTREE) for x in frames)
    # A GIF counts hundredths of a second, so the delays vary to keep the frame rate.
    delays = 10 * np.diff(np.round(np.arange(clip.frames + 1) * 100 / clip.fps).astype(int))
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=delays.tolist(), loop=0)


@contextmanager
def _write_npy(path: Path, clip: Clip) -> Iterator[Sink]:
    with path.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (clip.frames, clip.height, clip.width, 3)}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda frames: np.ascontiguousarray(frames).tofile(file)


@contextmanager
def _write_folder(path: Path, clip: Clip) -> Iterator[Sink]:
    path.mkdir()
    if clip.sound is not None:
        with wave.open(str(path / "h3gen-sound.wav"), "wb") as file:
            file.setparams((2, 2, clip.sample_rate, 0, "NONE", ""))
            file.writeframes((clip.sound.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    numbers = itertools.count()

    def add(frames: Frames) -> None:
        for pixels in frames:
            Image.fromarray(pixels).save(path / f"h3gen-{next(numbers):05}.png", compress_level=1)

    yield add


_WRITERS: dict[str, Callable[[Path, Clip], AbstractContextManager[Sink]]] = {
    ".mp4": partial(_write_container, lossless=False),
    ".mkv": partial(_write_container, lossless=True),
    ".gif": _write_gif,
    ".npy": _write_npy,
    FOLDER: _write_folder,
}


def _shrink(frames: Tensor) -> Tensor:
    """Average frames [F, H, W, 3] down until no side is over `PREVIEW_SIDE`."""
    factor = min(math.ceil(max(frames.shape[1:3]) / PREVIEW_SIDE), *frames.shape[1:3])
    return F.avg_pool2d(frames.movedim(3, 1).float(), factor).movedim(1, 3).round().to(torch.uint8)
