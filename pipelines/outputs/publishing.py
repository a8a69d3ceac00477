"""A finished clip and its run record take their names together, so that neither lies beside another run's."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...engine.errors import InputError, RunError, brief
from ...engine.files import clear_abandoned, copy_permissions, json_text, staged, workspace
from .destination import FOLDER, Destination, is_record, unused_name

MAX_WAIT_SECONDS = 10  # for another process to finish with a clip's name


@contextmanager
def publishing(destination: Destination, record: Callable[[], dict[str, Any]]) -> Iterator[Path]:
    """Yield a temporary name for the clip. If the block succeeds, the clip and `record()` replace the earlier pair."""
    target = Destination(destination.path.resolve(), destination.kind)  # a link is written through
    with ExitStack() as stack:
        clip = stack.enter_context(staged(target.path))
        yield clip
        copy_permissions(target.path, clip)
        text, paths = json_text(record()), [destination.record]
        if is_record(target.record):  # the clip that a link points to has a record of its own
            paths.append(target.record)
        records = {path: stack.enter_context(staged(path)) for path in dict.fromkeys(map(Path.resolve, paths))}
        for path, new in records.items():
            new.write_text(text)
            copy_permissions(path if path.exists() or clip.is_dir() else target.path, new)  # as private as its clip
        stack.enter_context(exclusively(target.path))
        try:
            destination.require_replaceable()  # again, since the run may have taken an hour
            _replace(target, clip, records)
        except (InputError, PermissionError) as error:
            if not clip.exists():
                raise
            spare = _keep_beside(target, clip, next(iter(records.values())))
            cause = str(error).rpartition("; ")[0]
            if isinstance(error, PermissionError):
                cause = f"{destination.path} cannot be replaced ({brief(error)}); another program may have it open"
            raise RunError(f"{cause}; the new clip is kept as {spare}") from error


@contextmanager
def exclusively(clip: Path) -> Iterator[None]:
    """Make other processes wait before they change this clip or its record."""
    name, deadline = hashlib.sha256(os.fsencode(clip.name)).hexdigest()[:16], time.monotonic() + MAX_WAIT_SECONDS
    with ExitStack() as held:
        while time.monotonic() < deadline:  # a holder that was killed on another machine never lets go
            with suppress(FileExistsError):
                held.enter_context(workspace(clip.parent, name))
                break
            time.sleep(0.02)
            clear_abandoned(clip.parent)
        yield


def _replace(target: Destination, clip: Path, records: dict[Path, Path]) -> None:
    """The earlier record leaves first and the new one comes last, so a kill leaves at worst a clip without one."""
    leaving = records | {target.path: clip} if target.kind == FOLDER else records  # no rename replaces a folder
    try:
        for path, new in leaving.items():
            if path.exists():
                path.replace(new.with_name("old"))
        clip.replace(target.path)
    finally:
        winner = "old" if clip.exists() else "new"
        for path, new in reversed(leaving.items()):
            if new.with_name(winner).exists():
                new.with_name(winner).replace(path)


def _keep_beside(target: Destination, clip: Path, record: Path) -> Path:
    path = target.path
    stem, suffix = (path.name, "") if target.kind == FOLDER else (path.stem, path.suffix)
    spare = Destination(unused_name(path.parent, f"{stem}-new", suffix), target.kind)
    clip.replace(spare.path)
    record.replace(spare.record)
    return spare.path
