"""`h3gen batch`, and the line that it prints for each of many clips."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

from typer import Argument, Context, Exit

from ..engine.errors import explained
from ..pipelines.batch import BatchJob, run_batch
from ..pipelines.takes import DeviceLost, Record
from . import flags
from .console import print_name, progress_bars, say
from .flags import SeedListFlags
from .ranks import is_first_rank, share_of_rank, total


class BatchReporter:
    """Prints how each job ends, and counts them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(made=0, skipped=0, failed=0)

    @contextmanager
    def watching(self, what: str) -> Iterator[Callable[[str, int, int], None]]:
        say(what)
        with progress_bars(shown=is_first_rank()) as progress:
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
        """Print the counts, and exit with 1 if any job failed.

        Under torchrun this waits for every rank, because one that exits with an error ends them all.
        """
        counts = dict(zip(self.counts, total(list(self.counts.values())), strict=True))
        if is_first_rank():
            say(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        if counts["failed"]:
            raise Exit(1)

    def _tell(self, outcome: str, job: BatchJob, detail: str) -> None:
        self.counts[outcome] += 1
        say(f"{job.name}: {outcome} {job.take.output}, {detail}")
        if not sys.stdout.isatty():  # there it would repeat that line, across the next job's bars
            print_name(os.fspath(job.take.output))


@flags.grouped
def batch(
    context: Context,
    jobs: Annotated[str, Argument(metavar="JOBS", help="JSON Lines: generate's long flags, with underscores.")],
    clip: SeedListFlags,
    loading: flags.Loading,
    output: flags.Output = None,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
) -> None:
    """Make a clip for each line from one loaded model, skipping what is finished. These flags are the defaults."""
    from .job_file import JobFile  # pydantic is slow to import

    defaults = replace(clip, prompt="any") if clip.unprompted else clip
    defaults.takes("any", None, None)  # a bad flag is refused now, as it is no one line's fault
    reporter = BatchReporter()
    by_model: dict[flags.Loading, list[BatchJob]] = {}
    callbacks = (reporter.failed, say) if is_first_rank() else (lambda name, fault: None, lambda message: None)
    for job_loading, job in share_of_rank(JobFile(jobs, context).read(*callbacks)):
        by_model.setdefault(job_loading, []).append(job)
    for job_loading, group in by_model.items():
        try:
            run_batch(job_loading.open(), group, reporter)
        except Exception as error:
            if isinstance(error, DeviceLost) or (job_loading == loading and len(by_model) == 1):  # nothing can run
                raise
            for job in group:
                reporter.failed(job.name, explained(error))
        gc.collect()  # the next model's budget is what is free
    reporter.finish()
