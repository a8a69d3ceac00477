"""Still images, through Pillow: upright, 8-bit RGB, and laid over white."""

import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from ...engine.errors import InputError, brief
from .files import MAX_IMAGE_PIXELS, MAX_VIDEO_PIXELS, Media, require_pixels

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM")
MOVING_FORMATS = ("GIF", "PNG")  # those whose animations also open as videos
STRIP_PIXELS = 2**22  # converted at a time, since each step of a conversion makes a copy


class ImageHeader(NamedTuple):
    format: str
    size: tuple[int, int]  # as stored
    multi_scan: bool  # a JPEG whose decoder holds every coefficient, even to give a smaller picture
    moving: bool  # as a reference, it is read as a video


def read_header(path: Path) -> ImageHeader | None:
    """None if the file is no image. Nothing is decoded, whereas finding a PNG's rotation decodes it."""
    with reading(path):
        try:
            with Image.open(path, formats=FORMATS) as image:
                multi_scan = isinstance(image, JpegImageFile) and _has_several_scans(path)
                return ImageHeader(str(image.format), image.size, multi_scan, _moves(image))
        except UnidentifiedImageError:
            return None


def _has_several_scans(path: Path) -> bool:
    """Whether a JPEG is progressive, or its first scan lacks some of its channels."""
    with path.open("rb") as file:
        image = JpegImageFile(file)  # this reads up to the end of the first scan's header
        length = 6 + 2 * len(image.getbands())  # of that header, if it lists every channel
        file.seek(-length - 2, io.SEEK_CUR)
        return "progressive" in image.info or file.read(4) != b"\xff\xda" + length.to_bytes(2)


def probe_image(path: Path, *, still: bool) -> Media | None:
    """None if it is no image, or is an animation that need not be taken as a `still`."""
    with reading(path):
        try:
            image = Image.open(path, formats=FORMATS)
        except UnidentifiedImageError:
            return None
        with image:
            require_pixels(path, image.size, MAX_IMAGE_PIXELS)
            several = getattr(image, "is_animated", False) and image.format != "MPO"  # a phone's JPEG, with extras
            if not still and _moves(image):
                return None
            width, height = image.size
            # Pillow turns a TIFF itself.
            if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
                width, height = height, width
            notice = f"{path} holds several frames; only the first is used" if several else None
            return Media(path, "image", (width, height), notice=notice)


def _moves(image: Image.Image) -> bool:
    return image.format in MOVING_FORMATS and getattr(image, "is_animated", False)


def check_image(path: Path) -> None:
    """Refuse what `read_image` would, such as a file that is cut off, and keep no pixels."""
    with _opened(path) as stored:
        stored.draft(None, (1, 1))
        _rgb(stored.crop((0, 0, 1, 1)))


def read_image(path: Path, needed_pixels: float = math.inf) -> Image.Image:
    """To save memory, a huge image comes at half its width and height, if that leaves it `needed_pixels`."""
    with _opened(path) as stored:
        halved_above = max(MAX_VIDEO_PIXELS, 4 * needed_pixels)
        if stored.width * stored.height > halved_above:
            stored.draft(None, (max(stored.width // 2, 1), max(stored.height // 2, 1)))  # a JPEG decodes at that size
        stored.load()
        width, height = stored.size
        factor, rows = 2 if width * height > halved_above else 1, 2 * max(STRIP_PIXELS // (2 * width), 1)
        image = Image.new("RGB", (-(-width // factor), -(-height // factor)))
        for top in range(0, height, rows):
            strip = _rgb(stored.crop((0, top, width, min(top + rows, height))))
            image.paste(strip.reduce(factor), (0, top // factor))
        image.getexif()[ExifTags.Base.Orientation] = stored.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(image, in_place=True)
    return image


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory and gets its turned rows wrong.
    with reading(path), path.open("rb") as file, closing(Image.open(file, formats=FORMATS)) as stored:
        require_pixels(path, stored.size, MAX_IMAGE_PIXELS)
        yield stored


def _rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile") or b""
    if image.mode == "CMYK" and profile[16:20] == b"CMYK":  # some editors leave the RGB original's in place
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    elif image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image)
        grey = np.nan_to_num(values * np.float32(255 if image.mode == "F" else 1 / 257))
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    return over_white(image)


def over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class _PillowSettings:
    """Pillow's limit and the warning filters belong to the process: they are set while any thread reads."""

    def __init__(self) -> None:
        self._lock, self._readers, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", category=UserWarning, module="PIL")
                self._undo.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
                Image.MAX_IMAGE_PIXELS = None
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._undo.close()


_SETTINGS = _PillowSettings()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Under our limit on pixels, since Pillow's own refuses a large photo, and without its remarks on metadata."""
    with _SETTINGS:
        try:
            yield
        except InputError:
            raise
        except MemoryError as error:
            raise InputError(f"there is not enough free memory to read the image {path}; scale it down") from error
        except Exception as error:  # Pillow's readers raise all kinds
            raise InputError(f"cannot read the image {path} ({brief(error)}); copy or save it again") from error
