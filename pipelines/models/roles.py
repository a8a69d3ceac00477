"""What a weight file is for, and for which family, judged by its header."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...engine.errors import InputError
from ..request import flag
from .folders import Needed
from .registry import TITLES

if TYPE_CHECKING:
    from ...engine.weights.loader import Weights


class Role(NamedTuple):
    family: str | None
    component: str
    words: str
    pattern: str  # of a tensor's name, or of "NAME of LENGTH" for a vector


_LORA = Role(None, "lora", "a LoRA", r"lora_(A|down)\b|lokr_w1|hada_w1_a")
# One of LTX-2's files may hold several components. Any other holds the first whose pattern it matches.
_SHARING = (
    Role("ltx2", "transformer", "LTX-2's transformer", r"\.0\.audio_to_video_attn\.to_q\.weight$"),
    Role("ltx2", "text_encoder", "a Gemma text encoder", r"\.0\.(post_feedforward_layernorm|post_ffw_norm)\.weight$"),
    Role("ltx2", "connectors", "LTX-2's connectors", r"(aggregate_embed|text_proj_in)\.weight$"),
    Role("ltx2", "connectors", "LTX-2's connectors", r"video_(embeddings_)?connector\.learnable_registers$"),
    Role("ltx2", "vae", "LTX-2's video VAE", r"decoder\.up_blocks\.0\.res(_blocks|nets)\.0\.conv1\.conv\.weight$"),
    Role("ltx2", "diffusion_vae", "LTX-2's VAE with the diffusion decoder", r"decoder\.conv_in_x_t\.weight$"),
    Role("ltx2", "audio_vae", "LTX-2's audio VAE", r"decoder\.mid\.block_1\.conv1\.conv\.weight$"),
    Role("ltx2", "vocoder", "LTX-2's vocoder", r"(^|vocoder\.)res(blocks|nets)\.0\.convs1\.0\.weight$"),
    Role("ltx2", "upsampler", "LTX-2's upsampler", r"post_upsample_res_blocks\.0\.conv1\.weight$"),
)
_ALONE = (
    Role("h3", "transformer", "H3's transformer", r"audio_patch_proj\.weight$|refiner_blocks\.0\.attn\.norm_q"),
    Role("h3", "text_encoder", "a Qwen text encoder", r"layers\.0\.self_attn\.q_norm\.weight$|^blk\.0\.attn_q_norm\."),
    Role("h3", "vae", "H3's full VAE", r"decoder\.transformer_blocks\.0\.scale1$"),
    Role("h3", "fast_vae", "H3's Fast VAE", r"(^|\.)blocks\.0\.scale1$"),
    Role("ltx2", "preview_vae", "LTX-2's preview decoder", r"^decoder\.22\.bias of 48$"),
    Role("h3", "audio_vae", "H3's audio VAE", r"dec_in_proj\.weight$"),
)


def header_of(path: Path, needed: Needed = bool) -> "Weights | None":
    from ...engine.weights.loader import open_weights  # and so torch, which a download does without

    with suppress(InputError):
        return open_weights(path, needed)
    return None


@lru_cache(maxsize=32)
def roles_of(header: "Weights | None") -> list[Role]:
    shapes = header.shapes if header else {}
    names = "\n".join([*shapes, *(f"{key} of {shape[0]}" for key, shape in shapes.items() if len(shape) == 1)])

    def matching(*roles: Role) -> list[Role]:
        return [role for role in roles if re.search(role.pattern, names, re.MULTILINE)]

    return matching(_LORA) or matching(*_SHARING) or matching(*_ALONE)[:1]


def holds(header: "Weights | None", family: str, component: str) -> bool:
    return any(role[:2] == (family, component) for role in roles_of(header))


def is_converted_copy(header: "Weights | None", others: list[str]) -> bool:
    """Whether `h3gen convert` made it from one of these. The model then stays what it was before the conversion."""
    return header is not None and header.metadata.get("h3gen_source") in {Path(name).name for name in others}


@contextmanager
def in_role(path: Path, family: str, component: str) -> Iterator[None]:
    """Around opening a component: if that fails because the file is another one, say which."""
    try:
        yield
    except InputError as error:
        header = header_of(path)
        if holds(header, family, component) or not (roles := roles_of(header)):
            raise
        other, found, words, _ = roles[0]
        if other == family and flag(found) == flag(component):
            raise
        if other in (None, family):
            raise InputError(f"{path} is {words}; pass it as {flag(found)}, not as {flag(component)}") from error
        raise InputError(
            f"{path} is {words}, and the model is {TITLES[family]}; give {flag(component)} that family's file"
        ) from error
