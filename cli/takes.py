"""What the commands that make many clips share: several seeds, and a line for each clip."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..engine.errors import InputError
from ..pipelines.batch import Job
from ..pipelines.outputs.destination import FILE_KINDS
from ..pipelines.takes import Record, Take
from . import flags
from .console import print_name, progress_bars, say
from .ranks import leads, total

MAX_SEEDS = 1000
Seeds = Annotated[
    str | None,
    Option(metavar="N[,N...]", help="Equal seeds give equal clips. Default, or -1: random. Several: a take of each."),
]


@dataclass(frozen=True)
class Seeded(flags.Clip):
    """A clip's flags, where `--seed` may be a list."""

    seed: Seeds = None  # type: ignore[assignment]

    def takes(self, output: str, save_latents: str | None, preview: str | None) -> list[Take]:
        request, files = replace(self, seed=None).request(), (output, save_latents, preview)
        seeds = [None] if self.seed is None else _seeds(self.seed)
        if len(seeds) == 1:
            return [Take(replace(request, seed=seeds[0]), *files)]
        return [
            Take(
                replace(request, seed=seed), tagged(output, seed), *(file and tagged(file, seed) for file in files[1:])
            )
            for seed in seeds
        ]


def tagged(name: str, tag: object) -> str:
    """clip.mp4 as clip-TAG.mp4. What is no name stays as it is, to be refused as the user typed it."""
    if Path(name).name.lower() in ("", "..", "-", *FILE_KINDS):
        return name
    if name.endswith(("/", os.sep)):
        return f"{Path(name)}-{tag}/"
    return str(Path(name).with_stem(f"{Path(name).stem}-{tag}"))


def _seeds(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if len(words) > MAX_SEEDS:
        raise InputError(f"--seed lists {len(words):,} seeds, over the limit of {MAX_SEEDS:,}")
    if not all(re.fullmatch(r"[+-]?\d{1,40}", word) for word in words):
        raise InputError(f"--seed {text[:80]!r} must be a whole number, or several such as 1,2,3")
    seeds = [int(word) for word in words]
    if len(seeds) > 1 and (min(seeds) < 0 or len(set(seeds)) < len(seeds)):
        raise InputError("several seeds name their files, so each must be different and not negative")
    return seeds


class Tally:
    """Tells of each job, and counts them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(made=0, skipped=0, failed=0)

    @contextmanager
    def watching(self, what: str) -> Iterator[Callable[[str, int, int], None]]:
        say(what)
        with progress_bars(shown=leads()) as progress:
            yield progress

    def skipped(self, job: Job) -> None:
        self._tell("skipped", job, "which is finished and unchanged")

    def made(self, job: Job, record: Record) -> None:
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

    def _tell(self, fate: str, job: Job, detail: str) -> None:
        self.counts[fate] += 1
        say(f"{job.name}: {fate} {job.take.output}, {detail}")
        if not sys.stdout.isatty():  # there it would repeat that line, across the next job's bars
            print_name(os.fspath(job.take.output))
            sys.stdout.flush()
