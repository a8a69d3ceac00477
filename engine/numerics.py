"""The relative error between two tensors, and the check that one is finite."""

from torch import Tensor

from .errors import RunError


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The relative L2 error. It is NaN if either side holds one, so compare with `<`, never with `not >`."""
    expected = expected.float()
    return ((actual.float() - expected).square().sum() / expected.square().sum()).sqrt().item()


def require_finite(x: Tensor, what: str, advice: str) -> None:
    if not x.isfinite().all():
        raise RunError(f"non-finite values in {what}; {advice}")
