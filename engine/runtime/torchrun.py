"""What torchrun tells each process that it starts. Imports no torch."""

import os
from typing import NamedTuple


class Place(NamedTuple):
    rank: int
    size: int
    gpu: int  # its number on this machine


def place() -> Place | None:
    """This process's place among torchrun's, or None if torchrun did not start it."""
    try:
        return Place(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
    except (KeyError, ValueError):
        return None


def processes_here() -> int:
    """How many of torchrun's processes share this machine's memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if place() else 1
