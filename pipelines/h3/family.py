"""MiniMax H3 as a family."""

from ..family import Family
from ..request import Request
from .decoding import H3Decoders
from .denoiser import Denoiser
from .inputs import Inputs
from .model import Model
from .outlook import outlook


def _check(model: Model, request: Request) -> None:
    Inputs.opened(request.first_frame, request.last_frame, request.references)
    model.select(references=bool(request.references))


FAMILY = Family(
    name="h3",
    open=lambda name, overrides, flags: Model(name, overrides, flags["qkv_layout"]),
    denoiser=Denoiser,
    decoders=H3Decoders,
    outlook=outlook,
    check=_check,
)
