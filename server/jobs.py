"""The jobs and their queue. Each has a folder, whose job.json says how it ended."""

import re
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from fastapi import HTTPException

from ..engine.errors import InputError, RunError
from ..engine.files import read_json, write_json
from ..pipelines.request import Request
from ..pipelines.takes import Take, Turn

ID = re.compile(r"video_[0-9a-f]{32}")  # the time, so that ids sort by age, then a random part
STOPPED = {"code": "server_stopped", "message": "the server stopped before this job finished; submit it again"}
_SHARES = {"denoise": (5, 90), "decode": (90, 99)}  # of a clip's progress, in percent


class Abandoned(RunError):
    """Ends the take of a job that is deleted, or has failed in another take."""


@dataclass(eq=False)
class Job:
    folder: Path
    video: dict[str, Any]  # as the API shows it; replaced as a whole, so that readers need no lock
    requests: list[Request] = field(default_factory=list)
    ended: Future[None] = field(default_factory=Future)
    open_takes: int = 0  # that may still write into the folder

    @classmethod
    def queued(cls, folder: Path, requests: list[Request], facts: dict[str, Any]) -> Self:
        state = {"status": "queued", "progress": 0, "created_at": int(time.time()), "completed_at": None, "error": None}
        return cls(folder, {"id": folder.name, "object": "video", **state, **facts}, requests)

    def clip(self, variant: int) -> Path:
        return self.folder / f"clip-{variant}.mp4"

    def save(self, **changes: object) -> None:
        write_json(self.folder / "job.json", self.video | changes)


class Jobs:
    def __init__(self, folder: Path, most_waiting: int, log: Callable[[str], None]) -> None:
        self._folder, self._most_waiting, self._log = folder, most_waiting, log
        self._changed = threading.Condition()
        self._jobs: dict[str, Job] = {}
        self._waiting: deque[Job] = deque()
        self._closed = False
        for own in folder.iterdir():
            if ID.fullmatch(own.name):
                self._restore(own)

    def counts(self) -> dict[str, int]:
        with self._changed:
            running = sum(job.open_takes > 0 for job in self._jobs.values())
            return {"queued": len(self._waiting), "in_progress": running}

    def require_room(self) -> None:
        if self._closed:
            raise HTTPException(503, "the server is stopping")
        if len(self._waiting) >= self._most_waiting:
            message = f"the queue is full, at its limit of {self._most_waiting} jobs; try again when one has finished"
            raise HTTPException(429, message, {"Retry-After": "5"})

    def add(self, admit: Callable[[Path], Job]) -> Job:
        """`admit` is given the job's folder, which stays only if the job queues."""
        with _new_folder(self._folder / f"video_{time.time_ns():016x}{secrets.token_hex(8)}") as folder:
            job = admit(folder)
            with self._changed:
                self.require_room()
                job.save(status="failed", error=STOPPED)  # what a restart finds unless the job ends
                job.ended.set_running_or_notify_cancel()  # so that a waiter who leaves does not cancel it
                self._jobs[folder.name] = job
                self._waiting.append(job)
                self._changed.notify()
        return job

    def get(self, video_id: str) -> Job:
        if job := self._jobs.get(video_id):
            return job
        raise HTTPException(404, f"there is no video {video_id[:80]!r}; GET /v1/videos lists them")

    def videos(self) -> list[dict[str, Any]]:
        """Oldest first."""
        with self._changed:
            return [self._jobs[video_id].video for video_id in sorted(self._jobs)]

    def delete(self, video_id: str) -> None:
        with self._changed:
            job = self.get(video_id)
            (job.folder / "job.json").unlink(missing_ok=True)
            del self._jobs[video_id]
            if job in self._waiting:
                self._waiting.remove(job)
            if not job.ended.done():
                job.ended.set_result(None)
            self._clear_if_deleted(job)

    def turns(self) -> Iterator[Turn]:
        """For ever."""
        while True:
            with self._changed:
                while not self._waiting:
                    self._changed.wait(1)  # Windows would hold Ctrl-C back for as long as this waits
                job = self._waiting.popleft()
                job.video, job.open_takes = job.video | {"status": "in_progress"}, len(job.requests)
            for variant, request in enumerate(job.requests):
                report, ended = partial(self._report, job, variant), partial(self._take_ended, job)
                yield Turn(Take(request, job.clip(variant)), report, partial(self._made, job), ended)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in self._jobs.values():
                self._end(job, status="failed", error=STOPPED)

    def _report(self, job: Job, variant: int, stage: str, done: int, total: int) -> None:
        with self._changed:
            if job.ended.done():
                raise Abandoned("the job has ended")
            start, stop = _SHARES.get(stage, (0, 0))
            percent = (100 * variant + start + (stop - start) * done // total) // len(job.requests)
            job.video = job.video | {"progress": max(percent, job.video["progress"])}

    def _made(self, job: Job, _record: object) -> None:
        self._take_ended(job, None)

    def _take_ended(self, job: Job, failure: str | None) -> None:
        with self._changed:
            job.open_takes -= 1
            if failure is not None:
                self._end(job, status="failed", error={"code": "generation_failed", "message": failure})
            elif not job.open_takes:
                self._end(job, status="completed", progress=100)
            self._clear_if_deleted(job)

    def _end(self, job: Job, **state: Any) -> None:
        if job.ended.done():
            return
        job.video = job.video | state | {"completed_at": int(time.time())}
        try:
            job.save()
        except RunError as error:
            self._log(f"error: {error}")
        job.ended.set_result(None)
        reason = f": {state['error']['message']}" if "error" in state else ""
        self._log(f"{job.folder.name} {state['status']}{reason}")

    def _clear_if_deleted(self, job: Job) -> None:
        if job.folder.name not in self._jobs and not job.open_takes:
            shutil.rmtree(job.folder, ignore_errors=True)

    def _restore(self, folder: Path) -> None:
        if not (folder / "job.json").exists():  # it was being admitted or deleted
            shutil.rmtree(folder, ignore_errors=True)
            return
        try:
            job = self._jobs[folder.name] = Job(folder, read_json(folder / "job.json"))
            job.ended.set_result(None)
        except InputError:
            self._log(f"note: {folder} is left out, because its job.json is damaged")


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
