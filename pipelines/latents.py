"""Latents, and their safetensors file."""

import json
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..engine.checkpoint import open_safetensors
from ..engine.errors import InputError
from ..engine.files import atomic, user_path
from .destination import PathLike

LATENTS_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Latents:
    """Normalised fp32 tensors on the CPU, as the sampler leaves them, and the request that made them."""

    video: Tensor  # [C, T, h, w]
    audio: Tensor | None = None  # [2, C, A]
    family: str = "h3"
    request: dict[str, Any] = field(default_factory=dict)

    def save(self, path: PathLike) -> None:
        tensors = {name: x.contiguous() for name, x in (("video", self.video), ("audio", self.audio)) if x is not None}
        metadata = {"format": str(LATENTS_FORMAT), "family": self.family, "request": json.dumps(self.request)}
        with atomic(user_path(path)) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: PathLike) -> "Latents":
        file = open_safetensors(user_path(path))
        metadata, names = file.metadata() or {}, file.keys()
        advice = "give a file written by --save-latents"
        if "video" not in names:
            raise InputError(f"{path} has no tensor named video; {advice}")
        # Other programs write "pt" there.
        if metadata.get("format", "").isdecimal() and metadata["format"] != str(LATENTS_FORMAT):
            raise InputError(f"{path} is in latent format {metadata['format']}; upgrade h3gen to read it")
        try:
            request = dict(json.loads(metadata.get("request", "{}")))
            json.dumps(request, allow_nan=False)  # it goes into the run record
        except (TypeError, ValueError) as error:
            raise InputError(f"the request stored in {path} is damaged; {advice}") from error

        def read(name: str) -> Tensor:
            x = file.get_tensor(name)
            if not x.is_floating_point() or not x.float().isfinite().all():
                raise InputError(f"{name} in {path} is not all finite floating-point numbers; generate it again")
            return x.to(torch.float32, copy=True)

        audio = read("audio") if "audio" in names else None
        return cls(video=read("video"), audio=audio, family=metadata.get("family", "h3"), request=request)
