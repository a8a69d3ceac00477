"""Where a family's releases keep each component, and how to choose among the names found there."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...engine.errors import InputError
from ...engine.weights.files import PICKLES
from ..request import flag
from .folders import TOP, WEIGHT_SUFFIXES, Folder

Location = Path | str  # of a component: a path on this machine, or a name within the model's folder or repository
Preference = Callable[[str], object]  # true of the names that it favours

_SHARD = re.compile(r"/[^/]*-\d+-of-\d+\.safetensors$")
_COMFY_FOLDERS = "diffusion_models", "unet", "text_encoders", "checkpoints"


class SharedFolders(NamedTuple):
    """The folders in which a component's file lies among other models' files, as in ComfyUI."""

    names: tuple[str, ...]
    file_pattern: str  # matches the names under which the component is published


@dataclass(frozen=True, kw_only=True)
class FileLayout:
    """The places of one family's components in all its releases: the original, diffusers' and ComfyUI's."""

    family: str
    licence: str  # shown before a download
    folders: Mapping[str, tuple[str, ...]]  # a component's own folders, unless that is one folder of its name
    shared: Mapping[str, SharedFolders]
    nested: tuple[str, ...] = ()  # folders that each hold a whole model
    unique_folders: tuple[str, ...] = ()  # folders that no other family's model has
    single_file: bool = False  # whether --model may name one weight file

    def candidates(self, folder: Folder, component: str) -> list[str]:
        """List the folders and files of a model that might be this component."""
        return self.component_folders(folder, component) + self.shared_files(folder, component)

    def find_named(self, folder: Folder, component: str, name: str) -> str | None:
        """Find the candidate that the user means, by its name within the model or by its file name alone."""
        return match_name(name, self.candidates(folder, component), component)

    def component_folders(self, folder: Folder, component: str) -> list[str]:
        """List the folders that hold this component alone. Those with weights hide those with only a config."""
        has_diffusers_vae = folder.has("vae/config.json") and any(
            "/diffusion_pytorch" in name for name in folder.files_in("vae")
        )
        shared = ("vae",) if self.is_comfy(folder) and not has_diffusers_vae else ()
        names = [
            parent + name
            for parent in ("", *(f"{inner}/" for inner in self.nested))
            for name in self.folders.get(component, (component,))
            if parent + name not in shared and folder.has(parent + name)
        ]
        return preferred(names, lambda name: any(file.endswith(WEIGHT_SUFFIXES) for file in folder.files_in(name)))

    def shared_files(self, folder: Folder, component: str) -> list[str]:
        """List the weight files, of any model, in this component's shared folders. Shards count as their folder."""
        if component not in self.shared:
            return []
        files = []
        for name in self.shared[component].names:
            if name == TOP:  # a folder at the top is searched if it is named for the component, as Gemma's is
                top = folder.top()
                files += top + [file for x in top if self.is_named_for(x, component) for file in folder.files_in(x)]
            else:
                files += folder.files_in(name)
        weights = (file for file in files if file.lower().endswith(WEIGHT_SUFFIXES + PICKLES))
        return list(dict.fromkeys(_SHARD.sub("", file) for file in weights))

    def is_named_for(self, name: str, component: str) -> bool:
        """Tell whether a file is named as this component is published."""
        return bool(re.search(self.shared[component].file_pattern, name, re.IGNORECASE))

    def is_comfy(self, folder: Folder) -> bool:
        """Tell whether a model's folder is laid out like ComfyUI's `models`."""
        return any(map(folder.has, _COMFY_FOLDERS)) or any(
            self.is_named_for(name, component)
            for name in folder.files_in("vae")
            for component in self.shared
            if component.endswith("vae")
        )


def preferred(names: list[str], *preferences: Preference) -> list[str]:
    """Narrow the names by each preference in turn. A preference that no name meets is skipped."""
    for preference in preferences:
        if len(names) > 1:
            names = list(filter(preference, names)) or names
    return names


def single(names: list[str], component: str) -> str | None:
    """Return the one candidate, if there is any. Among several, the user has to choose."""
    if len(names) > 1:
        raise InputError(f"the model has {len(names)} candidates; pass {flag(component)} one of {', '.join(names)}")
    return names[0] if names else None


def match_name(name: str, candidates: list[str], component: str) -> str | None:
    """Return the candidate that has this name, or whose path ends with it."""
    if name in candidates:
        return name
    return single([x for x in candidates if f"/{x}".lower().endswith(f"/{name}".lower())], component)
