"""Progress, warnings and errors on stderr. Nothing a user typed is read as markup or as a terminal escape."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn


def say(message: str) -> None:
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message), file=sys.stderr)


class _Warnings(logging.Handler):
    """Each is shown once, however many of a command's runs raise it."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            say(f"note: {message}")


@contextmanager
def showing_warnings() -> Iterator[None]:
    log, handler = logging.getLogger("h3gen"), _Warnings()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def progress_bars(*, shown: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """A bar for each stage on a terminal. In a log, a line as each stage starts and for each denoising step."""
    console = Console(stderr=True)
    columns = "{task.description:8}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    bars = Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if not shown:
            return
        if bars.disable and (stage not in tasks or stage == "denoise"):
            say(f"{stage} {done}/{total}")
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(stage, total=total)
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield report
    finally:
        if tasks and not bars.disable:
            bars.stop()


def counts(calls: dict[str, int]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in calls.items())


def summarise(record: dict[str, Any], output: str) -> None:
    """What ran and where the time went, and on stdout the output's name."""
    attention, decoder = record["attention"], record["decoder"]
    if attention["calls"]:
        density = f" (density {attention['density']:.1%})" if "density" in attention else ""
        say(f"attention: {counts(attention['calls'])}{density}; linears: {counts(record['linears'])}")
        if record["request"]["step_cache"]:
            say(f"step cache: {record['step_cache']['hits']} steps skipped their later blocks")
        say(f"seed: {record['request']['seed']}")
    say(f"decoder: {decoder['name']}, {decoder['precision']}, on {record['environment']['device']}")
    say(f"seconds: {_seconds(record['stages'])}")
    print_name(output)


def _seconds(stages: dict[str, Any]) -> str:
    def said(name: str, stage: dict[str, Any]) -> str:
        parts = f" ({_seconds(stage['parts'])})" if "parts" in stage else ""
        return f"{name.replace('_', ' ')} {stage['seconds']:.1f}{parts}"

    return ", ".join(said(name, stage) for name, stage in stages.items() if stage["seconds"])


def print_name(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))
