"""The file or folder that each component comes from: the one that its flag names, or else the model's own."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from ...engine.errors import InputError
from ...engine.weights.files import PICKLES, weight_files
from ..request import flag
from .folders import TOP, WEIGHT_SUFFIXES, Folder, Hub, Needed, check_model, open_folder
from .registry import TITLES
from .roles import header_of, holds

if TYPE_CHECKING:
    from ...engine.weights.loader import Weights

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


T = TypeVar("T")
_SMALL_PART = re.compile(r".*(config|index|token|vocab|merges).*\.(json|txt)|.*\.model")
Place = Path | str  # a path, or a name within the model


def _is_part(file: Path | str) -> bool:
    return str(file).endswith((*WEIGHT_SUFFIXES, "config.json", "index.json", "tokenizer.json", "vocab.json", ".txt"))


def files_of(path: Path, needed: Needed = bool) -> list[Path]:
    """List what opening a component at `path` reads: its weights, and the configs and vocabularies with them."""
    if not path.is_dir() and not _SMALL_PART.fullmatch(path.name):
        return [path, path.with_name("config.json")]
    folder = path if path.is_dir() else path.parent  # a tokenizer may be named by one of its files
    small = [file for file in folder.glob("[!.]*") if _SMALL_PART.fullmatch(file.name)]
    has_vocabulary = any(file.stem in ("tokenizer", "vocab") for file in small)
    if has_vocabulary and needed is bool and not (folder / "config.json").exists():  # a tokenizer, and no text encoder
        return small
    with suppress(InputError):
        return weight_files(folder, needed) + small
    nested = [folder / name for name in Folder(folder).files_in("") if _is_part(name)]  # as some releases keep them
    return small if has_vocabulary else nested


class Sources(NamedTuple):
    """Where a model's opened components came from."""

    files: list[Path]
    snapshot: Path | None  # of a hub model: the folder that holds its files, named after their commit


def text_width(header: "Weights") -> int | None:
    embeddings = (x for key, x in header.shapes.items() if key.endswith(("embed_tokens.weight", "token_embd.weight")))
    return next((shape[-1] for shape in embeddings if shape), None)


class Memo(dict[tuple[Any, ...], Any]):
    def once(self, key: tuple[Any, ...], make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
        return cast(T, self[key])


class Locator:
    """A family says where things are kept, and which it prefers among several."""

    places: FileLayout
    reads_text: Needed  # of the text encoder's tensors

    def __init__(
        self, model: str | Hub | None, overrides: dict[str, Path], announce: Callable[[str], None] = lambda _: None
    ) -> None:
        """`overrides` gives the components that come from elsewhere, by their flags' names."""
        self._model, self.overrides, self._announce = model, overrides, announce
        self._is_local = isinstance(model, str) and check_model(model)
        self.may_download = True  # weights; configs and vocabularies always are
        self._read_header = cache(header_of)
        self._handed_out: dict[Path, set[Needed]] = {}  # the components
        self._found: set[Path] = set()  # the small files
        for component in overrides:
            self.place(component)

    @cached_property
    def _folder(self) -> Folder | None:
        folder = open_folder(self._model, self._announce) if isinstance(self._model, str) else self._model
        if isinstance(folder, Hub):
            folder.licence = self.places.licence
        return folder

    @property
    def has_folders(self) -> bool:
        """Whether the model is in a layout that comes with configs."""
        return self._folder is not None and not self.places.is_comfy(self._folder)

    @property
    def hub(self) -> Hub | None:
        """The repository that the model's files are fetched from, if it is one."""
        return self._folder if isinstance(self._folder, Hub) else None

    def place(self, component: str) -> Place | None:
        """Nothing is fetched."""
        if (given := self.overrides.get(component)) is None:
            return self._own(component)
        if not isinstance(self._model, Hub) and given.exists():  # a download's flags name the repository's files
            return given
        if self._folder and (name := self.places.named(self._folder, component, given.as_posix())):
            return name
        raise InputError(f"there is no file or folder {given}; check {flag(component)}")

    def required(self, component: str) -> Place:
        if (place := self.place(component)) is None:
            raise InputError(self._lack(component))
        return place

    def places_of(self, component: str) -> list[Place]:
        """All that its flag stands for."""
        return [place] if (place := self.place(component)) else []

    def suited_folders(self, component: str) -> list[str]:
        names = self.places.component_folders(self._folder, component) if self._folder else []
        return [name for name in names if self._suits(name, component)]

    def path(self, component: str, needed: Needed = bool) -> Path:
        return self.fetched(self.required(component), needed)

    def fetched(self, place: Place, needed: Needed = bool) -> Path:
        self._handed_out.setdefault(self._local(place), set()).add(needed)
        if isinstance(place, Path):
            return place
        assert self._folder
        if not self.may_download:
            self._require_here(place, needed)
        return self._folder.component(place, needed)

    def require_before_download(self, *components: str) -> None:
        """Refuse a repository that lacks a part of every clip, or offers several, before any other part is fetched."""
        for component in components if isinstance(self._folder, Hub) else ():
            self.required(component)

    def find(self, name: str) -> Path | None:
        """A small file of the model."""
        if not (self._folder and self._folder.has(name)):
            return None
        self._found.add(self._local(name))
        return self._folder.file(name)

    def sources(self) -> Sources:
        """List the files that were handed out to be opened. Candidates that lost are not among them."""
        files = {file for path, tests in self._handed_out.items() for test in tests for file in files_of(path, test)}
        snapshot = self._folder.root if self._folder and not self._is_local else None
        return Sources(sorted(filter(Path.is_file, files | self._found)), snapshot)

    def lora(self, given: Path, component: str) -> Path | None:
        """The file that a name stands for in `loras/` of a model on this machine, unless it is a path."""
        if given.exists() or not (self._is_local and (folder := self._folder)):
            return None
        known, name = folder.files_in("loras"), given.as_posix()
        found = called(name, known, component) or called(f"{name}.safetensors", known, component)
        if known and not found:
            raise InputError(f"there is no file {given}, here or in {folder.root / 'loras'}; check the name")
        return folder.path(found) if found else None

    def config(self, component: str) -> Path | None:
        names = self.places.component_folders(self._folder, component) if self._folder else []
        return self.find(f"{names[0]}/config.json") if names else None

    def weight_files(self) -> list[Path]:
        """Those on this machine, found without a download, with their configs and the tokenizer's."""
        places = [place for name in self.overrides if isinstance(place := self.place(name), Path)]
        paths = [path for given in places for path in (given, *filter(_is_part, given.glob("*")))]
        if self._is_local and (folder := self._folder):
            for component in *self.places.shared, "tokenizer":
                names = self.places.candidates(folder, component)
                names += [file for name in names for file in folder.files_in(name) if _is_part(file)]
                paths += map(folder.path, names)
        return paths

    def _own(self, component: str) -> Place | None:
        """A folder before a file, since the layouts of one release hold the same weights."""
        if not (folder := self._folder):
            return None
        if suited := self.suited_folders(component):
            return suited[0]
        folders = self.places.component_folders(folder, component)
        files = [name for name in self.places.shared_files(folder, component) if self._fits(name, component)]
        names = narrowed(folders + files, lambda name: self._suits(name, component))
        if folders and names[0] == folders[0]:
            return names[0]
        # A pickle is found only so that opening it can say why it is not read.
        names = narrowed(names, lambda name: not name.lower().endswith(PICKLES), *self._wishes(component, names))
        return only(names, component)

    def _suits(self, name: str, component: str) -> bool:
        """Whether it was trained for the request at hand."""
        return True

    def _wishes(self, component: str, names: list[str]) -> list[Callable[[str], object]]:
        """What decides among files that fit and suit, the weightiest first."""
        return []

    def _fits(self, name: str, component: str) -> bool:
        """People rename files, so the header decides. Where it cannot be read the name does, and opening says why."""
        if header := self._header(name, component):
            return holds(header, self.places.family, component)
        return self.places.is_named_for(name, component)

    def _header(self, place: Place, component: str) -> "Weights | None":
        """Previews are too much alike to be known by theirs."""
        if component == "preview_vae" or (isinstance(place, str) and isinstance(self._folder, Hub)):
            return None
        return self._read_header(self._local(place), self.reads_text if component == "text_encoder" else bool)

    def _local(self, place: Place) -> Path:
        """Where it is, or will be once it is fetched."""
        return self._folder.path(place) if self._folder and isinstance(place, str) else Path(place)

    def _lack(self, component: str) -> str:
        return (
            f"the model {self._model or ''} has no {component} folder or file of {TITLES[self.places.family]}'s; "
            f"pass {flag(component)}, or a --model that has one"
        )

    def _require_here(self, place: str, needed: Needed) -> None:
        hub = self._folder
        missing = hub.missing(hub.select(place, needed)) if isinstance(hub, Hub) else []
        if absent := [name for name in missing if name.endswith(WEIGHT_SUFFIXES)]:
            raise InputError(
                f"{absent[0]} of {self._model} is not on this machine, and planning downloads no weights; plan with "
                f"--model synthetic:{self.places.family}, which has the released sizes, or run `h3gen download` first"
            )
