"""The residual stream of a transformer, and the choice between the row-wise kernels and their references."""

from types import ModuleType
from typing import Protocol

from torch import Tensor

from ..runtime.device import Device
from . import rowwise
from .formats import Format, Operand, Target, format_and_spare
from .rowwise import Norm, Residual, Update


class Projection(Protocol):
    """A sub-layer's last linear, as the residual stream sees it. `Linear` is one."""

    @property
    def can_add(self) -> bool: ...

    def __call__(self, x: Operand | Tensor, onto: Residual | None = None) -> Tensor: ...


def row_ops(device: Device, into: Target = Format.FP32) -> ModuleType:
    """The module of row-wise operations for this device: the kernels where they run, and otherwise the references.

    Triton has no FP8 type on a GPU without FP8 units.
    """
    if device.kernels and (device.has_fp8 or format_and_spare(into)[0] not in (Format.FP8, Format.MXFP8, Format.NVFP4)):
        from ..kernels import rowwise as kernels

        return kernels
    return rowwise


class ResidualStream:
    """Tokens [count, width] that blocks update in place. An update waits for the next norm and shares its pass."""

    def __init__(self, x: Tensor, device: Device, token_types: Tensor | None = None, mixed: int | None = None) -> None:
        """Start the stream from the tokens `x`.

        Each token's type picks its entry in gates and norms. Past the first `mixed` tokens, all types are 0.
        """
        self._x, self._device, self._token_types = x, device, token_types
        self._mixed = 0 if token_types is None else len(x) if mixed is None else mixed
        self._pending: Update | None = None

    def add(self, values: Tensor, gate: Tensor | None = None) -> None:
        """Add `values`, times `gate`, at the next `norm` or `flush`."""
        self.flush()
        self._pending = Update(values, gate)

    def add_product(self, linear: Projection, x: Operand | Tensor, gate: Tensor | None) -> None:
        """Do `add(linear(x), gate)`, in the GEMM's epilogue where that is possible."""
        if gate is None or not linear.can_add or self._mixed >= len(self._x):
            return self.add(linear(x), gate)
        early = linear(x, Residual(self.flush(), gate, self._mixed))
        if len(early):
            row_ops(self._device).add(self._x[: len(early)], self._token_types, Update(early, gate))

    def norm(self, spec: Norm, into: Target, out: Tensor | None = None) -> Operand:
        """Apply the pending update, then normalise, modulate and quantise, into a contiguous `out` if one is given."""
        update, self._pending = self._pending, None
        return row_ops(self._device, into).norm(self._x, self._token_types, update, spec, into, out)

    def copy(self) -> "ResidualStream":
        return ResidualStream(self.flush().clone(), self._device, self._token_types, self._mixed)

    def flush(self) -> Tensor:
        """Apply the pending update, and return the tokens."""
        update, self._pending = self._pending, None
        if update is not None:
            row_ops(self._device).add(self._x, self._token_types, update)
        return self._x
