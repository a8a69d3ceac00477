"""A clip's latents, and the safetensors file that `--save-latents` writes."""

import json
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ...engine.errors import InputError
from ...engine.files import PathLike, atomic, user_path
from ...engine.weights.checkpoint import open_safetensors
from ..request import MAX_SEED, parse_size
from .destination import FILE_KINDS, require_no_other_than_latents

LATENTS_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Latents:
    """Normalised fp32 tensors on the CPU, as the sampler leaves them, and the request that made them."""

    video: Tensor  # [C, T, h, w]
    audio: Tensor | None = None  # H3's [2, C, A], or LTX-2's [C, L, mel bins]
    family: str | None = None  # "h3" or "ltx2"; None leaves it to the model
    version: str | None = None  # LTX-2's, since those of 2.0 have the later ones' shape and need another decoder
    request: dict[str, Any] = field(default_factory=dict)

    def save(self, path: PathLike) -> None:
        """Write a latents file. An existing file of any other kind is not replaced."""
        tensors = {name: x.contiguous() for name, x in (("video", self.video), ("audio", self.audio)) if x is not None}
        metadata = {"format": str(LATENTS_FORMAT), "request": json.dumps(self.request)}
        metadata |= {name: x for name, x in (("family", self.family), ("version", self.version)) if x}
        require_no_other_than_latents(path := user_path(path))
        with atomic(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: PathLike) -> "Latents":
        """Read a latents file, and refuse one that is damaged or of a later format."""
        path, advice = user_path(path), "give a file written by --save-latents"
        try:
            file = open_safetensors(path)
        except InputError as error:
            if path.suffix.lower() in (*FILE_KINDS, ".json"):
                raise InputError(f"{path} is not a latents file; {advice}") from error
            raise
        metadata, names = file.metadata() or {}, file.keys()
        # Other programs write "pt" there.
        if metadata.get("format", "").isdecimal() and metadata["format"] != str(LATENTS_FORMAT):
            raise InputError(f"{path} is in latent format {metadata['format']}; upgrade h3gen to read it")
        if "video" not in names:
            raise InputError(f"{path} has no tensor named video; {advice}")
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
        family, version = metadata.get("family"), metadata.get("version")
        return cls(video=read("video"), audio=audio, family=family, version=version, request=request)


def decoding_seed(latents: Latents) -> int:
    """The seed for a decoder that draws noise: that of the latents' request, or else 0."""
    seed = latents.request.get("seed")
    return seed if isinstance(seed, int) and 0 <= seed <= MAX_SEED else 0


def output_size(latents: Latents, cell: int) -> tuple[int, int]:
    """The size to crop decoded frames to: the request's, if the latents are still its canvas, else the whole canvas."""
    canvas = latents.video.shape[3] * cell, latents.video.shape[2] * cell
    asked = parse_size(str(latents.request["size"])) if "size" in latents.request else canvas
    fits = all(0 <= side - asked_side < 2 * cell for side, asked_side in zip(canvas, asked, strict=True))
    return asked if fits else canvas
