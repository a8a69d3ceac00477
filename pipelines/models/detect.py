"""Telling from files which family a model is of, and which components a weight file holds."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ...engine.errors import InputError
from ...engine.files import user_path
from ..request import flag
from .folders import WEIGHT_SUFFIXES, Folder, Hub, Needed, open_folder
from .registry import FAMILY_NAMES, Role, families, title_of

if TYPE_CHECKING:
    from ...engine.weights.loader import Weights

_LORA = Role(None, "lora", "a LoRA", r"lora_(A|down)\b|lokr_w1|hada_w1_a")
# Beside the transformer, these components tell a family. A text encoder does not, since other models use it too.
_TELLING_COMPONENTS = "vae", "audio_vae", "diffusion_vae", "fast_vae", "preview_vae", "connectors", "upsampler"


def model_name(name: str | None) -> str | None:
    """Return the value of --model, or without one that of H3GEN_MODEL."""
    return name if name is not None else os.environ.get("H3GEN_MODEL") or None


def family_of(name: str | None, overrides: dict[str, Path]) -> str:
    """Name the family of --transformer, else of the model, else of the other components that flags name."""
    name = model_name(name)
    if name and (evident := _family_of_built_in(name) or _family_of_single_file(user_path(name))):
        return evident
    folder = None if name is None else open_folder(name, lambda message: None)
    found = _families_of_overrides(folder, overrides, "transformer")
    if len(found) != 1:
        found = _families_in(folder) if folder else set()
    if len(found) != 1:
        found = _families_of_overrides(folder, overrides, *_TELLING_COMPONENTS) or found
    if len(found) > 1:
        titles = " and ".join(spec.title for spec in families() if spec.name in found)
        raise InputError(f"there are files of both {titles}; name one family's with --transformer, or --vae to decode")
    return found.pop() if found else FAMILY_NAMES[0]


def family_of_repository(hub: Hub) -> str:
    """Name the family that `download` fetches: the default, unless the repository has another's files."""
    return max(_families_in(hub), key=FAMILY_NAMES.index, default=FAMILY_NAMES[0])


def _family_of_built_in(name: str) -> str | None:
    return next((spec.name for spec in families() if name.lower() in spec.built_in), None)


def _family_of_single_file(file: Path) -> str | None:
    """Name the family of a weight file that --model names, if one file can be most of that family's model."""
    if not (file.is_file() and file.name.lower().endswith(WEIGHT_SUFFIXES)):
        return None
    from ...engine.weights.loader import open_weights  # and so torch

    found = {role.family for role in roles_of(open_weights(file))}
    return next((spec.name for spec in families() if spec.layout.single_file and spec.name in found), None)


def _families_in(folder: Folder) -> set[str]:
    if found := {spec.name for spec in families() if any(map(folder.has, spec.layout.unique_folders))}:
        return found
    for component in "transformer", "vae", "upsampler":
        names = {name for spec in families() for name in spec.layout.candidates(folder, component)}
        if found := {family for name in names for family in _families_of_file(folder, name, component)}:
            return found
    return set()


def _families_of_overrides(folder: Folder | None, overrides: dict[str, Path], *components: str) -> set[str]:
    found: set[str] = set()
    for component in overrides.keys() & components:
        if (path := overrides[component]).exists():
            found |= _families_of_file(Folder(path.parent), path.name, component)
        elif folder:
            names = {spec.layout.find_named(folder, component, path.as_posix()) for spec in families()}
            for name in filter(None, names):
                found |= _families_of_file(folder, name, component)
    return found


def _families_of_file(folder: Folder, name: str, component: str) -> set[str]:
    """Judge a file by its header, or by its name if the header cannot be read."""
    if not isinstance(folder, Hub) and (header := header_of(folder.path(name))):
        return {role.family for role in roles_of(header) if role.family and role.component != "text_encoder"}
    layouts = (spec.layout for spec in families() if component in spec.layout.shared)
    return {layout.family for layout in layouts if layout.is_named_for(name, component)}


def header_of(path: Path, needed: Needed = bool) -> "Weights | None":
    """Open a weight file or folder as far as its headers, or return None if they cannot be read."""
    from ...engine.weights.loader import open_weights  # and so torch, which a download does without

    with suppress(InputError):
        return open_weights(path, needed)
    return None


@lru_cache(maxsize=32)
def roles_of(header: "Weights | None") -> list[Role]:
    """List what a file holds: a LoRA, else all the components that may share a file, else the first other match."""
    shapes = header.shapes if header else {}
    names = "\n".join([*shapes, *(f"{key} of {shape[0]}" for key, shape in shapes.items() if len(shape) == 1)])
    roles = [role for spec in families() for role in spec.roles]

    def matching(candidates: list[Role]) -> list[Role]:
        return [role for role in candidates if re.search(role.pattern, names, re.MULTILINE)]

    return (
        matching([_LORA])
        or matching([role for role in roles if role.shares_file])
        or matching([role for role in roles if not role.shares_file])[:1]
    )


def holds(header: "Weights | None", family: str, component: str) -> bool:
    """Tell whether a file holds this component of this family."""
    return any(role.family == family and role.component == component for role in roles_of(header))


@contextmanager
def explaining_wrong_file(path: Path, family: str, component: str) -> Iterator[None]:
    """If opening a component fails because the file holds something else, say what it holds."""
    try:
        yield
    except InputError as error:
        header = header_of(path)
        if holds(header, family, component) or not (roles := roles_of(header)):
            raise
        role = roles[0]
        if role.family == family and flag(role.component) == flag(component):
            raise
        if role.family in (None, family):
            raise InputError(
                f"{path} is {role.description}; pass it as {flag(role.component)}, not as {flag(component)}"
            ) from error
        raise InputError(
            f"{path} is {role.description}, and the model is {title_of(family)}; "
            f"give {flag(component)} that family's file"
        ) from error
