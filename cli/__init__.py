"""The `h3gen` command."""

import sys
from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code: 0 done, 1 a run or a check failed, 2 bad input, 130 interrupted."""
    try:
        from .app import run  # here, so that Ctrl-C during the imports gives no traceback

        return run(arguments)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
