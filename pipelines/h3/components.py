"""Which file or folder each component comes from: the one that its flag names, or else the model's own."""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

from ...engine.errors import InputError
from ..folders import WEIGHT_SUFFIXES, Folder, Hub, Needed, check_model, open_folder
from . import places, text_file
from .places import PARTITIONS, flag
from .roles import header_of, role_of

_COMPONENTS = "transformer", "text_encoder", "tokenizer", "vae", "audio_vae", "fast_vae", "preview_vae"


def _is_part(file: Path | str) -> bool:
    return str(file).endswith((*WEIGHT_SUFFIXES, "config.json", "index.json", "tokenizer.json", "vocab.json", ".txt"))


class Components:
    def __init__(self, model: str | None, overrides: dict[str, Path], announce: Callable[[str], None]) -> None:
        self._model, self._overrides, self._announce = model, overrides, announce
        self._is_local = model is not None and check_model(model)
        self.partition = "fl2va"  # the transformer to prefer
        self.text_width: int | None = None  # tells H3's text encoder from other models' in the same folder
        self.may_download = True  # weights; configs and vocabularies always are
        self._header = cache(header_of)
        for component in overrides:
            self.place(component)

    @cached_property
    def _folder(self) -> Folder | None:
        return None if self._model is None else open_folder(self._model, self._announce)

    @property
    def has_folders(self) -> bool:
        """Whether the model is in a layout that comes with configs."""
        return self._folder is not None and not places.is_comfy(self._folder)

    def place(self, component: str) -> Path | str | None:
        """A path, or a name within the model. Nothing is fetched."""
        if (given := self._overrides.get(component)) is None:
            return places.choose(self._folder, component, self.partition, self._fits) if self._folder else None
        if given.exists():
            return given
        if self._folder and (name := places.named(self._folder, component, given.as_posix())):
            return name
        raise InputError(f"there is no file or folder {given}; check {flag(component)}")

    def path(self, component: str, needed: Needed = bool) -> Path:
        place = self.place(component)
        if isinstance(place, Path):
            return place
        if place and self._folder:
            if not self.may_download:
                self._require_here(place, needed)
            return self._folder.component(place, needed)
        if component == "vae" and "fast_vae" in self._overrides:
            raise InputError("there is no full VAE; use --decoder fast, or pass --vae or a --model that has one")
        if component == "tokenizer":
            to = self._folder.root if self._folder and self._is_local else "FOLDER"
            raise InputError(
                f"there is no tokenizer; run `h3gen download --only tokenizer --to {to}`, or pass --tokenizer"
            )
        raise InputError(
            f"the model {self._model or ''} has no {component} folder or file of H3's; "
            f"pass {flag(component)}, or a --model that has one"
        )

    def require_before_download(self) -> None:
        """Refuse a repository that lacks a part of every clip, or offers several, before any other part is fetched."""
        for component in ("tokenizer", "text_encoder", "audio_vae") if isinstance(self._folder, Hub) else ():
            if self.place(component) is None:
                self.path(component)

    def find(self, name: str) -> Path | None:
        """A small file, at the model's top or in a partition's folder, the preferred one first."""
        for place in "", f"{PARTITIONS[self.partition]}/", *(f"{other}/" for other in PARTITIONS.values()):
            if self._folder and self._folder.has(place + name):
                return self._folder.file(place + name)
        return None

    def config(self, component: str) -> Path | None:
        names = places.component_folders(self._folder, component) if self._folder else []
        return self.find(f"{names[0]}/config.json") if names else None

    def weight_files(self) -> list[Path]:
        """Those on this machine, found without a download, with their configs and the tokenizer's."""
        paths = [path for given in self._overrides.values() for path in (given, *filter(_is_part, given.glob("*")))]
        if self._is_local and (folder := self._folder):
            for component in _COMPONENTS:
                names = places.comfy_files(folder, component) + places.component_folders(folder, component)
                names += [file for name in names for file in folder.files_in(name) if _is_part(file)]
                paths += [folder.root / name for name in names]
        return paths

    def _require_here(self, place: str, needed: Needed) -> None:
        hub = self._folder
        missing = hub.missing(hub.select(place, needed)) if isinstance(hub, Hub) else []
        if absent := [name for name in missing if name.endswith(WEIGHT_SUFFIXES)]:
            raise InputError(
                f"{absent[0]} of {self._model} is not on this machine, and planning downloads no weights; "
                "plan with --model synthetic, which has the released sizes, or run `h3gen download` first"
            )

    def _fits(self, name: str, component: str) -> bool:
        """People rename files, so the header decides. Where it cannot be read the name does, and opening says why."""
        assert self._folder
        is_text, shapes = component == "text_encoder", None
        if not isinstance(self._folder, Hub) and component != "preview_vae":
            shapes = self._header(self._folder.root / name, places.reads_text if is_text else bool)
        if shapes is None:
            return places.is_named_for(name, component)
        widths = [shape[-1] for key, shape in shapes.items() if key.endswith(text_file.ANCHORS)]
        return role_of(shapes) == component and (not is_text or self.text_width in widths)
