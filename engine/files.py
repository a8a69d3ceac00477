"""Reading JSON, and writing so that a file that exists is whole."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import InputError, RunError, brief

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """A path as a user typed it, with ~ expanded. One that the system cannot look up is refused."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for a name such as ~clip.mp4)
    try:
        expanded.exists()
    except OSError as error:
        raise InputError(f"cannot use the path {expanded} ({brief(error)}); choose another") from error
    return expanded


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({brief(error)}); restore it, or download it again") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; restore it, or download it again")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`. The file or folder made there replaces `path` if the block succeeds."""
    path = path.resolve()  # a link is written through
    partial = path.with_name(f".h3gen-{secrets.token_hex(4)}.partial")
    try:
        yield partial
        if partial.is_dir() and path.is_dir():
            shutil.copymode(path, partial)
            shutil.rmtree(path)
        partial.replace(path)
    except OSError as error:
        raise RunError(f"writing {path} failed ({brief(error)}); check the folder and its free space") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with suppress(OSError):
            partial.unlink()


def fingerprint(files: Iterable[Path]) -> str:
    """Changes when the files do, without reading them."""
    return repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("H3GEN_CACHE") or shared / "h3gen")
