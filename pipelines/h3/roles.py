"""What a weight file is for, judged by its header."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...engine.checkpoint import Shapes
from ...engine.errors import InputError
from ...engine.weights import open_weights
from ..folders import Needed
from .places import flag

# The first pattern that a tensor's name matches decides.
_ROLES = {
    "lora": ("a LoRA", r"lora_(A|down)\b"),
    "transformer": ("H3's transformer", r"audio_patch_proj\.weight$|token_refiner\.refiner_blocks\.0\.attn\.norm_q"),
    "text_encoder": ("a text encoder", r"layers\.0\.self_attn\.q_norm\.weight$|^blk\.0\.attn_q_norm\.weight$"),
    "vae": ("the full VAE", r"decoder\.transformer_blocks\.0\.scale1$"),
    "fast_vae": ("the Fast VAE", r"(^|\.)blocks\.0\.scale1$"),
    "audio_vae": ("the audio VAE", r"dec_in_proj\.weight$"),
}


def role_of(shapes: Shapes) -> str | None:
    names = "\n".join(shapes)
    return next((role for role, (_, pattern) in _ROLES.items() if re.search(pattern, names, re.MULTILINE)), None)


def header_of(path: Path, needed: Needed = bool) -> Shapes | None:
    with suppress(InputError):
        return open_weights(path, needed).shapes
    return None


@contextmanager
def in_role(path: Path, component: str) -> Iterator[None]:
    """Around opening a component: if that fails because the file is another one, say which."""
    try:
        yield
    except InputError as error:
        role = role_of(header_of(path) or {})
        if role in (None, component):
            raise
        raise InputError(f"{path} is {_ROLES[role][0]}; pass it as {flag(role)}, not as {flag(component)}") from error
