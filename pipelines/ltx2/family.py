"""LTX-2 as a family."""

from ..family import Family
from ..media.inputs import probe_input
from ..request import Request
from .decoding import Ltx2Decoders
from .denoiser import Ltx2Denoiser
from .model import Ltx2Model
from .outlook import workload


def _check(model: Ltx2Model, request: Request) -> None:
    if request.first_frame is not None:
        probe_input(request.first_frame, "--first-frame")
    model.select(request.recipe)


FAMILY = Family(
    name="ltx2",
    open=lambda name, overrides, flags: Ltx2Model(name, overrides),
    denoiser=Ltx2Denoiser,
    decoders=Ltx2Decoders,
    outlook=workload,
    check=_check,
)
