"""Still images, through Pillow: upright, 8-bit RGB, and laid over white."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from ...engine.errors import InputError, brief
from .files import MAX_IMAGE_PIXELS, Media, require_pixels

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM")
MOVING_FORMATS = ("GIF", "PNG")  # those whose animations also open as videos
_READING = threading.RLock()  # Pillow's limit is one for all threads, and the server reads on several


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
            if several and not still and image.format in MOVING_FORMATS:
                return None
            width, height = image.size
            # Pillow turns a TIFF itself.
            if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
                width, height = height, width
            notice = f"{path} holds several frames; only the first is used" if several else None
            return Media(path, "image", (width, height), notice=notice)


def read_image(path: Path) -> Image.Image:
    # Given a path, Pillow maps an uncompressed TIFF into memory and gets its turned rows wrong.
    with reading(path), path.open("rb") as file, Image.open(file, formats=FORMATS) as stored:
        image = ImageOps.exif_transpose(stored)
        profile = image.info.get("icc_profile") or b""
        if image.mode == "CMYK" and profile[16:20] == b"CMYK":  # some editors leave the RGB original's in place
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Under our limit on pixels, since Pillow's own refuses a large photo, and without its remarks on metadata."""
    with _READING, warnings.catch_warnings(action="ignore", category=UserWarning):
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Pillow's readers raise all kinds
            raise InputError(f"cannot read the image {path} ({brief(error)}); copy or save it again") from error
        finally:
            Image.MAX_IMAGE_PIXELS = usual
