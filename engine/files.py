"""Users' paths, JSON files, and atomic writes, after which a file is whole or as it was before."""

import hashlib
import json
import os
import platform
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import InputError, RunError, brief

PathLike = str | os.PathLike[str]
ABANDONED_SECONDS = 24 * 3600  # the age at which a workspace is cleared if its process cannot be looked up


def user_path(path: PathLike) -> Path:
    """Expand ~ in a path that a user typed, and refuse one that the system cannot look up."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for a name such as ~clip.mp4)
    try:
        expanded.exists()
    except OSError as error:
        raise InputError(f"cannot use the path {expanded} ({brief(error)}); choose another") from error
    return expanded


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({brief(error)}); restore it, or download it again") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; restore it, or download it again")
    return content


def json_text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json_text(content))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name. The file made there replaces `path`, with its permissions, if the block succeeds."""
    path = path.resolve()  # a link is written through
    with staged(path) as partial:
        yield partial
        copy_permissions(path, partial)
        partial.replace(path)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a name in a new workspace beside `path`. An OSError in the block is reported as a failure to write it."""
    clear_abandoned(path.parent)
    try:
        with workspace(path.parent) as own:
            yield own / "new"
    except PermissionError as error:
        advice = "close any program that has it open, and check its permissions"
        raise RunError(f"writing {path} failed ({brief(error)}); {advice}") from error
    except OSError as error:
        raise RunError(f"writing {path} failed ({brief(error)}); check the folder and its free space") from error


@contextmanager
def workspace(folder: Path, name: str | None = None) -> Iterator[Path]:
    """Yield a hidden, private folder for unfinished files. A `name` that is in use raises FileExistsError."""
    own = folder / f".h3gen-{name or secrets.token_hex(8)}.partial"
    own.mkdir(0o777 if os.name == "nt" else 0o700)  # on Windows, files would keep that restriction when they move out
    try:
        (own / f"{_machine()}-{os.getpid()}").touch()
        yield own
    finally:
        shutil.rmtree(own, ignore_errors=True)


def clear_abandoned(folder: Path) -> None:
    """Delete the workspaces that killed processes left in `folder`."""
    for entry in folder.glob(".h3gen-*.partial"):
        with suppress(OSError, ValueError):  # it is another user's, or has just been finished
            if not _is_abandoned(entry):
                continue
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def _is_abandoned(entry: Path) -> bool:
    """Tell whether a workspace's process has ended. Another machine's workspace is judged by its age."""
    import psutil

    if owner := next(entry.glob(f"{_machine()}-*"), None):
        return not psutil.pid_exists(int(owner.name.partition("-")[2]))
    return time.time() - entry.stat().st_mtime > ABANDONED_SECONDS


def _machine() -> str:
    """Name the set of processes whose ids this one can look up. Containers may share a host's name and its disk."""
    namespace = Path("/proc/self/ns/pid")
    return hashlib.sha256(repr((platform.node(), namespace.resolve().name)).encode()).hexdigest()[:16]


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, mode and access list of `old`, if that exists and as far as the system allows."""
    if not old.exists():
        return
    for entry in new.iterdir() if new.is_dir() else ():
        copy_permissions(old / entry.name, entry)
    then, now = old.stat(), new.stat()
    with suppress(OSError):  # FAT and some network drives have no permissions
        shutil.copystat(old, new)
    with suppress(OSError):
        os.utime(new, ns=(now.st_atime_ns, now.st_mtime_ns))  # copystat copies the dates too
    if hasattr(os, "chown"):
        with suppress(OSError):  # any member may set the group, and only root the owner
            os.chown(new, -1, then.st_gid)
            os.chown(new, then.st_uid, -1)


def fingerprint(files: Iterable[Path]) -> str:
    """Describe files by path, size and date: a text that changes when they do, made without reading them."""
    return repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def cache_folder() -> Path:
    """Return H3GEN_CACHE, or else `h3gen` in the user's cache folder."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("H3GEN_CACHE") or shared / "h3gen")
