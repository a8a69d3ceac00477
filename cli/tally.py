"""A line for each of many clips, and their count at the end."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from typer import Exit

from ..pipelines.batch import BatchJob
from ..pipelines.takes import Record
from .console import print_name, progress_bars, say
from .ranks import leads, total


class Tally:
    """Tells of each job, and counts them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(made=0, skipped=0, failed=0)

    @contextmanager
    def watching(self, what: str) -> Iterator[Callable[[str, int, int], None]]:
        say(what)
        with progress_bars(shown=leads()) as progress:
            yield progress

    def skipped(self, job: BatchJob, reason: str | None) -> None:
        self._tell("skipped", job, "which exists" if reason else "which is finished and unchanged")
        if reason:
            self.warn(f"{job.name}: {job.take.output} is kept: {reason}; to have it made again, move or delete it")

    def made(self, job: BatchJob, record: Record) -> None:
        seconds = sum(stage["seconds"] for stage in record["stages"].values())
        self._tell("made", job, f"with seed {record['request']['seed']}, in {seconds:.1f} s")

    def failed(self, name: str, message: str) -> None:
        self.counts["failed"] += 1
        say(f"error: {name}: {message}")

    def warn(self, message: str) -> None:
        say(f"note: {message}")

    def finish(self) -> None:
        """Under torchrun this waits for every rank, because one that exits with an error ends them all."""
        counts = dict(zip(self.counts, total(list(self.counts.values())), strict=True))
        if leads():
            say(", ".join(f"{count} {fate}" for fate, count in counts.items()))
        if counts["failed"]:
            raise Exit(1)

    def _tell(self, fate: str, job: BatchJob, detail: str) -> None:
        self.counts[fate] += 1
        say(f"{job.name}: {fate} {job.take.output}, {detail}")
        if not sys.stdout.isatty():  # there it would repeat that line, across the next job's bars
            print_name(os.fspath(job.take.output))
