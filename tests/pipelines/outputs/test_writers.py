import io
import wave
from contextlib import contextmanager

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence
from safetensors.numpy import save_file

from h3gen.engine import InputError, RunError
from h3gen.pipelines.media.clips import open_clip
from h3gen.pipelines.media.footage import read_audio
from h3gen.pipelines.outputs.containers import encoding
from h3gen.pipelines.outputs.destination import Destination
from h3gen.pipelines.outputs.latents import Latents
from h3gen.pipelines.outputs.writers import Clip, open_writer

from ... import media

NOISE = np.random.default_rng(0).integers(256, size=(24, 34, 50, 3), dtype=np.uint8)
NOISE.flags.writeable = False
SINE = np.sin(np.arange(32000) * 2 * np.pi * np.array([[440], [660]]) / 32000).astype(np.float32)
RECORD = {"request": {}, "stages": {}}


def write(path, frames=NOISE, sound=0.5 * SINE):
    clip = Clip(len(frames), frames.shape[2], frames.shape[1], 24, sound, 32000)
    with open_writer(Destination.checked(path), clip, lambda: RECORD) as sink:
        for start in range(0, len(frames), 2):
            sink(frames[start : start + 2])
    return path


def test_mp4_is_h264_converted_and_tagged_as_bt709(tmp_path):
    red = np.broadcast_to(np.uint8([255, 0, 0]), NOISE.shape)
    with av.open(write(tmp_path / "clip.MP4", red)) as clip:
        video = clip.streams.video[0].codec_context
        assert (video.name, video.pix_fmt, clip.streams.video[0].average_rate) == ("h264", "yuv420p", 24)
        assert (video.colorspace, video.color_primaries, video.color_trc, video.color_range) == (1, 1, 1, 1)
        frames = list(clip.decode(video=0))
    assert len(frames) == 24 and abs(int(frames[5].to_ndarray()[10, 10]) - 63) <= 1  # BT.601 would give 81


def test_an_mp4_does_not_depend_on_what_memory_held_before():
    """It is encoded on this thread, whose heap has the dirt."""
    random, files = np.random.default_rng(0), set()
    frames = (random.integers(200, size=(32, 64, 3)) + random.integers(40, size=(12, 32, 64, 3))).astype(np.uint8)
    for _ in range(60):
        values = random.choice(np.uint16([0, 0, 1, 2, 100, 2000, 0x4000, 0x4010, 0x8000, 0xFFC0, 0xFFFF]), 3)
        dirt = [np.tile(random.choice(values, 4096), count) for count in random.integers(1, 200, 40)]
        del dirt
        with encoding(file := io.BytesIO(), Clip(12, 64, 32, 24)) as sink:
            sink(frames)
        files.add(file.getvalue())
    assert len(files) == 1


def test_mp4_audio_is_aac_in_step_with_the_video(tmp_path):
    with av.open(write(tmp_path / "clip.mp4")) as clip:
        audio = clip.streams.audio[0]
        assert (audio.codec_context.name, audio.rate, audio.duration * audio.time_base) == ("aac", 32000, 1)
        sound = np.concatenate([frame.to_ndarray() for frame in clip.decode(audio=0)], 1)
    assert np.abs(sound[:, 1000:31000] - 0.5 * SINE[:, 1000:31000]).max() < 0.05


def test_a_silent_clip_has_no_audio_stream(tmp_path):
    with av.open(write(tmp_path / "clip.mp4", sound=None)) as clip:
        assert not clip.streams.audio


def test_mkv_and_npy_are_lossless(tmp_path):
    with av.open(write(tmp_path / "clip.mkv")) as clip:
        assert np.array_equal([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)], NOISE)
    assert np.array_equal(np.load(write(tmp_path / "clip.npy")), NOISE)


def test_gif_keeps_the_frame_rate(tmp_path):
    with Image.open(write(tmp_path / "clip.gif")) as gif:
        assert gif.n_frames == 24 and sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 1000


def test_a_folder_holds_just_this_clip_and_loud_audio_does_not_wrap(tmp_path):
    write(tmp_path / "frames")
    folder = write(tmp_path / "frames", NOISE[:3], 1.5 * SINE)
    assert np.array_equal([np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))], NOISE[:3])
    with wave.open(str(folder / "h3gen-sound.wav")) as file:
        sound = np.frombuffer(file.readframes(32000), "<i2").reshape(-1, 2).T / 32767
    assert np.abs(sound - (1.5 * SINE).clip(-1, 1)).max() < 1e-4


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.gif", "clip.npy", "frames"])
def test_a_failure_leaves_the_earlier_output_and_nothing_else(tmp_path, name):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    destination = Destination.checked(write(tmp_path / name))
    before = contents()
    with pytest.raises(KeyboardInterrupt), open_writer(destination, Clip(24, 50, 34, 24), dict) as sink:
        sink(NOISE[::-1][:5])
        raise KeyboardInterrupt
    assert contents() == before


def test_a_full_disk_is_reported(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", full)
    with pytest.raises(RunError, match="No space left"):
        write(tmp_path / "frames")
    assert not list(tmp_path.iterdir())


@contextmanager
def files_held_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mov", "clip.mkv"])
@pytest.mark.parametrize("share", [0, 0.05, 0.3, 0.6, 0.9999])
def test_a_disk_that_fills_under_the_encoder_is_named(tmp_path, capsys, name, share):
    frames = np.random.default_rng(0).integers(256, size=(96, 128, 128, 3), dtype=np.uint8)
    room = int(share * write(tmp_path / name, frames).stat().st_size)
    for path in tmp_path.iterdir():
        path.unlink()
    with pytest.raises(RunError, match=r"File too large.*free space"), files_held_to(room):
        write(tmp_path / name, frames)
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().err


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mov", "clip.mkv"])
def test_a_full_disk_does_not_swallow_an_interruption(tmp_path, name):
    writer = open_writer(Destination.checked(tmp_path / name), Clip(24, 50, 34, 24))
    with pytest.raises(KeyboardInterrupt), files_held_to(0), writer:
        raise KeyboardInterrupt


def test_the_file_is_the_same_however_the_frames_arrive(tmp_path):
    with open_writer(Destination.checked(tmp_path / "whole.mp4"), Clip(24, 50, 34, 24, 0.5 * SINE, 32000)) as sink:
        sink(NOISE)
    assert (tmp_path / "whole.mp4").read_bytes() == write(tmp_path / "pairs.mp4").read_bytes()


def test_mkv_keeps_every_sample_of_audio_that_ends_early(tmp_path):
    with av.open(write(tmp_path / "clip.mkv", sound=SINE[:, :20000])) as clip:
        sound = np.concatenate([frame.to_ndarray().reshape(-1, 2) for frame in clip.decode(audio=0)])
    assert np.array_equal(sound.T, SINE[:, :20000])


def test_a_missing_folder_is_reported_by_the_name_that_was_given(tmp_path):
    with pytest.raises(InputError, match=r"clip\.mp4: there is no folder"):
        Destination.checked(tmp_path / "new" / "clip.mp4")


def test_a_clip_is_not_taken_for_damaged_latents(tmp_path):
    with pytest.raises(InputError, match="not a latents file"):
        Latents.load(write(tmp_path / "clip.mp4"))


def test_latents_of_a_newer_format_say_so_whatever_tensors_they_hold(tmp_path):
    save_file({"picture": SINE}, tmp_path / "latents", {"format": "2"})
    with pytest.raises(InputError, match="format 2; upgrade h3gen"):
        Latents.load(tmp_path / "latents")


def boxes(path):
    """The names of an MP4's top-level boxes."""
    content, names = path.read_bytes(), []
    while content:
        names.append(content[4:8])
        content = content[int.from_bytes(content[:4]) :]
    return names


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mov"])
@pytest.mark.parametrize(("frames", "fps", "rate"), [(1, 24, 32000), (2000, 120, 8000), (30, 1, 96000)])
def test_the_index_comes_before_the_frames(tmp_path, name, frames, fps, rate):
    sound, comment = np.zeros((2, frames * rate // fps), np.float32), "é" * 100_000
    for clip in Clip(frames, 16, 16, fps, sound, rate), Clip(1, 16, 16, fps, comment=comment):
        with open_writer(Destination.named(tmp_path / name), clip) as sink:
            sink(np.resize(NOISE, (clip.frames, 16, 16, 3)))
        names = boxes(tmp_path / name)
        assert names.index(b"moov") < names.index(b"mdat")
        with av.open(tmp_path / name) as written:
            assert (written.streams.video[0].frames, written.metadata.get("comment")) == (clip.frames, clip.comment)


def test_mov_is_ten_bit_prores_with_audio_at_48_khz(tmp_path):
    greys = np.linspace(100 * 257, 104 * 257, 24).astype(np.uint16)[:, None, None, None]
    with av.open(write(tmp_path / "clip.mov", np.broadcast_to(greys, NOISE.shape))) as clip:
        video, audio = clip.streams.video[0].codec_context, clip.streams.audio[0].codec_context
        assert (video.name, video.profile, video.pix_fmt) == ("prores", "HQ", "yuv422p10le")
        assert (audio.name, audio.rate) == ("pcm_s24le", 48000)
        luma = [np.frombuffer(frame.planes[0], "<u2")[10] for frame in clip.decode(video=0)]
    assert np.abs(luma - (64 + 876 * (greys.flatten() / 65535))).max() < 1
    wanted = 0.5 * np.sin(np.arange(48000) * 2 * np.pi * np.array([[440], [660]]) / 48000)
    assert np.abs(read_audio(tmp_path / "clip.mov", 48000, 2).numpy() - wanted)[:, 100:-100].max() < 1e-3


@pytest.mark.parametrize(("name", "matrix", "span"), [("clip.mp4", 1, 1), ("clip.mov", 1, 1), ("clip.mkv", 0, 2)])
def test_each_container_states_its_colours_and_keeps_them(tmp_path, name, matrix, span):
    colour = np.array([200, 40, 40], np.uint8)
    frames = np.broadcast_to(colour * np.uint16(257) if name == "clip.mov" else colour, NOISE.shape)
    with av.open(write(tmp_path / name, frames)) as clip:
        for tags in clip.streams.video[0].codec_context, next(clip.decode(video=0)):
            assert (tags.colorspace, tags.color_primaries, tags.color_trc, tags.color_range) == (matrix, 1, 1, span)
    assert np.abs(next(open_clip(tmp_path / name, "--init").frames(24)) - colour.astype(int)).max() <= 1


def test_every_other_kind_with_metadata_holds_the_comment(tmp_path):
    for name in "clip.mkv", "clip.gif", "frames":
        with open_writer(Destination.named(tmp_path / name), Clip(2, 50, 34, 24, comment="café")) as sink:
            sink(NOISE[:2])
    with av.open(tmp_path / "clip.mkv") as clip, Image.open(tmp_path / "clip.gif") as gif:
        assert clip.metadata["COMMENT"] == gif.info["comment"].decode() == "café"
    with Image.open(tmp_path / "frames/h3gen-00000.png") as png:
        assert png.info["Comment"] == "café" and "srgb" in png.info


def extended(earlier, path, new, **settings):
    """Write an earlier clip as it decodes, and then new frames. Return the frames of both files."""
    source = open_clip(earlier, "--extend")
    before, rate = np.stack(list(source.frames(24))), source.sample_rate
    sound = np.concatenate([source.sound(rate, len(before) / 24), 0.1 * SINE[:, : len(new) * rate // 24]], 1)
    clip = Clip(len(before) + len(new), 50, 34, 24, sound, rate, earlier=(earlier, len(before)), **settings)
    with open_writer(Destination.named(path), clip) as sink:
        sink(before)
        sink(new * np.uint16(257) if path.suffix == ".mov" else new)  # as deep as a decoder gives them
    return before, np.stack(list(open_clip(path, "--extend").frames(24)))


@pytest.mark.parametrize("kind", [".mp4", ".mov"])
def test_a_chain_compresses_each_part_once(tmp_path, kind):
    path = first = write(tmp_path / f"0{kind}")
    for number, count in enumerate([1, 9, 2], 1):
        new = np.broadcast_to(np.arange(count, dtype=np.uint8)[:, None, None, None] * 20, (count, 34, 50, 3))
        before, after = extended(path, path := tmp_path / f"{number}{kind}", new, crf=10 + number)
        assert len(after) == len(before) + count and np.array_equal(after[: len(before)], before)
        assert np.abs(after[len(before) :].astype(int) - new).max() <= 2
    rate = open_clip(first, "--extend").sample_rate
    earliest, latest = (read_audio(file, rate, 0.95) for file in (first, path))
    assert (earliest - latest)[:, : int(0.88 * rate)].abs().max() < 1e-6 and (earliest - latest).abs().max() < 0.05


def test_a_clip_of_another_coding_is_encoded_again(tmp_path):
    grey = np.full_like(NOISE, 90)
    earlier = media.footage(tmp_path / "a.mp4", list(grey), sound=SINE, codec="libx264", pixels="yuv444p")
    _, after = extended(earlier, tmp_path / "b.mp4", grey[:5])
    assert len(after) == 29 and np.abs(after.astype(int) - 90).max() <= 2


def test_an_mp4_resamples_audio_only_if_aac_lacks_its_rate(tmp_path):
    for rate, stored in (44100, 44100), (37800, 48000):
        with open_writer(Destination.named(tmp_path / "clip.mp4"), Clip(12, 50, 34, 24, SINE, rate)) as sink:
            sink(NOISE[:12])
        assert open_clip(tmp_path / "clip.mp4", "--init").sample_rate == stored
