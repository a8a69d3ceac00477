"""Where each layout keeps each component, and which to take when there are several. Needs names alone, and no torch."""

import re
from collections.abc import Callable
from pathlib import Path

from ...engine.errors import InputError
from ...engine.files import read_json
from ...engine.weight_files import PICKLES
from ..folders import WEIGHT_SUFFIXES, Folder

CONDITION_LAYER = 50  # H3 reads the text states after this many layers, before any final norm
PARTITIONS = {"fl2va": "FL2VA", "ref2va": "Ref2VA"}  # the two transformers; the second is trained on references
OFFICIAL = "MiniMaxAI/MiniMax-H3"

Fits = Callable[[str, str], bool]  # whether the file or folder of this name could be that component

# A component's folder in the diffusers layout or the original one, which is also found under each partition's name.
_FOLDERS = {
    "transformer": ("transformer", "transformer_ref"),
    "vae": ("vae", "video_vae"),
    "fast_vae": ("vae_fast",),
}
# ComfyUI's folders, which hold other models' files too, and the names that its makers give each component.
_COMFY = {
    "transformer": (("diffusion_models", "unet"), r"h3"),
    "text_encoder": (("text_encoders", "clip"), r"h3"),
    "vae": (("vae",), r"h3.*video"),
    "audio_vae": (("vae",), r"h3.*audio"),
    "fast_vae": (("vae",), r"h3.*sol|fast.?h3"),
    "preview_vae": (("vae_approx", "vae"), r"taeh3"),
}
_SHARD = re.compile(r"/[^/]*-\d+-of-\d+\.safetensors$")


def flag(component: str) -> str:
    return f"--{component.replace('_', '-')}"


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


def is_named_for(name: str, component: str) -> bool:
    return bool(re.search(_COMFY[component][1], name, re.IGNORECASE))


def is_comfy(folder: Folder) -> bool:
    return any(folder.has(name) for name in ("diffusion_models", "unet", "text_encoders")) or any(
        is_named_for(name, component) for name in folder.files_in("vae") for component in ("vae", "audio_vae")
    )


def component_folders(folder: Folder, component: str) -> list[str]:
    """The folders that are this component alone. Those with weights hide those with a config and no more."""
    in_diffusers = folder.has("vae/config.json") and any(
        "/diffusion_pytorch" in name for name in folder.files_in("vae")
    )
    shared = ("vae",) if is_comfy(folder) and not in_diffusers else ()
    names = [
        place + name
        for place in ("", *(f"{partition}/" for partition in PARTITIONS.values()))
        for name in _FOLDERS.get(component, (component,))
        if place + name not in shared and folder.has(place + name)
    ]
    return [name for name in names if any(file.endswith(WEIGHT_SUFFIXES) for file in folder.files_in(name))] or names


def comfy_files(folder: Folder, component: str) -> list[str]:
    """Every model's files in the folders where ComfyUI would keep this component. Shards count as their folder."""
    files = [file for name in _COMFY.get(component, ((),))[0] for file in folder.files_in(name)]
    return list(
        dict.fromkeys(_SHARD.sub("", file) for file in files if file.lower().endswith(WEIGHT_SUFFIXES + PICKLES))
    )


def named(folder: Folder, component: str, name: str) -> str | None:
    """What the user called by its name within the model, or by its file's name alone."""
    known = component_folders(folder, component) + comfy_files(folder, component)
    found = [name] if name in known else [place for place in known if f"/{place}".lower().endswith(f"/{name}".lower())]
    return _only(found, component)


def _only(names: list[str], component: str) -> str | None:
    if len(names) > 1:
        raise InputError(f"the model has {len(names)} candidates; pass {flag(component)} one of {', '.join(names)}")
    return names[0] if names else None


def choose(folder: Folder, component: str, partition: str, fits: Fits = is_named_for) -> str | None:
    """The component's place. Of two transformers, the one for `partition`; of equals, none without the user's word."""

    def preferred(names: list[str]) -> list[str]:
        if component != "transformer":
            return names
        found = {name: partition_of(folder.root / name) for name in names}
        return [name for name in names if found[name] in (partition, None)] or names

    if names := preferred(component_folders(folder, component)):
        return names[0]  # the layouts of one release hold the same weights
    names = [name for name in comfy_files(folder, component) if fits(name, component)]
    # A pickle is found only so that opening it can say why it is not read.
    return _only(preferred([name for name in names if not name.lower().endswith(PICKLES)] or names), component)
