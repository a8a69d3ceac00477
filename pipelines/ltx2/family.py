"""LTX-2 as a family."""

from ..family import Family
from ..media.inputs import probe_input
from ..request import Request
from .decoding import Ltx2Decoders
from .denoiser import Denoiser
from .model import Model
from .outlook import outlook


def _check(model: Model, request: Request) -> None:
    if request.first_frame is not None:
        probe_input(request.first_frame, "--first-frame")
    model.select(request.recipe)


FAMILY = Family(
    name="ltx2",
    open=lambda name, overrides, flags: Model(name, overrides),
    denoiser=Denoiser,
    decoders=Ltx2Decoders,
    outlook=outlook,
    check=_check,
)
