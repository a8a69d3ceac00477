"""A request's media as local files. Nothing is fetched, and no path outside the operator's folder is looked at."""

import base64
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.request import url2pathname

from ..engine.errors import InputError
from .body import Source

_WAYS = "upload the file as input_reference in a multipart request, or send it as a base64 data URI"


def local_file(source: Source, target: Path, media_folder: Path | None) -> Path:
    """`target` is where it goes if it came with the request. `media_folder` is resolved."""
    if not isinstance(source, str):
        with target.open("wb") as file:
            shutil.copyfileobj(source.file, file)
        return target
    if source[:5].lower() == "data:":
        target.write_bytes(_decoded(source))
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


def _decoded(uri: str) -> bytes:
    head, _, data = uri.partition(",")
    with suppress(ValueError):
        if head.lower().endswith(";base64"):
            return base64.b64decode("".join(data.split()), validate=True)
    raise InputError("a data URI is not valid; write data:TYPE;base64,DATA with the whole file in base64")
