"""Which family a model is of, told by its files."""

import os
from pathlib import Path

from ...engine.errors import InputError
from ...engine.files import user_path
from ..h3.files import PLACES as H3
from ..ltx2.files import PLACES as LTX2
from .folders import WEIGHT_SUFFIXES, Folder, Hub, open_folder
from .roles import header_of, roles_of

_BUILT_IN = dict.fromkeys(("demo", "synthetic", "synthetic:h3", "synthetic:tiny"), "h3") | {"synthetic:ltx2": "ltx2"}
_TELLING = "vae", "audio_vae", "diffusion_vae", "fast_vae", "preview_vae", "connectors", "upsampler"


def model_name(name: str | None) -> str | None:
    return os.environ.get("H3GEN_MODEL") or None if name is None else name


def family_of(name: str | None, overrides: dict[str, Path]) -> str:
    """`h3` or `ltx2`: that of `--transformer`, else of the model, else of the other components that flags name."""
    name = model_name(name)
    if name and name.lower() in _BUILT_IN:
        return _BUILT_IN[name.lower()]
    if name and (file := user_path(name)).is_file() and file.name.lower().endswith(WEIGHT_SUFFIXES):
        from ...engine.weights.loader import open_weights  # and so torch

        if any(role.family == "ltx2" for role in roles_of(open_weights(file))):
            return "ltx2"  # one of its files may be most of a model
    folder = None if name is None else open_folder(name, lambda message: None)
    if len(families := _of_flags(folder, overrides, "transformer")) == 1:
        return families.pop()
    own = families_in(folder) if folder else set()
    families = own if len(own) == 1 else _of_flags(folder, overrides, *_TELLING) or own
    if len(families) > 1:
        raise InputError(
            "there are files of both H3 and LTX-2; name one family's with --transformer, or --vae to decode"
        )
    return families.pop() if families else "h3"


def families_in(folder: Folder) -> set[str]:
    if any(map(folder.has, ("connectors", "vocoder", "latent_upsampler"))):
        return {"ltx2"}
    for component in "transformer", "vae", "upsampler":
        names = {name for places in (H3, LTX2) for name in places.candidates(folder, component)}
        if families := {family for name in names for family in _of_file(folder, name, component)}:
            return families
    return set()


def _of_flags(folder: Folder | None, overrides: dict[str, Path], *components: str) -> set[str]:
    families: set[str] = set()
    for component in overrides.keys() & components:
        if (given := overrides[component]).exists():
            families |= _of_file(Folder(given.parent), given.name, component)
        elif folder:
            for name in filter(None, {places.named(folder, component, given.as_posix()) for places in (H3, LTX2)}):
                families |= _of_file(folder, name, component)
    return families


def _of_file(folder: Folder, name: str, component: str) -> set[str]:
    """By its header, or where that cannot be read by its name."""
    if not isinstance(folder, Hub) and (header := header_of(folder.path(name))):
        return {role.family for role in roles_of(header) if role.family and role.component != "text_encoder"}
    return {
        places.family for places in (H3, LTX2) if component in places.shared and places.is_named_for(name, component)
    }
