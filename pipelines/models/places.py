"""Where a family's layouts keep each component. Needs names alone, and no torch."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...engine.errors import InputError
from ...engine.weight_files import PICKLES
from ..request import flag
from .folders import TOP, WEIGHT_SUFFIXES, Folder

_SHARD = re.compile(r"/[^/]*-\d+-of-\d+\.safetensors$")


def only(names: list[str], component: str) -> str | None:
    """Of equals, none is taken without the user's word."""
    if len(names) > 1:
        raise InputError(f"the model has {len(names)} candidates; pass {flag(component)} one of {', '.join(names)}")
    return names[0] if names else None


def called(name: str, known: list[str], component: str) -> str | None:
    """The one with that name, or whose path ends with it."""
    alike = [place for place in known if f"/{place}".lower().endswith(f"/{name}".lower())]
    return only([name] if name in known else alike, component)


def narrowed(names: list[str], *wishes: Callable[[str], object]) -> list[str]:
    """Those that meet each wish in turn, where any does."""
    for wish in wishes:
        names = (list(filter(wish, names)) if len(names) > 1 else []) or names
    return names


@dataclass(frozen=True, kw_only=True)
class FileLayout:
    family: str
    licence: str  # shown before a download
    folders: Mapping[str, tuple[str, ...]]  # of a component alone, where they do not have its name
    within: tuple[str, ...] = ()  # folders that hold a layout of their own
    # Folders that hold other models' files too, as ComfyUI's do, and the names that its makers give each component.
    shared: Mapping[str, tuple[tuple[str, ...], str]]

    def is_named_for(self, name: str, component: str) -> bool:
        return bool(re.search(self.shared[component][1], name, re.IGNORECASE))

    def is_comfy(self, folder: Folder) -> bool:
        return any(folder.has(name) for name in ("diffusion_models", "unet", "text_encoders", "checkpoints")) or any(
            self.is_named_for(name, component)
            for name in folder.files_in("vae")
            for component in self.shared
            if component.endswith("vae")
        )

    def component_folders(self, folder: Folder, component: str) -> list[str]:
        """The folders that are this component alone. Those with weights hide those with a config and no more."""
        in_diffusers = folder.has("vae/config.json") and any(
            "/diffusion_pytorch" in name for name in folder.files_in("vae")
        )
        shared = ("vae",) if self.is_comfy(folder) and not in_diffusers else ()
        names = [
            place + name
            for place in ("", *(f"{inner}/" for inner in self.within))
            for name in self.folders.get(component, (component,))
            if place + name not in shared and folder.has(place + name)
        ]
        return narrowed(names, lambda name: any(file.endswith(WEIGHT_SUFFIXES) for file in folder.files_in(name)))

    def shared_files(self, folder: Folder, component: str) -> list[str]:
        """Every model's files in the folders where this component would be kept. Shards count as their folder."""
        files = []
        for place in self.shared.get(component, ((),))[0]:
            if place == TOP:  # a folder there counts by its name, as Gemma's does
                tops = folder.top()
                files += tops + [file for x in tops if self.is_named_for(x, component) for file in folder.files_in(x)]
            else:
                files += folder.files_in(place)
        weights = (file for file in files if file.lower().endswith(WEIGHT_SUFFIXES + PICKLES))
        return list(dict.fromkeys(_SHARD.sub("", file) for file in weights))

    def candidates(self, folder: Folder, component: str) -> list[str]:
        return self.component_folders(folder, component) + self.shared_files(folder, component)

    def named(self, folder: Folder, component: str, name: str) -> str | None:
        """What the user called by its name within the model, or by its file's name alone."""
        return called(name, self.candidates(folder, component), component)
