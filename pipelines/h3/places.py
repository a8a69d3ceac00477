"""Where H3's layouts keep each component, and which parts of them are read. Needs names alone, and no torch."""

import re
from pathlib import Path

from ...engine.files import read_json
from ..models.places import FileLayout

CONDITION_LAYER = 50  # H3 reads the text states after this many layers, before any final norm
PARTITIONS = {"fl2va": "FL2VA", "ref2va": "Ref2VA"}  # the two transformers; the second is trained on references
OFFICIAL = "MiniMaxAI/MiniMax-H3"

PLACES = FileLayout(
    family="h3",
    licence="MiniMax H3's licence is reported to grant no rights in the EU, the UK, South Korea or the USA, "
    f"to its outputs too: read https://huggingface.co/{OFFICIAL}/blob/main/LICENSE first",
    folders={"transformer": ("transformer", "transformer_ref"), "vae": ("vae", "video_vae"), "fast_vae": ("vae_fast",)},
    within=tuple(PARTITIONS.values()),
    shared={
        "transformer": (("diffusion_models", "unet"), r"h3"),
        "text_encoder": (("text_encoders", "clip"), r"h3"),
        "vae": (("vae",), r"h3.*video"),
        "audio_vae": (("vae",), r"h3.*audio"),
        "fast_vae": (("vae",), r"h3.*sol|fast.?h3"),
        "preview_vae": (("vae_approx", "vae"), r"taeh3"),
    },
)


def reads_text(key: str) -> bool:
    """Whether a prompt passes through this tensor of the text encoder."""
    layer = re.search(r"(?:layers|^blk)\.(\d+)\.", key)
    return int(layer[1]) < CONDITION_LAYER if layer else "embed_tokens" in key


def in_vision_tower(key: str) -> bool:
    return "visual." in key


def partition_of(path: Path) -> str | None:
    """By the nearest name that tells. The two transformers have the same tensors."""
    index = path.parent / "model_index.json"
    if path.is_dir() and index.is_file():
        about = read_json(index).get("_minimax_h3")
        if isinstance(about, dict) and about.get("partition") in [*PARTITIONS]:
            return about["partition"]
    if path.name == "transformer" and path.with_name("transformer_ref").exists():
        return "fl2va"
    for name in path.name.lower(), path.parent.name.lower():
        first, second = "fl2v" in name, "ref2v" in name or name == "transformer_ref"
        if first or second:
            return None if first and second else "fl2va" if first else "ref2va"
    return "fl2va" if path.name == "transformer" else None
