"""A request's media as local files. Nothing is fetched, and no path outside the operator's folder is looked at."""

import base64
import math
import os
import re
import shutil
import string
from contextlib import suppress
from pathlib import Path
from urllib.request import url2pathname

from ..engine.errors import InputError
from ..pipelines.media.files import MAX_IMAGE_PIXELS, MAX_VIDEO_PIXELS, require_pixels
from ..pipelines.media.footage import probe_footage
from ..pipelines.media.images import read_header
from ..pipelines.media.inputs import MAX_KEYFRAME_ASPECT
from .body import Source
from .stored import private_file

_WAYS = "upload the file as input_reference in a multipart request, or send it as a base64 data URI"
# Each limit keeps one file's decoding under 1 GB. A plain JPEG is decoded at a smaller size, whereas WebP, AVIF and
# JPEG 2000 take 19 to 25 bytes a pixel, and a video's decoder holds many frames.
MAX_PIXELS = {"JPEG": MAX_IMAGE_PIXELS, "PNG": MAX_VIDEO_PIXELS, "multi-scan JPEG": MAX_VIDEO_PIXELS}
MAX_OTHER_PIXELS = 36_000_000  # 8K video has 33 to 35 million


def local_file(source: Source, target: Path, media_folder: Path | None) -> Path:
    """`target` is where it goes if it came with the request. `media_folder` is resolved."""
    if not isinstance(source, str):
        with private_file(target) as file:
            shutil.copyfileobj(source.file, file)
        return target
    if source[:5].lower() == "data:":
        with private_file(target) as file:
            file.write(_decoded(source))
        return target
    if source[:7].lower() == "file://":
        source = url2pathname(source[7:])
    elif re.match(r"[A-Za-z][\w+.-]{1,30}://", source):
        raise InputError(f"this server fetches no URL; {_WAYS}")
    if media_folder is None:
        raise InputError(f"this server reads no path, since it has no --media-folder; {_WAYS}")
    with suppress(OSError, ValueError, RuntimeError):  # too long, a null byte, a loop of links
        path = Path(os.path.normpath(media_folder / source))
        if path.is_relative_to(media_folder) and path.resolve().is_relative_to(media_folder) and path.is_file():
            return path.resolve()
    raise InputError(f"the server's media folder has no file {source[:200]!r}; name one inside it, or {_WAYS}")


def still_pixels(path: Path) -> float:
    """The pixels that checking the file will decode, from its header. For footage, that is infinity."""
    if (header := read_header(path)) is None:
        return math.inf
    kind = "multi-scan JPEG" if header.multi_scan else header.format.replace("MPO", "JPEG")
    if math.prod(header.size) > (most := MAX_PIXELS.get(kind, MAX_OTHER_PIXELS)):
        size, other = "{}x{}".format(*header.size), ", or send a baseline JPEG" if kind != "JPEG" else ""
        raise InputError(f"{path} is {size}, over the limit of {most:,} pixels for {kind}; scale it down{other}")
    if max(header.size) > MAX_KEYFRAME_ASPECT * min(header.size):  # each row of a sliver costs more than its pixels
        raise InputError("{} is {}x{}, which is too narrow; crop it".format(path, *header.size))
    return math.inf if header.moving else math.prod(header.size)


def require_decodable(path: Path) -> None:
    """Hold footage to the server's limit. This decodes its first frame."""
    if still_pixels(path) == math.inf:
        require_pixels(path, probe_footage(path).size, MAX_OTHER_PIXELS)


def _decoded(uri: str) -> bytes:
    head, _, data = uri.partition(",")
    with suppress(ValueError):
        if head.lower().endswith(";base64"):
            return base64.b64decode(data.encode("ascii").translate(None, string.whitespace.encode()), validate=True)
    raise InputError("a data URI is not valid; write data:TYPE;base64,DATA with the whole file in base64")
