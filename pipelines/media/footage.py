"""Video and audio files, read through PyAV only as far as they are needed, and the resampling of audio."""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.stream import Disposition
from av.video.reformatter import ColorTrc
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ...engine.errors import InputError, brief
from .files import MAX_SAMPLE_RATE, MAX_SECONDS, MAX_VIDEO_PIXELS, Media, require_pixels
from .images import over_white

ZERO_CROSSINGS, ROLLOFF = 6, 0.99  # the filter that H3's reference pipeline uses
BLOCK_SECONDS = 8


def resample(wave: Tensor, rate: int, new_rate: int) -> Tensor:
    """[channels, samples], through a sinc under a Hann window."""
    if rate == new_rate:
        return wave
    cutoff = ROLLOFF * min(new_rate / rate, 1)
    reach = math.ceil(ZERO_CROSSINGS / cutoff)
    places = torch.arange(-(-wave.shape[1] * new_rate // rate)) * rate  # in old samples, times the new rate
    before = places // new_rate
    fractions, phases = (places % new_rate).unique(return_inverse=True)
    padded, out = F.pad(wave, (reach, reach)), wave.new_zeros(len(wave), len(places))
    for tap in range(-reach, reach + 1):
        distance = (cutoff * (tap - fractions.double() / new_rate)).clamp(-ZERO_CROSSINGS, ZERO_CROSSINGS)
        weights = cutoff * distance.sinc() * (distance * math.pi / (2 * ZERO_CROSSINGS)).cos() ** 2
        out += padded[:, before + tap + reach] * weights.float()[phases]
    return out


def resampled_blocks(runs: Iterable[Tensor], rate: int, new_rate: int) -> Iterator[Tensor]:
    """What `resample` makes of the runs joined together, `BLOCK_SECONDS` at a time."""
    before = None
    for block, after in itertools.pairwise(itertools.chain(_blocks(runs, BLOCK_SECONDS * rate), [None])):
        assert block is not None
        # The filter sees a whole second on each side, since samples of both rates coincide at whole seconds.
        before = block.new_zeros(len(block), rate) if before is None else before
        wave = torch.cat([before, block] if after is None else [before, block, after[:, :rate]], 1)
        yield resample(wave, rate, new_rate)[:, new_rate : (1 + BLOCK_SECONDS) * new_rate]
        before = block[:, -rate:]


def _blocks(runs: Iterable[Tensor], samples: int) -> Iterator[Tensor]:
    held, count = [], 0
    for run in runs:
        held.append(run)
        count += run.shape[1]
        while count >= samples:
            joined = torch.cat(held, 1)
            yield joined[:, :samples]
            held, count = [joined[:, samples:]], count - samples
    if count:
        yield torch.cat(held, 1)


# No playlist is among these, and with no protocol allowed FFmpeg can read nothing but the file that it is handed.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,gif,apng,wav,w64,mp3,flac,aac,ac3,aiff,caf,amr"
HEIF_BRANDS = (b"heic", b"heix", b"mif1", b"msf1", b"avif")  # FFmpeg would give one tile of such a photo
MIXED_CHANNELS = range(3, 9)  # FFmpeg knows where up to eight channels stand. More are averaged.
MAX_THREADED_PIXELS = 4096 * 2304  # each of up to 16 decoding threads holds frames of its own


def probe_footage(path: Path) -> Media:
    with opened(path) as container:
        seconds = container.duration / av.time_base if container.duration else None
        if seconds and seconds > MAX_SECONDS:
            raise InputError(
                f"{path} lasts {seconds:,.0f} s, over the limit of {MAX_SECONDS:,}; cut out the part that you need"
            )
        sounds, video = container.streams.audio, video_stream(container)
        if sounds and not 0 < sounds[0].sample_rate <= MAX_SAMPLE_RATE:
            raise InputError(f"the sound of {path} is not at 1 to {MAX_SAMPLE_RATE:,} Hz; convert it to 48,000")
        if video is None:
            if not sounds:
                raise ValueError("it holds neither picture nor sound")
            return Media(path, "audio", seconds=seconds, has_audio=True)

        require_pixels(path, (video.width, video.height), MAX_VIDEO_PIXELS)
        first = next(container.decode(video), None)  # the rotation comes with the frames
        if first is None:
            raise ValueError("it holds no frames")
        width, height = max(round(first.width * (video.sample_aspect_ratio or 1)), 1), first.height
        a, b, *_ = _display_matrix(first)
        size = (height, width) if abs(b) > abs(a) else (width, height)
        notice = None
        if first.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
            notice = f"{path} is HDR, and is read without tone mapping, so it looks pale; export it as SDR"
        return Media(path, "video", size, seconds, bool(sounds), notice)


def count_frames(path: Path, fps: int, most: int) -> int:
    """How many frames `read_frames` gives. They are decoded, so damage is found, but none is kept."""
    with opened(path) as container:
        return sum(len(places) for _, places in _placed_frames(container, fps, most))


def read_frames(path: Path, size: tuple[int, int], fps: int, most: int) -> Tensor:
    """uint8 [F, H, W, 3], upright. Frames are repeated or dropped by their own times, so their rate may vary."""
    frames = np.empty((most, size[1], size[0], 3), np.uint8)
    count = 0
    with opened(path) as container:
        for frame, places in _placed_frames(container, fps, most):
            image = over_white(Image.fromarray(_upright(frame))).resize(size, Image.Resampling.LANCZOS)
            frames[places.start : places.stop] = np.asarray(image)
            count = places.stop
    return torch.from_numpy(frames[:count])


def read_audio(path: Path, sample_rate: int, most_seconds: float) -> Tensor:
    """fp32 [2, samples]. Mono goes to both sides, and more channels are mixed down. It starts with the picture."""
    return torch.cat(list(audio_blocks(path, sample_rate, most_seconds)), 1)


def audio_blocks(path: Path, sample_rate: int, most_seconds: float) -> Iterator[Tensor]:
    """What `read_sound` gives, a fixed number of seconds at a time."""
    with opened(path) as container:
        rate, channels = container.streams.audio[0].sample_rate, container.streams.audio[0].channels
    runs = partial(_sound_runs, path, int(most_seconds * rate))
    peak = max(1, *(float(run.abs().max()) for run in runs())) if channels in MIXED_CHANNELS else 1
    return resampled_blocks((run / peak for run in runs()), rate, sample_rate)


def _sound_runs(path: Path, most: int) -> Iterator[Tensor]:
    """The first `most` samples from the first picture on, as runs [2, samples] at the file's own rate."""
    with opened(path) as container:
        stream, video = container.streams.audio[0], video_stream(container)
        rate, channels = stream.sample_rate, stream.channels
        converter = av.AudioResampler("flt", "stereo" if channels in MIXED_CHANNELS else None, rate)
        place = round(rate * (_start(stream) - _start(video))) if video else 0  # of the next run
        silence, empty = min(place, most), True
        for start in range(0, silence, rate):
            yield torch.zeros(2, min(rate, silence - start))
        for frame in itertools.chain(container.decode(stream), [None]):
            for run in converter.resample(frame):
                samples = torch.from_numpy(run.to_ndarray()).view(run.samples, -1)
                samples = samples.mean(1, keepdim=True) if channels >= MIXED_CHANNELS.stop else samples
                used = samples[max(-place, 0) : max(most - place, 0)]
                if not used.isfinite().all():
                    raise ValueError("some samples are not numbers")
                if len(used):
                    yield used.T.expand(2, -1)
                place += run.samples
                empty = min(place, most) <= 0
            if place >= most and not empty:
                break
        if empty:
            raise ValueError("its sound is empty")


def _start(stream: av.stream.Stream) -> float:
    return float((stream.start_time or 0) * (stream.time_base or 0))


def _placed_frames(container: InputContainer, fps: int, most: int) -> Iterator[tuple[av.VideoFrame, range]]:
    """Each frame that is shown at `fps`, and its places among the first `most`."""
    count = 0
    for frame, end in _timed_frames(container, fps):
        if (stop := min(math.floor(end + 0.5), most)) > count:
            yield frame, range(count, stop)
            count = stop
        if count == most:
            break


def _timed_frames(container: InputContainer, fps: int) -> Iterator[tuple[av.VideoFrame, float]]:
    """Each frame, and when it ends, counted in frames at `fps`."""
    stream = video_stream(container)
    assert stream is not None
    stream.thread_type = "AUTO" if stream.width * stream.height <= MAX_THREADED_PIXELS else "SLICE"
    rate, tick = float(stream.average_rate or stream.guessed_rate or fps), float(stream.time_base or 0)
    origin = None
    for number, (frame, following) in enumerate(
        itertools.pairwise(itertools.chain(container.decode(stream), [None])), 1
    ):
        assert frame is not None
        end = number / rate
        if frame.pts is not None:
            origin = frame.time if origin is None else origin
            own_end = frame.time + (frame.duration * tick or 1 / rate)
            end = (following.time if following and following.pts is not None else own_end) - origin
        # Containers round their times, which must not move a frame of a steady video.
        yield frame, number * (fps / rate) if abs(end - number / rate) < 0.002 else end * fps


def video_stream(container: InputContainer) -> av.VideoStream | None:
    """A song's cover is not one."""
    return next((x for x in container.streams.video if not x.disposition & Disposition.attached_pic), None)


def _upright(frame: av.VideoFrame) -> NDArray[Any]:
    """Its pixels, turned and mirrored as its display matrix says: (x, y) goes to (ax + cy, bx + dy)."""
    alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    pixels = frame.to_ndarray(format="rgba" if alpha else "rgb24")
    a, b, _, c, d = _display_matrix(frame)
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _display_matrix(frame: av.VideoFrame) -> tuple[int, ...]:
    # `frame.side_data` would tie each frame into a cycle, and keep it in memory until the next collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    return (1, 0, 0, 0, 1) if matrix is None else struct.unpack_from("5i", bytes(matrix))


@contextmanager
def opened(path: Path) -> Iterator[InputContainer]:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    try:
        with path.open("rb") as file:
            if file.peek()[8:12] in HEIF_BRANDS:
                raise InputError(f"{path} is a HEIF photo, which h3gen cannot read; export it as JPEG or PNG")
            with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
                if any(x.codec_context is None for x in (*container.streams.video[:1], *container.streams.audio[:1])):
                    raise ValueError("its codec is unknown")
                yield container
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InputError(
            f"cannot read {path} as an image, a video or sound ({brief(error)}); "
            "give a whole file in a usual format, such as JPEG, PNG, MP4 or WAV"
        ) from error
