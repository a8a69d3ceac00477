"""The jobs and their queue, which a restart takes up where it was left."""

import re
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from ..engine.errors import InputError, RunError
from ..engine.tensor_cache import reporting_entries
from ..pipelines.outputs.result import SAVED
from ..pipelines.request import flag
from ..pipelines.takes import QueuedTake, Take
from .stored import StoredJob

ID = re.compile(r"video_[0-9a-f]{32}")  # the time, so that ids sort by age, then a random part
MAX_STARTS = 3  # a job that kills the server, say for lack of memory, must not do so at every restart
_PROGRESS_SPANS = {"denoise": (5, 90), "decode": (90, 99)}  # of a clip's progress, in percent


class Abandoned(RunError):
    """Ends the take of a job that is deleted, or has failed in another take."""


class Jobs:
    """The server's jobs and their queue. Methods that only read take no lock, so a slow disk holds up no request."""

    def __init__(
        self, folder: Path, max_waiting: int, log: Callable[[str], None], loading: dict[str, Any] | None = None
    ) -> None:
        """Restore the jobs in `folder`. `loading` holds the flags that the model was loaded with."""
        self.folder, self._max_waiting, self._write_log = folder, max_waiting, log
        self._loading = {
            name: _resolved(x) for name, x in (loading or {}).items() if name not in ("device", "max_vram")
        }
        self._changed = threading.Condition()
        self._jobs: dict[str, StoredJob] = {}
        self._waiting: deque[StoredJob] = deque()
        self._running: set[StoredJob] = set()  # deleted ones too, until their takes end
        self._closed = False
        self.failed_in_a_row = 0
        for job_folder in sorted(folder.iterdir()):
            if ID.fullmatch(job_folder.name):
                self._restore(job_folder)

    def counts(self) -> dict[str, int]:
        running = sum(job.folder.name in self._jobs for job in self._running.copy())
        return {"queued": len(self._waiting), "in_progress": running}

    def require_open(self) -> None:
        if self._closed:
            raise HTTPException(503, "the server is stopping")

    def require_room(self) -> None:
        self.require_open()
        if len(self._waiting) >= self._max_waiting:
            message = f"the queue is full, at its limit of {self._max_waiting} jobs; try again when one has finished"
            raise HTTPException(429, message, {"Retry-After": "5"})

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Yield a new folder for a job. It is removed if the block fails."""
        folder = self.folder / f"video_{time.time_ns():016x}{secrets.token_hex(8)}"
        folder.mkdir(0o700)
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def add(self, job: StoredJob) -> None:
        with self._changed:
            self.require_room()
            job.loading = self._loading
            job.save_request()
            job.save()
            self._jobs[job.folder.name] = job
            self._waiting.append(job)
            self._changed.notify()

    def get(self, video_id: str) -> StoredJob:
        if job := self._jobs.get(video_id):
            return job
        raise HTTPException(404, f"there is no video {video_id[:80]!r}; GET /v1/videos lists them")

    def videos(self) -> list[dict[str, Any]]:
        """The video object of every job, oldest first."""
        return [job.video for _, job in sorted(self._jobs.copy().items())]

    def delete(self, video_id: str) -> None:
        with self._changed:
            job = self.get(video_id)
            (job.folder / "job.json").unlink(missing_ok=True)  # if the server stops now, the next one does the rest
            del self._jobs[video_id]
            if job in self._waiting:
                self._waiting.remove(job)
            if not job.ended.done():
                job.ended.set_result(None)
            if job not in self._running:
                job.erase()

    def takes(self) -> Generator[QueuedTake, None, None]:
        """Yield a take for each variant of each job, waiting for more when the queue is empty. It never ends."""
        while True:
            job, variants = self._next()
            for variant in variants:
                report, ended = partial(self._report, job, variant), partial(self._take_ended, job)
                with reporting_entries(job.note_cached):  # the caller runs the take before it asks for the next
                    yield QueuedTake(
                        Take(job.requests[variant], job.clip(variant)), report, partial(self._made, job), ended
                    )

    def close(self) -> None:
        """Stop taking jobs. Unfinished ones stay queued on the disk, and clients that wait for them are let go."""
        with self._changed:
            self._closed = True
            for job in self._running.copy():
                if not job.ended.done():
                    self._count_start(job, -1)
                self._release(job)
            for job in self._jobs.values():
                if not job.ended.done():
                    job.ended.set_result(None)

    def _next(self) -> tuple[StoredJob, list[int]]:
        """Wait for a job, and start it. It comes with the variants that it has not made yet."""
        with self._changed:
            while True:
                if not self._waiting:
                    self._changed.wait(1)  # Windows would hold Ctrl-C back for as long as this waits
                    continue
                job = self._waiting.popleft()
                if variants := [n for n in range(len(job.requests)) if not job.has_made(n)]:
                    job.video, job.open_takes = job.video | {"status": "in_progress"}, len(variants)
                    self._running.add(job)
                    self._count_start(job, 1)
                    return job, variants
                self._end(job, status="completed", progress=100)

    def _count_start(self, job: StoredJob, change: int) -> None:
        job.starts += change
        with suppress(RunError):  # the job will meet this fault itself, and report it
            job.save_request()

    def _report(self, job: StoredJob, variant: int, phase: str, done: int, total: int) -> None:
        with self._changed:
            if job.ended.done():
                raise Abandoned("the job has ended")
            start, stop = _PROGRESS_SPANS.get(phase, (0, 0))
            percent = (100 * variant + start + (stop - start) * done // total) // len(job.requests)
            job.video = job.video | {"progress": max(percent, job.video["progress"])}

    def _made(self, job: StoredJob, _record: object) -> None:
        self._take_ended(job, None)

    def _take_ended(self, job: StoredJob, failure: str | None) -> None:
        with self._changed:
            job.open_takes -= 1
            if not job.open_takes:
                self._release(job)
            if job.ended.done():
                return
            if failure is not None:
                self.failed_in_a_row += 1
                self._fail(job, "generation_failed", failure)
            elif not job.open_takes:
                self.failed_in_a_row = 0
                self._end(job, status="completed", progress=100)

    def _release(self, job: StoredJob) -> None:
        """Note that nothing writes for a job any more, and erase it if it was deleted meanwhile."""
        self._running.discard(job)
        if job.folder.name not in self._jobs:
            job.erase()

    def _fail(self, job: StoredJob, code: str, reason: str) -> None:
        message = reason.partition(f"; {SAVED}")[0]  # only the operator can run the command that follows
        self._end(job, f": {reason}", status="failed", error={"code": code, "message": message})

    def _end(self, job: StoredJob, remark: str = "", **state: Any) -> None:
        job.video = job.video | state | {"completed_at": int(time.time())}
        try:
            job.save()
        except RunError as error:
            self._log(f"error: {error}")
        job.ended.set_result(None)
        self._log(f"{job.folder.name} {state['status']}{remark}")

    def _log(self, message: str) -> None:
        with suppress(OSError):  # a full disk or a closed pipe
            self._write_log(message)

    def _restore(self, folder: Path) -> None:
        """Take up a job that an earlier server left in a folder."""
        if not (folder / "job.json").exists():  # it was being admitted or deleted
            StoredJob(folder, {}).erase()
            return
        try:
            job = self._jobs[folder.name] = StoredJob.restored(folder)
        except InputError as error:
            self._log(f"note: {folder} is left out, because its files are damaged ({error})")
            return
        names = sorted(name for name in job.loading | self._loading if job.loading.get(name) != self._loading.get(name))
        if job.video["status"] != "queued":
            job.ended.set_result(None)
        elif job.starts >= MAX_STARTS:
            reason = f"the server died {job.starts} times while it ran this job; try a smaller or shorter clip"
            self._fail(job, "server_stopped", reason)
        elif "model" in names:
            # This is not saved, so that one start with the wrong --model does not cost the whole queue.
            reason = f"the server has another model now; restart it with {job.video['model']}, or submit the job again"
            job.video = job.video | {"status": "failed", "error": {"code": "server_stopped", "message": reason}}
            job.ended.set_result(None)
            self._log(f"note: {folder.name} is set aside: {reason}")
        else:
            if names:
                notice = f"since this job was queued, the server has got another {', '.join(map(flag, names))}"
                job.video = job.video | {"warnings": [*job.video["warnings"], notice]}
            self._waiting.append(job)


def _resolved(option: object) -> object:
    """Resolve an option that names a file or folder, so that it is spelt alike from any working folder."""
    return str(Path(option).resolve()) if isinstance(option, str) and Path(option).exists() else option
