"""MiniMax H3 as a family."""

from ..family import Family
from ..request import Request
from .decoding import H3Decoders
from .denoiser import H3Denoiser
from .inputs import Inputs
from .model import H3Model
from .outlook import workload


def _check(model: H3Model, request: Request) -> None:
    Inputs.opened(request.first_frame, request.last_frame, request.references)
    model.select(references=bool(request.references))


FAMILY = Family(
    name="h3",
    open=lambda name, overrides, flags: H3Model(name, overrides, flags["qkv_layout"]),
    denoiser=H3Denoiser,
    decoders=H3Decoders,
    outlook=workload,
    check=_check,
)
