"""One job and its folder, which holds all that is needed to run it after a restart, or to remove every trace of it.

job.json        the video object of the API
request.json    what is to run, on which model, and how often a server died while running it
cached.jsonl    the entries that the job added to the caches
input-N         an upload
clip-N.mp4      a variant, with its run record
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from ..engine.errors import InputError, brief
from ..engine.files import PathLike, atomic, clear_abandoned, read_json
from ..engine.tensor_cache import remove_entry
from ..pipelines.outputs.result import rescued_elsewhere
from ..pipelines.request import Request

_SAVED_STATUSES = ("queued", "completed", "failed")


@dataclass(eq=False)
class StoredJob:
    """A job of the server, and its files."""

    folder: Path
    video: dict[str, Any]  # as the API shows it; replaced as a whole, so that readers need no lock
    requests: list[Request] = field(default_factory=list)  # one for each variant
    loading: dict[str, Any] = field(default_factory=dict)  # the options of `load` on the server that admitted it
    starts: int = 0  # that no orderly stop of the server has taken back
    ended: Future[None] = field(default_factory=Future)
    open_takes: int = 0  # that may still write into the folder

    def __post_init__(self) -> None:
        self.ended.set_running_or_notify_cancel()  # so that a waiter who leaves does not cancel it

    @classmethod
    def queued(cls, folder: Path, request: Request, fields: dict[str, Any]) -> Self:
        """Make a new job. `request` is its first variant's, with the seed drawn. `fields` go into its video."""
        state = {"status": "queued", "progress": 0, "created_at": int(time.time()), "completed_at": None, "error": None}
        return cls(folder, {"id": folder.name, "object": "video", **state, **fields}, _variants(request, fields["n"]))

    @classmethod
    def restored(cls, folder: Path) -> Self:
        """Read a job as it was last saved. Damaged files raise an InputError."""
        try:
            job = cls(folder, read_json(folder / "job.json"))
            if job.video["id"] != folder.name or job.video["status"] not in _SAVED_STATUSES:
                raise ValueError("job.json is not this job's")
            if job.video["status"] == "queued":
                stored = read_json(folder / "request.json")
                request = Request(**stored["request"])
                job.requests = _variants(replace(request, **_moved(request, folder.joinpath)), job.video["n"])
                job.loading, job.starts = dict(stored["loading"]), int(stored["starts"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(brief(error)) from error
        return job

    def clip(self, variant: int) -> Path:
        return self.folder / f"clip-{variant}.mp4"

    def record(self, variant: int) -> Path:
        return self.clip(variant).with_suffix(".mp4.json")

    def has_made(self, variant: int) -> bool:
        return self.clip(variant).is_file() and self.record(variant).is_file()

    def save(self) -> None:
        _write_privately(self.folder / "job.json", self.video)

    def save_request(self) -> None:
        """Save what is to run. Uploads are named relative to the job's folder, which may be moved."""
        first = self.requests[0]
        media = _moved(first, lambda file: Path(file).name if Path(file).parent == self.folder else file)
        stored = {"request": asdict(first) | media, "loading": self.loading, "starts": self.starts}
        _write_privately(self.folder / "request.json", stored)

    def note_cached(self, entry: Path) -> None:
        """Note a cache entry that the job has added, for `erase` to remove."""
        with (self.folder / "cached.jsonl").open("a") as file:
            file.write(f"\n{json.dumps(str(entry.absolute()))}")  # on a line of its own, even after a cut-off one

    def erase(self) -> None:
        """Remove the folder, and what the job left in the caches and in the temporary folder."""
        with suppress(OSError):
            for line in (self.folder / "cached.jsonl").read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    remove_entry(entry := Path(json.loads(line)))
                    clear_abandoned(entry.parent)  # the server may have been killed while it wrote the entry
        for file in rescued_elsewhere(self.folder):
            with suppress(OSError):
                file.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)


def _variants(request: Request, count: int) -> list[Request]:
    return [replace(request, seed=(request.seed or 0) + n) for n in range(count)]


def _moved(request: Request, move: Callable[[PathLike], PathLike]) -> dict[str, Any]:
    """The request's media under other names, by field."""
    first, last = (file and move(file) for file in (request.first_frame, request.last_frame))
    return {"first_frame": first, "last_frame": last, "references": list(map(move, request.references))}


def _write_privately(path: Path, content: dict[str, Any]) -> None:
    with private_file(path) as file:
        file.write(json.dumps(content, indent=2, default=os.fspath).encode())


@contextmanager
def private_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that only its owner can read. It takes its name once it is whole and on the disk."""
    with atomic(path) as partial:
        partial.touch(0o600)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
