"""What a file's header and name tell of it: its version, its recipe and its revision. Needs no torch."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..models.roles import holds
from ..request import RECIPES

if TYPE_CHECKING:
    from ...engine.checkpoint import Shapes
    from ...engine.weights import Weights

VERSIONS = "2.0", "2.3", "2.5"

# The tensors that tell 2.3 and 2.5 from 2.0.
_LATER = {
    "transformer": r"to_gate_logits",
    "connectors": r"to_gate_logits|video_aggregate_embed|video_text_proj_in",
    "vae": r"decoder\.up_blocks\.(8|3\.resnets)\.",
    "diffusion_vae": r"conv_in_x_t",
    "vocoder": r"bwe_generator",
}
_REVISION = re.compile(r"(.*?)(-\d\.\d)?\.safetensors")


def has(header: "Weights", pattern: str) -> bool:
    return any(re.search(pattern, key) for key in header.shapes)


def versions_of(name: str, header: "Weights | None", component: str) -> tuple[str, ...]:
    """Those that it may be of: by its tensors, and among them by its metadata or its name."""
    if component == "text_encoder":
        is_fourth = has(header, "layer_scalar|layer_output_scale") if header else re.search("gemma.?4", name.lower())
        return VERSIONS[2:] if is_fourth else VERSIONS[:2]
    if holds(header, "ltx2", "transformer"):
        component = "transformer"
    elif component == "audio_vae" and holds(header, "ltx2", "vocoder"):
        component = "vocoder"
    versions: tuple[str, ...] = VERSIONS
    if header and component in _LATER:
        versions = VERSIONS[1:] if has(header, _LATER[component]) else VERSIONS[:1]
    if header and component == "transformer" and len(versions) > 1:
        return ("2.3" if has(header, r"transformer_blocks\.0\.ff\.net\.2\.bias") else "2.5",)
    stated = (header.metadata.get("model_version", "")[:3] if header else "") or version_named(name)
    return (stated,) if stated and stated in versions else versions


def shares_latents(version: str, others: Iterable[str]) -> bool:
    """2.0's VAE is not that of later versions."""
    return any((other == "2.0") == (version == "2.0") for other in others)


def version_named(name: str) -> str | None:
    found = re.search(r"ltx[-_v]*2(?:[._-]?([035])(?![\db]))?", name.lower())
    return f"2.{found[1] or 0}" if found else None


def recipe_named(name: str) -> str | None:
    """Dev and distilled transformers have the same tensors and metadata. A blend names both, and so neither."""
    found = {"distilled": "distill" in name.lower(), "dev": re.search(r"(?<![a-z])dev(?![a-z])", name.lower())}
    recipes = [recipe for recipe in RECIPES if found[recipe]]
    return recipes[0] if len(recipes) == 1 else None


def is_superseded(name: str, others: Iterable[str]) -> bool:
    """Official files are released again with a revision such as -1.1 at the end of their names."""

    def parts(file: str) -> tuple[str, str]:
        found = _REVISION.fullmatch(file)
        return (found[1], found[2] or "") if found else (file, "")

    stem, revision = parts(name)
    return any(other == stem and later > revision for other, later in map(parts, others))


def doubles_space(shapes: "Shapes") -> bool:
    """The upsampler also comes as x1.5, and for time."""
    found = (x for key, x in shapes.items() if key.endswith(("upsampler.0.weight", "upsampler.conv.weight")))
    return any(len(shape) == 4 and shape[0] == 4 * shape[1] for shape in found)
