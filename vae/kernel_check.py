"""A decoder's kernel runs only once it has matched its twin on this device."""

from collections.abc import Callable

from torch import Tensor

from ..engine.device import Device
from ..engine.errors import InputError, brief
from ..engine.numerics import relative_error


def require_agreement(kernel: Callable[[], Tensor], expected: Tensor, device: Device, limit: float = 0.01) -> None:
    advice = "use --decoder-precision fp32"
    try:
        error = relative_error(kernel(), expected)
    except Exception as fault:
        raise InputError(f"the decoder's kernel does not run on {device.name} ({brief(fault)}); {advice}") from fault
    if not error < limit:
        raise InputError(f"the decoder's kernel is wrong on {device.name} (error {error:.2g}); {advice}")
