"""Where a run's files go, checked before any work is done. Imports no torch."""

import itertools
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...engine.errors import InputError, brief
from ...engine.files import PathLike, user_path

FILE_KINDS = (".mp4", ".mkv", ".gif", ".npy")
SILENT_KINDS = (".gif", ".npy")
FOLDER = "folder"


@dataclass(frozen=True)
class Destination:
    path: Path
    kind: str  # one of FILE_KINDS, or FOLDER

    @classmethod
    def checked(cls, output: PathLike) -> "Destination":
        text = os.fspath(output)
        path = user_path(text)
        if _is_nameless(path):
            raise InputError(f"the output {text!r} has no name; give one such as clip.mp4")
        kind = path.suffix.lower()
        if not kind or text.endswith(("/", os.sep)) or (kind not in FILE_KINDS and path.is_dir()):
            kind = FOLDER
        elif kind not in FILE_KINDS:
            raise InputError(f"cannot write {kind} files; use {', '.join(FILE_KINDS)} or a folder name for PNGs")
        destination = cls(path, kind)
        if kind != FOLDER:
            require_writable(path)
        require_writable(destination.record)
        if kind != FOLDER:
            return destination
        if path.exists() and (path.resolve() == Path.cwd() or not _holds_only_our_frames(path)):
            raise InputError(f"{path} exists and cannot be replaced by this clip's frames; name a new folder")
        if destination.record.exists() and b'"stages"' not in destination.record.read_bytes():
            raise InputError(f"{destination.record} exists and the run record would replace it; name another folder")
        return destination

    @property
    def record(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    @property
    def as_flag(self) -> str:
        """What `-o` takes for it, in any working folder. Without the slash, a folder's name may read as a file's."""
        return f"{self.path.absolute()}/" if self.kind == FOLDER else str(self.path.absolute())

    @property
    def holds_sound(self) -> bool:
        return self.kind not in SILENT_KINDS

    def require_fit(self, width: int, height: int) -> None:
        if self.kind == ".mp4" and (width % 2 or height % 2):
            raise InputError(f"an MP4 needs even sides, not {width}x{height}; change --size, or write .mkv")


@dataclass(frozen=True)
class Outputs:
    clip: Destination | None
    latents: Path | None
    preview: Destination | None

    @classmethod
    def checked(
        cls,
        clip: PathLike | None,
        latents: PathLike | None = None,
        preview: PathLike | None = None,
        *,
        inputs: Iterable[PathLike] = (),
    ) -> "Outputs":
        """No output may replace another, or one of `inputs`."""
        if preview is not None and Path(preview).suffix.lower() != ".gif":
            raise InputError(f"--preview {os.fspath(preview)!r} must name a .gif file")
        outputs = cls(
            None if clip is None else Destination.checked(clip),
            None if latents is None else user_path(latents),
            None if preview is None else Destination.checked(preview),
        )
        if outputs.latents:
            require_writable(outputs.latents)
        paths = outputs.paths
        for inner, outer in itertools.permutations(paths, 2):
            if inner.resolve().is_relative_to(outer.resolve()):
                raise InputError(f"{inner} would be overwritten by another of this run's outputs; rename it")
        if clashes := {path.resolve() for path in paths} & {user_path(path).resolve() for path in inputs}:
            raise InputError(f"{min(clashes)} is an input of this run and would be overwritten; name another output")
        return outputs

    @property
    def paths(self) -> list[Path]:
        paths = [self.clip.path, self.clip.record] if self.clip else []
        return paths + [path for path in (self.latents, self.preview and self.preview.path) if path]


def require_writable(path: Path) -> None:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device; choose another name")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}; create it, or choose another")
        with tempfile.TemporaryDirectory(dir=path.parent) as trial:
            (Path(trial) / path.name).touch()
    except (OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"cannot write {path} ({brief(error)}); choose another name or folder") from error


def unused_name(folder: Path, stem: str, suffix: str) -> Path:
    """The first of stem, stem-2, ... that neither a file nor a run record has."""
    names: Iterator[str] = (f"{stem}{f'-{n}' * (n > 1)}{suffix}" for n in itertools.count(1))
    return next(folder / name for name in names if not any((folder / (name + end)).exists() for end in ("", ".json")))


def default_output() -> Path:
    return unused_name(Path(), time.strftime("h3gen-%Y%m%d-%H%M%S"), ".mp4")


def tagged(name: str, tag: object) -> str:
    """clip.mp4 as clip-TAG.mp4. What is no name stays as it is, to be refused as the user typed it."""
    if _is_nameless(Path(name)):
        return name
    if name.endswith(("/", os.sep)):
        return f"{Path(name)}-{tag}/"
    return str(Path(name).with_stem(f"{Path(name).stem}-{tag}"))


def _is_nameless(path: Path) -> bool:
    return path.name.lower() in ("", "..", "-", *FILE_KINDS)


def _holds_only_our_frames(folder: Path) -> bool:
    ours = re.compile(r"h3gen-\d{5}\.png|h3gen-sound\.wav")
    return folder.is_dir() and all(entry.is_file() and ours.fullmatch(entry.name) for entry in folder.iterdir())
