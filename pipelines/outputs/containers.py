"""Encoding frames and audio into MP4, QuickTime and Matroska files, through PyAV."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from ...vae.decoder import Frames, Waveform
from ..delivery import CRF
from ..media.colour import EXACT
from .copying import audio_to_copy, video_to_copy

Sink = Callable[[Frames], None]
# Against veryfast's own search, this gives real footage the same PSNR and size in less time, and grain in much less.
SEARCH = "me=dia:partitions=i8x8,p8x8:subme=3"
# The first gives packets as MP4 stores them. With the second, clips of any CRF can be joined without encoding.
JOINABLE = "annexb=0:stitchable=1"
# Without this, x264's AVX-512 rate control depends on stale memory, so the same frames can give different files.
REPEATABLE = "cpu-independent=1"
X264 = {"preset": "veryfast", "x264-params": f"{SEARCH}:{JOINABLE}:{REPEATABLE}"}
X264_REORDERING = 2  # the most frames by which a packet comes after its turn
DELIVERY_RATE = 48_000  # Hz
INDEX_BYTES = 64  # the most that one packet takes in an MP4's index
RGB = 0  # FFmpeg's number for no colour matrix


@dataclass(frozen=True)
class Clip:
    """A clip's size, length and audio: all that a writer needs before the frames come."""

    frames: int
    width: int
    height: int
    fps: float
    sound: Waveform | None = None
    sample_rate: int = 0
    crf: int | None = None
    comment: str | None = None
    earlier: tuple[Path, int] | None = None  # a file whose frames, so many of them, are this clip's first


@dataclass(frozen=True)
class Container:
    """A kind of file, by FFmpeg's names for its parts."""

    format: str
    video_codec: str
    pixels: str
    options: dict[str, str]
    audio_codec: str


CONTAINERS = {
    ".mp4": Container("mp4", "libx264", "yuv420p", X264, "aac"),
    ".mov": Container("mov", "prores_aw", "yuv422p10le", {"profile": "3", "vendor": "apl0"}, "pcm_s24le"),  # 422 HQ
    ".mkv": Container("matroska", "ffv1", "bgr0", {"level": "3"}, "pcm_f32le"),
}


def stored_rate(kind: str, sample_rate: int) -> int:
    """The sample rate at which a kind of output holds audio of this rate."""
    if kind == ".mov" or (kind == ".mp4" and sample_rate not in (av.Codec("aac", "w").audio_rates or ())):
        return DELIVERY_RATE
    return sample_rate


@contextmanager
def encoding(file: BinaryIO, clip: Clip, kind: str = ".mp4", *, max_bit_rate: int | None = None) -> Iterator[Sink]:
    """Yield a sink that encodes uint8 or uint16 frames, scaled to the clip's size, and the clip's audio into a file.

    `max_bit_rate` is for an MP4.
    """
    spec = CONTAINERS[kind]
    with av.open(file, "w", format=spec.format, container_options=_muxer_options(clip, kind)) as container:
        if clip.comment is not None:
            container.metadata["comment"] = clip.comment
        video = _add_video(container, spec, clip, max_bit_rate)
        audio = None
        if clip.sound is not None:
            clip = _resampled(clip, clip.sound, stored_rate(kind, clip.sample_rate))
            audio = cast(av.AudioStream, container.add_stream(spec.audio_codec, clip.sample_rate, layout="stereo"))
            audio.bit_rate = min(max_bit_rate // 4, 128_000) if max_bit_rate else 192_000
        container.start_encoding()  # before several threads use its streams
        pictures, sound = _VideoTrack(video, clip), _AudioTrack(audio, clip)

        # The video encoder stalls while its caller does anything else. So one thread works ahead of it, on all the
        # audio before the first frames come and then on their colour conversion, and another writes behind it.
        with worker() as ahead, worker() as behind:
            audio_packets = ahead.map(sound.packets, range(clip.frames))
            writing: Future[None] = behind.submit(lambda: None)

            def add(frames: Frames) -> None:
                nonlocal writing
                for frame in ahead.map(partial(pictures.converted, frames), range(len(frames))):
                    packets = pictures.packets(frame) + next(audio_packets)
                    writing.result()
                    writing = behind.submit(container.mux, packets)

            yield add
            writing.result()
        container.mux(pictures.last_packets() + sound.last_packets())


@contextmanager
def worker() -> Iterator[ThreadPoolExecutor]:
    """Yield one worker thread. Work that it has not begun when the block ends is dropped."""
    thread = ThreadPoolExecutor(1)
    try:
        yield thread
    finally:
        thread.shutdown(cancel_futures=True)


def _muxer_options(clip: Clip, kind: str) -> dict[str, str]:
    """Options that keep room for the index at the file's start, so that it plays before it has all arrived.

    FFmpeg's `faststart` would instead write the whole file a second time.
    """
    if kind == ".mkv":
        return {}
    audio_packets = math.ceil(clip.frames / clip.fps * max(clip.sample_rate, DELIVERY_RATE) / 1024)
    room = 4096 + len((clip.comment or "").encode()) + INDEX_BYTES * (2 * clip.frames + audio_packets)
    tags = {"movflags": "use_metadata_tags"} if kind == ".mov" else {}  # QuickTime's older tags end at 64 KiB
    return {"moov_size": str(room), **tags}


def _add_video(container: OutputContainer, spec: Container, clip: Clip, max_bit_rate: int | None) -> av.VideoStream:
    options = dict(spec.options)
    if spec.video_codec == "libx264":
        if max_bit_rate:
            options = {"maxrate": str(max_bit_rate), "bufsize": str(max_bit_rate), "preset": "superfast"}
        options["crf"] = str(clip.crf or CRF)
    rate = Fraction(clip.fps).limit_denominator(1001)
    video = cast(av.VideoStream, container.add_stream(spec.video_codec, rate, options=options))
    video.width, video.height, video.pix_fmt, video.thread_type = clip.width, clip.height, spec.pixels, "AUTO"
    tags = video.codec_context
    tags.color_primaries, tags.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    tags.colorspace, tags.color_range = (
        (RGB, ColorRange.JPEG) if video.format.is_rgb else (Colorspace.ITU709, ColorRange.MPEG)
    )
    return video


def _resampled(clip: Clip, sound: Waveform, rate: int) -> Clip:
    if rate == clip.sample_rate:
        return clip
    samples = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound), "fltp", "stereo")
    samples.sample_rate = clip.sample_rate
    resampler = av.AudioResampler("fltp", "stereo", rate)
    parts = [part.to_ndarray() for part in (*resampler.resample(samples), *resampler.resample(None))]
    return replace(clip, sound=np.concatenate([sound[:, :0], *parts], 1), sample_rate=rate)


class _VideoTrack:
    """Turns a clip's frames into packets. Those of an earlier clip are copied from its file, if the stream allows."""

    def __init__(self, stream: av.VideoStream, clip: Clip) -> None:
        self._stream, self._reformatter, self._numbers = stream, VideoReformatter(), itertools.count()
        self._copies = video_to_copy(*clip.earlier, stream) if clip.earlier else None
        self._copied = clip.earlier[1] if clip.earlier and self._copies else 0
        self._stored = itertools.count(-X264_REORDERING if stream.codec_context.name == "libx264" else 0)

    def converted(self, frames: Frames, index: int) -> av.VideoFrame | None:
        """The clip's next frame, `frames[index]`, as the encoder takes it, or None if its packet is copied."""
        if (number := next(self._numbers)) < self._copied:
            return None
        stream, pixels, deep = self._stream, frames[index], frames.dtype == np.uint16
        if deep:  # FFmpeg takes 255 * 256 for white
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels - (pixels >> 8)), "rgb48le")
        elif frames.flags.c_contiguous and index + 1 < len(frames):  # FFmpeg may read a few bytes past a frame's end
            frame = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
        else:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        frame = self._reformatter.reformat(
            frame,
            stream.width,
            stream.height,
            stream.pix_fmt,
            # Left to itself the encoder would convert as BT.601, whatever its tags say.
            dst_colorspace=None if stream.format.is_rgb else Colorspace.ITU709,
            dst_color_range=stream.codec_context.color_range,
            interpolation=EXACT if deep else None,
        )
        frame.color_primaries, frame.color_trc, frame.pts = ColorPrimaries.BT709, ColorTrc.BT709, number
        return frame

    def packets(self, frame: av.VideoFrame | None) -> list[av.Packet]:
        if frame is None:
            assert self._copies
            return self._in_sequence([next(self._copies)])
        return self._in_sequence(self._stream.encode(frame))

    def last_packets(self) -> list[av.Packet]:
        return self._in_sequence(self._stream.encode())

    def _in_sequence(self, packets: list[av.Packet]) -> list[av.Packet]:
        """Give copied and new packets one run of decoding times, counted in frames."""
        if self._copies:
            for packet in packets:
                packet.dts, packet.duration = next(self._stored), 1
        return packets


class _AudioTrack:
    """Turns a clip's audio into packets, a frame's length at a time. An earlier clip's AAC is copied from its file."""

    def __init__(self, stream: av.AudioStream | None, clip: Clip) -> None:
        self._stream, self._clip, self._copies = stream, clip, {}
        if stream and clip.earlier:
            self._copies = audio_to_copy(clip.earlier[0], clip.earlier[1] / clip.fps, stream)

    def packets(self, frame: int) -> list[av.Packet]:
        clip = self._clip
        start, stop = (round(n * clip.sample_rate / clip.fps) for n in (frame, frame + 1))
        if self._stream is None or clip.sound is None or start >= min(stop, clip.sound.shape[1]):
            return []
        samples = av.AudioFrame.from_ndarray(clip.sound[:, start:stop].copy(), "fltp", "stereo")
        samples.sample_rate, samples.pts = clip.sample_rate, start
        return [self._copies.pop(packet.pts, packet) for packet in self._stream.encode(samples)]

    def last_packets(self) -> list[av.Packet]:
        return self._stream.encode() if self._stream else []
