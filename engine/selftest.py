"""The self-test that a kernel passes on the user's device before it runs there: run it, and compare the result."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .errors import brief
from .numerics import relative_error


class Failure(NamedTuple):
    """Why a self-test failed. One field is set."""

    error: float | None  # the relative error, if it ran and was wrong
    cause: Exception | None  # if it raised

    @property
    def phrase(self) -> str:
        """Either of them, to go in brackets in a notice."""
        return brief(self.cause) if self.cause else f"error {self.error:.2g}"


def self_test(run: Callable[[], Tensor], expected: Tensor, limit: float) -> Failure | None:
    """Return None if `run` gives `expected` with a relative L2 error under `limit`. A NaN fails."""
    try:
        error = relative_error(run().to(expected.device), expected)
    except Exception as cause:  # each compiler, driver and library raises its own kind
        return Failure(None, cause)
    return None if error < limit else Failure(error, None)
