"""Many jobs on one model: all checked first, the finished ones skipped, and the prompts encoded together."""

import hashlib
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..engine.errors import InputError, explained
from ..engine.files import fingerprint, read_json, user_path, write_json
from .outputs.destination import Destination, Outputs
from .request import Request, asked_loras
from .takes import Record, Take, Turn, run_turns

if TYPE_CHECKING:
    from ..engine.record import Progress
    from .runner import Runner

MAX_MEDIA_TOGETHER = 16  # files whose decoded pixels are in host memory at once, while prompts are encoded


class Job(NamedTuple):
    name: str  # in messages; no two are the same
    take: Take


class Listener(Protocol):
    """Each job is `skipped`, `made` or `failed`. The last two may be called on the writing thread."""

    def watching(self, what: str) -> AbstractContextManager["Progress"]: ...
    def skipped(self, job: Job) -> None: ...
    def made(self, job: Job, record: Record) -> None: ...
    def failed(self, name: str, message: str) -> None: ...
    def warn(self, message: str) -> None: ...


def run_batch(runner: "Runner", jobs: Sequence[Job], listener: Listener) -> None:
    """Jobs share nothing but the text cache, so several processes may each run a part of one list."""
    groups: dict[Hashable, list[Job]] = {}  # so that each set of weights loads once
    identities: dict[str, str] = {}
    for job in jobs:
        try:
            outputs, planned = checked(runner, job.take)
            identity = identities[job.name] = _identity(runner, job.take, planned)
            if outputs.clip and _is_finished(job.take, outputs.clip, identity):
                listener.skipped(job)
            else:
                groups.setdefault(_weights_for(job.take.request), []).append(job)
        except Exception as error:
            listener.failed(job.name, explained(error))
    due = [job for group in groups.values() for job in group]
    for together in _encoder_passes(due):
        if len(together) > 1:
            _encode_together(runner, together, listener)

    def made(job: Job, record: Record) -> None:
        _mark_finished(job.take, identities[job.name], record)
        listener.made(job, record)

    run_jobs(runner, due, listener, made)


def run_jobs(runner: "Runner", jobs: Sequence[Job], listener: Listener, made: Callable[[Job, Record], None]) -> None:
    def turns() -> Generator[Turn, None, None]:
        for number, job in enumerate(jobs, 1):
            with listener.watching(f"{job.name}: making {job.take.output} ({number} of {len(jobs)})") as progress:
                yield Turn(job.take, progress, partial(made, job), partial(listener.failed, job.name))

    with closing(turns()) as each:
        run_turns(runner, each)


def checked(runner: "Runner", take: Take) -> tuple[Outputs, Record]:
    """Refuse what `generate` would refuse."""
    outputs = Outputs.checked(take.output, take.save_latents, take.preview, inputs=runner.input_files(take.request))
    return outputs, runner.check(take.request, outputs.clip, preview=bool(outputs.preview))


def _weights_for(request: Request) -> Hashable:
    """References choose between H3's two transformers, and the recipe between LTX-2's."""
    return tuple(asked_loras(request)), str(request.distilled_lora), bool(request.references), request.recipe


def _encoder_passes(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    together: list[Job] = []
    media = 0
    for job in jobs:
        request = job.take.request
        own = len(request.references) + bool(request.first_frame) + bool(request.last_frame)
        if media + own > MAX_MEDIA_TOGETHER:
            yield together
            together, media = [], 0
        together.append(job)
        media += own
    yield together


def _encode_together(runner: "Runner", jobs: Sequence[Job], listener: Listener) -> None:
    try:
        with listener.watching(f"encoding the prompts of {len(jobs)} jobs") as progress:
            runner.encode_ahead([job.take.request for job in jobs], progress)
    except Exception as error:  # the job that is at fault will fail by itself
        listener.warn(f"encoding the prompts together failed ({explained(error)}), so each job encodes its own")


def _identity(runner: "Runner", take: Take, planned: Record) -> str:
    """Of all that decides the job's files. A random seed counts as asked for, not as drawn."""
    seed = None if take.request.seed == -1 else take.request.seed
    settings = sorted((planned["request"] | {"seed": seed, "max_vram": None}).items())
    files = sorted(filter(Path.is_file, map(user_path, runner.input_files(take.request))))
    return hashlib.sha256(repr((settings, fingerprint(files))).encode()).hexdigest()


def _receipt(take: Take, identity: str) -> dict[str, str]:
    written = hashlib.sha256()
    for path in map(user_path, filter(None, [take.output, take.save_latents])):
        for name in sorted(path.iterdir()) if path.is_dir() else [path]:
            with name.open("rb") as file:
                written.update(hashlib.file_digest(file, "sha256").digest())
    return {"job": identity, "files": written.hexdigest()}


def _mark_finished(take: Take, identity: str, record: Record) -> None:
    """The last thing that a job writes, so a kill at any earlier moment leaves it unfinished."""
    write_json(Destination.checked(take.output).record, record | {"batch": _receipt(take, identity)})


def _is_finished(take: Take, clip: Destination, identity: str) -> bool:
    try:
        return bool(read_json(clip.record).get("batch") == _receipt(take, identity))
    except (InputError, OSError):
        return False
