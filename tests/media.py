"""Small media files, made by arithmetic, so that they are the same everywhere."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image


def pattern(width, height, phase=0):
    y, x, colour = np.ogrid[:height, :width, :3]
    return ((x * (3 + colour) + y * y // (5 + colour) + phase * (7 + 4 * colour)) % 256).astype(np.uint8)


def picture(path, width, height, phase=0):
    Image.fromarray(pattern(width, height, phase)).save(path)
    return path


def tones(rate, seconds, channels):
    """A waveform with its own tone in each channel, and a part too high for 32 kHz if the rate holds one."""
    time, channel = np.arange(round(rate * seconds)) / rate, np.arange(channels)[:, None]
    low, high = np.sin(2 * np.pi * (300 + 170 * channel) * time), np.sin(2 * np.pi * 0.4 * rate * time)
    return (0.4 * low + 0.1 * high).astype(np.float32)


def footage(
    path, frames=(), *, fps=24, times=None, turn=None, sound=None, rate=32000, late=0, codec="ffv1", pixels="bgr0"
):
    """Write a video, which is lossless with the default `codec`. `times` are the frames' own, in milliseconds."""
    with av.open(str(path), "w") as container:
        if len(frames):
            video = container.add_stream(codec, Fraction(fps))
            video.height, video.width, video.pix_fmt = *frames[0].shape[:2], pixels
            video.codec_context.time_base = Fraction(1, 1000) if times else 1 / Fraction(fps)
            if turn:
                video.set_display_rotation(**turn)
        if sound is not None:
            layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(sound)]
            audio = container.add_stream("pcm_f32le", rate, layout=layout)
            samples = av.AudioFrame.from_ndarray(sound, "fltp", layout)
            samples.sample_rate, samples.pts = rate, round(late * rate)
            container.mux([*audio.encode(samples), *audio.encode()])
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgba" if array.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, video.codec_context.time_base
            container.mux(video.encode(frame))
        if len(frames):
            container.mux(video.encode())
    return path
