import wave
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from h3gen.engine.errors import InputError
from h3gen.pipelines import Request, load
from h3gen.pipelines.h3.conditioning import Inputs
from h3gen.pipelines.h3.config import DEFAULTS
from h3gen.pipelines.media import footage, images
from h3gen.pipelines.media.footage import probe_footage, read_audio, read_frames, resample, resampled_blocks
from h3gen.pipelines.media.images import probe_image, read_image
from h3gen.pipelines.media.inputs import canvas_like

from ... import media


def numbered(count):
    return [np.full((8, 8, 3), n, np.uint8) for n in range(count)]


def numbers(path, most=100):
    return read_frames(path, (8, 8), 24, most)[:, 0, 0, 0].tolist()


def opened(path):
    return Inputs.opened(None, None, [media.picture(path.with_name("other.png"), 8, 8), path]).items[1].media


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.JPG", "a.png", "a.webp", "a.tiff", "a.avif"])
def test_a_photo_is_upright(tmp_path, name, orientation):
    stored = Image.new("RGB", (48, 32))
    stored.paste("white", (0, 0, 16, 16))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / name, exif=stored.getexif().tobytes())
    want = ImageOps.exif_transpose(stored)
    assert probe_image(tmp_path / name, still=True).size == want.size == ((32, 48) if orientation > 4 else (48, 32))
    assert np.abs(np.asarray(read_image(tmp_path / name), int) - want).mean() < 3


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 255, 128)), "a.png", {}, (127, 127, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "a.png", {}, (255, 255, 255)),
        (palette(), "a.gif", {}, (10, 200, 30)),
        (palette(), "a.png", {"transparency": 1}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", {}, (255, 0, 0)),
        (Image.new("I;16", (4, 4), 32896), "a.png", {}, (128, 128, 128)),
        (Image.new("I;16", (4, 4), 257), "a.png", {"transparency": 257}, (255, 255, 255)),
        (Image.new("I;16B", (4, 4), 32896), "a.tif", {}, (128, 128, 128)),
        (Image.new("F", (4, 4), 0.5), "a.tif", {}, (128, 128, 128)),
        (Image.new("1", (4, 4), 1), "a.bmp", {}, (255, 255, 255)),
    ],
)
def test_each_kind_of_pixel_keeps_its_colour(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    assert read_image(tmp_path / name).getpixel((1, 1)) == colour


@pytest.mark.parametrize(
    ("fps", "count", "want"),
    [
        (24, 5, [0, 1, 2, 3, 4]),
        (12, 3, [0, 0, 1, 1, 2, 2]),
        (48, 8, [0, 2, 4, 6]),
        (Fraction(30000, 1001), 10, [0, 1, 3, 4, 5, 6, 8, 9]),
    ],
)
def test_a_steady_video_comes_at_24_fps(tmp_path, fps, count, want):
    assert numbers(media.footage(tmp_path / "a.mkv", numbered(count), fps=fps)) == want


def test_a_variable_rate_follows_the_frames_own_times(tmp_path):
    path = media.footage(tmp_path / "a.mkv", numbered(5), times=[1000, 1010, 1042, 1250, 1292])
    assert numbers(path) == [1, 2, 2, 2, 2, 2, 3, 4]
    assert numbers(path, most=3) == [1, 2, 2]


@pytest.mark.parametrize(("rotation", "corner"), [(-90, (0, -1)), (90, (-1, 0)), (180, (-1, -1))])
def test_a_phone_video_is_upright(tmp_path, rotation, corner):
    """Held upright, a phone states -90: a quarter turn clockwise, which takes the top left to the top right."""
    frame = np.zeros((32, 64, 3), np.uint8)
    frame[:16, :16] = 255
    path = media.footage(tmp_path / "a.mp4", [frame] * 3, turn={"degrees": rotation}, codec="libx264", pixels="yuv420p")
    size = probe_footage(path).size
    assert size == ((64, 32) if rotation == 180 else (32, 64))
    upright = read_frames(path, size, 24, 1)[0]
    assert upright[corner].min() > 240 and upright[0, 0].max() < 15


def test_a_mirrored_video_is_not_turned(tmp_path):
    frame = media.pattern(8, 8)
    path = media.footage(tmp_path / "a.mov", [frame], turn={"degrees": 0, "hflip": True}, codec="png", pixels="rgb24")
    assert np.array_equal(read_frames(path, (8, 8), 24, 1)[0], frame[:, ::-1])


def test_a_transparent_video_is_laid_over_white(tmp_path):
    assert numbers(media.footage(tmp_path / "a.mkv", [np.zeros((8, 8, 4), np.uint8)], pixels="bgra")) == [255]


def test_an_animation_is_a_video_but_a_keyframe_takes_its_first_frame(tmp_path):
    first, *rest = map(Image.fromarray, numbered(3))
    first.save(path := tmp_path / "a.gif", save_all=True, append_images=rest, duration=[250, 80, 80])
    assert opened(path).kind == "video" and numbers(path) == [0] * 6 + [1, 1, 2, 2]
    assert "only the first" in Inputs.opened(path, None, []).items[0].media.notice


def test_a_song_with_a_cover_is_audio(tmp_path):
    with av.open(str(tmp_path / "a.flac"), "w") as container:
        audio, cover = container.add_stream("flac", 8000, layout="mono"), container.add_stream("png")
        cover.width, cover.height, cover.pix_fmt, cover.disposition = 8, 8, "rgb24", av.stream.Disposition.attached_pic
        container.mux([*cover.encode(av.VideoFrame.from_ndarray(numbered(1)[0], "rgb24")), *cover.encode()])
        samples = av.AudioFrame.from_ndarray(media.tones(8000, 1, 1), "fltp", "mono")
        samples.sample_rate = 8000
        container.mux([*audio.encode(samples), *audio.encode()])
    with av.open(str(tmp_path / "a.flac")) as container:
        assert container.streams.video
    assert opened(tmp_path / "a.flac").kind == "audio"


@pytest.mark.parametrize("rate", [8000, 32000, 44101, 192_000])
def test_a_tone_keeps_its_pitch_and_level_at_any_rate(rate):
    def tone(rate):
        return torch.sin(2 * torch.pi * 440 * torch.arange(rate, dtype=torch.float64) / rate).float()[None]

    assert (resample(tone(rate), rate, 32000) - tone(32000))[:, 100:-100].abs().max() < 2e-3


@pytest.mark.parametrize(
    ("rate", "new_rate", "samples"), [(441, 320, 9001), (80, 320, 1280), (320, 320, 2561), (50, 80, 1)]
)
def test_resampling_in_blocks_changes_no_sample(rate, new_rate, samples):
    sound = torch.randn(2, samples)
    blocks = list(resampled_blocks(sound.split(97, 1), rate, new_rate))
    assert torch.allclose(torch.cat(blocks, 1), resample(sound, rate, new_rate), rtol=0, atol=1e-6)
    assert all(block.shape[1] == 8 * new_rate for block in blocks[:-1])


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 6, 7, 8, 9, 16])
def test_any_number_of_channels_becomes_stereo(tmp_path, channels):
    samples = np.zeros((8000, channels), "<i2")
    samples[:, 0] = 16384
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((channels, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    sound = read_audio(tmp_path / "a.wav", 8000, 0.5)
    want = (0.5, 0.5) if channels == 1 else (0.5, 0) if channels <= 8 else (0.5 / channels,) * 2
    assert sound.shape == (2, 4000) and sound.mean(1).tolist() == pytest.approx(want, abs=1e-4)


def test_dialogue_in_the_centre_channel_is_kept(tmp_path):
    sound = media.tones(32000, 0.1, 6) * (np.arange(6) == 2)[:, None].astype(np.float32)
    mixed = read_audio(media.footage(tmp_path / "a.wav", sound=sound), 32000, 1)
    assert np.allclose(mixed, sound[2] * 0.5**0.5, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "canvas"),
    [((1920, 1080), (1344, 768)), ((21, 9), (1536, 672)), ((3024, 4032), (768, 1024)), ((5, 5), (768, 768))],
)
def test_the_canvas_has_the_images_shape(size, canvas):
    assert canvas_like(size, DEFAULTS.size, 32) == canvas


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile real.mkv\n"),
        ("list.mp4", "ffconcat version 1.0\nfile real.mkv\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_is_not_followed(tmp_path, name, text):
    media.footage(tmp_path / "real.mkv", numbered(24))
    media.footage(tmp_path / "real.ts", [media.pattern(32, 32)] * 24, codec="libx264", pixels="yuv420p")
    (path := tmp_path / name).write_text(text)
    with av.open(str(path)) as followed:
        assert followed.streams.video
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        opened(path)


def test_limits_are_held_from_the_header(tmp_path, monkeypatch):
    (path := tmp_path / "a.pbm").write_bytes(b"P4 16320 12240 ")
    assert opened(path).size == (16320, 12240)
    path.write_bytes(b"P4 20000 20000 ")
    with pytest.raises(InputError, match="20000x20000, over the limit of 250,000,000 pixels"):
        opened(path)
    with pytest.raises(InputError, match="over the limit of 3,600"):
        opened(media.footage(tmp_path / "a.mkv", numbered(2), times=[0, 3_700_000]))
    with pytest.raises(InputError, match="768,000 Hz"):
        opened(media.footage(tmp_path / "a.wav", sound=media.tones(8000, 1, 1), rate=1_000_000))
    monkeypatch.setattr(footage, "MAX_VIDEO_PIXELS", 63)
    with pytest.raises(InputError, match="8x8, over the limit"):
        opened(media.footage(tmp_path / "a.mkv", numbered(2)))


@pytest.mark.parametrize(("late", "first_picture"), [(0.5, 0), (0, 250)])
def test_audio_keeps_its_place_against_the_video(tmp_path, late, first_picture):
    click = np.zeros((1, 32000), np.float32)
    click[0, 9600] = 1
    frames, times = [media.pattern(32, 32)] * 2, [first_picture, 900]
    path = media.footage(tmp_path / "a.mkv", frames, times=times, sound=click, late=late)
    assert read_audio(path, 32000, 1)[0].argmax() == 9600 + 32000 * late - 32 * first_picture


def test_a_cmyk_image_with_an_rgb_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "a.tif", icc_profile=profile)
    assert read_image(tmp_path / "a.tif").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tiff"])
def test_a_huge_image_is_halved_in_strips_and_stays_upright(tmp_path, monkeypatch, name):
    stored = Image.linear_gradient("L").resize((96, 62)).convert("RGB")
    stored.getexif()[ExifTags.Base.Orientation] = 6
    stored.save(path := tmp_path / name, exif=stored.getexif().tobytes())
    whole = read_image(path)
    monkeypatch.setattr(images, "STRIP_PIXELS", 96 * 7)
    assert whole.size == (62, 96) and read_image(path).tobytes() == whole.tobytes()
    monkeypatch.setattr(images, "MAX_VIDEO_PIXELS", 96 * 62 - 1)
    assert np.abs(np.asarray(read_image(path, 1000), int) - whole.reduce(2)).max() <= 2 * (name == "a.jpg")
    assert read_image(path, 48 * 31 + 1).tobytes() == read_image(path).tobytes() == whole.tobytes()


def test_a_plan_checks_media_and_keeps_no_pixels(tmp_path, monkeypatch):
    video = media.footage(tmp_path / "a.mkv", [media.pattern(64, 32, n) for n in range(30)], fps=30)
    photo = media.picture(tmp_path / "a.jpg", 640, 480)
    inputs, asked = Inputs.opened(None, None, [video, photo]), ((64, 32), 22, replace(DEFAULTS, size=(64, 32)), 32)
    for item in inputs.items:
        assert inputs.outline(item, *asked).shape == inputs.frames(item, *asked).shape
    monkeypatch.setattr(Inputs, "frames", lambda *_: pytest.fail("a plan read the pixels"))
    pipeline, request = load(), Request(prompt="a fox", references=[video, photo], size="64x32", frames=22)
    pipeline.plan(request)
    photo.write_bytes(photo.read_bytes()[:-500])
    with pytest.raises(InputError, match="cannot read the image"):
        pipeline.plan(request)
