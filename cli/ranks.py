"""The commands under torchrun: its processes share one clip, or each take some of many."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..engine.errors import InputError
from ..engine.runtime.torchrun import place
from .console import progress_bars

T = TypeVar("T")
SHAREABLE = ("generate", "decode", "batch")


def leads() -> bool:
    return not (own := place()) or own.rank == 0


def speaker() -> str:
    """What an error begins with."""
    return f"rank {own.rank}: " if (own := place()) and own.size > 1 else ""


def require_shareable(command: str) -> None:
    if (own := place()) and own.size > 1 and command not in (*SHAREABLE, "-h", "--help"):
        raise InputError(f"only {', '.join(SHAREABLE)} use several processes; run {command} without torchrun")


@contextmanager
def one_clip() -> Iterator[tuple[bool, Callable[[str, int, int], None]]]:
    """Whether it is shared, and where its progress goes. All ranks have the same to say, so only the first does."""
    if not leads():
        logging.getLogger("h3gen").setLevel(logging.ERROR)
    try:
        with progress_bars(shown=leads()) as progress:
            yield place() is not None, progress
    except BaseException:
        if place():
            from ..engine.runtime.ranks import desert

            desert()
        raise


def dealt(jobs: list[T]) -> list[T]:
    """This rank's."""
    return jobs[own.rank :: own.size] if (own := place()) else jobs


def total(counts: list[int]) -> list[int]:
    """Summed over the ranks, once they all have theirs."""
    if (own := place()) is None or own.size == 1:
        return counts
    from ..engine.runtime.ranks import summed

    # Python's handlers would wait for torch, and so for the other ranks. This one has nothing left to save.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return summed(counts)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
