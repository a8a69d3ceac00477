"""Finding the file or folder of each component: the one that its flag names, or else the model's own."""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from ...engine.errors import InputError
from ...engine.weights.files import PICKLES, weight_files
from ..request import flag
from .detect import header_of, holds
from .file_layout import FileLayout, Location, Preference, match_name, preferred, single
from .folders import WEIGHT_SUFFIXES, Folder, Hub, Needed, is_local_folder, open_folder
from .registry import title_of

if TYPE_CHECKING:
    from ...engine.weights.loader import Weights

T = TypeVar("T")

_CONFIG_OR_VOCABULARY = re.compile(r".*(config|index|token|vocab|merges).*\.(json|txt)|.*\.model")
_MODEL_FILE_ENDINGS = *WEIGHT_SUFFIXES, "config.json", "index.json", "tokenizer.json", "vocab.json", ".txt"


class Sources(NamedTuple):
    """Where a model's opened components came from."""

    files: list[Path]
    snapshot: Path | None  # of a hub model: the folder that holds its files, named after their commit


class Memo(dict[Hashable, Any]):
    """Values that are made once, when they are first asked for."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
        return cast(T, self[key])


class Locator:
    """Finds and fetches one model's components. A family's subclass says which of several files it prefers.

    A shallow copy may prefer another transformer. It shares the folder, the headers and the list of sources.
    """

    layout: FileLayout
    reads_text: Needed  # picks the text encoder's tensors that a prompt passes through

    def __init__(
        self, model: str | Hub | None, overrides: dict[str, Path], announce: Callable[[str], None] = lambda _: None
    ) -> None:
        """`overrides` has the components that flags name. `announce` shows the licence and the downloads."""
        self._model, self.overrides = model, overrides
        self._is_local = isinstance(model, str) and is_local_folder(model)
        self.may_download = True  # of weights: configs and vocabularies are always fetched
        self._open_folder = cache(partial(_open_folder, model, self.layout.licence, announce))
        self._read_header = cache(header_of)
        self._searches = Memo()  # the results that a family chooses to remember
        self._used_components: dict[Path, set[Needed]] = {}
        self._used_small_files: set[Path] = set()
        for component in overrides:  # a flag that names nothing is refused at once
            self.locate(component)

    @property
    def hub(self) -> Hub | None:
        """The repository that the model's files are fetched from, if it is one."""
        return self._folder if isinstance(self._folder, Hub) else None

    @property
    def has_configs(self) -> bool:
        """Whether the model is in a layout that comes with configs, which ComfyUI's does not."""
        return self._folder is not None and not self.layout.is_comfy(self._folder)

    def locate(self, component: str) -> Location | None:
        """Find a component, without fetching it."""
        if (override := self.overrides.get(component)) is None:
            return self._search(component)
        if not isinstance(self._model, Hub) and override.exists():  # a download's flags name the repository's files
            return override
        if self._folder and (name := self.layout.find_named(self._folder, component, override.as_posix())):
            return name
        raise InputError(f"there is no file or folder {override}; check {flag(component)}")

    def require(self, component: str) -> Location:
        """Find a component, or say how to supply it."""
        if (location := self.locate(component)) is None:
            raise InputError(self._missing_message(component))
        return location

    def require_before_download(self, *components: str) -> None:
        """Refuse a repository that lacks one of these components, or offers several, before any other is fetched."""
        if self.hub:
            for component in components:
                self.require(component)

    def locations(self, component: str) -> list[Location]:
        """List all the files and folders that a component's flag stands for."""
        return [location] if (location := self.locate(component)) else []

    def suitable_folders(self, component: str) -> list[str]:
        """List the component's own folders, less those that were trained for another kind of request."""
        names = self.layout.component_folders(self._folder, component) if self._folder else []
        return [name for name in names if self._suits_request(name, component)]

    def path(self, component: str, needed: Needed = bool) -> Path:
        """Find a component, and fetch the shards that hold the `needed` tensors."""
        return self.fetch(self.require(component), needed)

    def fetch(self, location: Location, needed: Needed = bool) -> Path:
        """Return a location's path, downloading it if need be, and count it among the sources."""
        self._used_components.setdefault(self._local_path(location), set()).add(needed)
        if isinstance(location, Path):
            return location
        assert self._folder
        if not self.may_download:
            self._require_downloaded(location, needed)
        return self._folder.component(location, needed)

    def find(self, name: str) -> Path | None:
        """Fetch a small file of the model, such as a config, if there is one of that name."""
        if not (self._folder and self._folder.has(name)):
            return None
        self._used_small_files.add(self._local_path(name))
        return self._folder.file(name)

    def config(self, component: str) -> Path | None:
        """Fetch the model's own config of a component, for a weight file that comes without one."""
        names = self.layout.component_folders(self._folder, component) if self._folder else []
        return self.find(f"{names[0]}/config.json") if names else None

    def lora(self, name: Path, component: str) -> Path | None:
        """Find a LoRA by its name in `loras/` of a local model. A name that is a path already gives None."""
        if name.exists() or not (self._is_local and (folder := self._folder)):
            return None
        known, text = folder.files_in("loras"), name.as_posix()
        found = match_name(text, known, component) or match_name(f"{text}.safetensors", known, component)
        if known and not found:
            raise InputError(f"there is no file {name}, here or in {folder.root / 'loras'}; check the name")
        return folder.path(found) if found else None

    def sources(self) -> Sources:
        """List the files that were handed out to be opened. Candidates that lost are not among them."""
        used = self._used_components
        files = {file for path in used for needed in used[path] for file in files_of(path, needed)}
        snapshot = self._folder.root if self._folder and not self._is_local else None
        return Sources(sorted(filter(Path.is_file, files | self._used_small_files)), snapshot)

    def weight_files(self) -> list[Path]:
        """List every local file that the model might read, configs and vocabularies included. Nothing is fetched."""
        overrides = [path for name in self.overrides if isinstance(path := self.locate(name), Path)]
        paths = [path for override in overrides for path in (override, *filter(_is_model_file, override.glob("*")))]
        if self._is_local and (folder := self._folder):
            for component in *self.layout.shared, "tokenizer":
                names = self.layout.candidates(folder, component)
                names += [file for name in names for file in folder.files_in(name) if _is_model_file(file)]
                paths += map(folder.path, names)
        return paths

    # What a family overrides.

    def _search(self, component: str) -> Location | None:
        """Find the model's own component. A folder comes before a file, since a release's layouts hold one model."""
        if not (folder := self._folder):
            return None
        if suitable := self.suitable_folders(component):
            return suitable[0]
        folders = self.layout.component_folders(folder, component)
        files = [name for name in self.layout.shared_files(folder, component) if self._is_component(name, component)]
        names = preferred(folders + files, lambda name: self._suits_request(name, component))
        if folders and names[0] == folders[0]:
            return names[0]
        # A pickle is found only so that opening it can say why it is not read.
        names = preferred(names, lambda name: not name.lower().endswith(PICKLES), *self._preferences(component, names))
        return single(names, component)

    def _is_component(self, name: str, component: str) -> bool:
        """Tell whether a file holds this component: by its header, since people rename files, or else by its name."""
        if header := self._header(name, component):
            return holds(header, self.layout.family, component)
        return self.layout.is_named_for(name, component)

    def _suits_request(self, name: str, component: str) -> bool:
        """Tell whether a candidate was trained for the kind of request at hand."""
        return True

    def _preferences(self, component: str, names: list[str]) -> list[Preference]:
        """List the tests that decide among the remaining candidates, the weightiest first."""
        return [lambda name: not self._is_converted_copy(name, component, names)]

    def _missing_message(self, component: str) -> str:
        return (
            f"the model {self._model or ''} has no {component} folder or file of {title_of(self.layout.family)}'s; "
            f"pass {flag(component)}, or a --model that has one"
        )

    # Helpers.

    @property
    def _folder(self) -> Folder | None:
        return self._open_folder()

    def _header(self, location: Location, component: str) -> "Weights | None":
        """Read a local candidate's header. Preview decoders are too much alike to be known by theirs."""
        if component == "preview_vae" or (isinstance(location, str) and self.hub):
            return None
        return self._read_header(self._local_path(location), self.reads_text if component == "text_encoder" else bool)

    def _is_converted_copy(self, name: str, component: str, others: list[str]) -> bool:
        """Tell whether `convert` made this file from one of the others. The model then stays what it was before."""
        header = self._header(name, component)
        return header is not None and header.metadata.get("h3gen_source") in {Path(other).name for other in others}

    def _local_path(self, location: Location) -> Path:
        """Return where a location is on this machine, or will be once it is fetched."""
        return self._folder.path(location) if self._folder and isinstance(location, str) else Path(location)

    def _require_downloaded(self, name: str, needed: Needed) -> None:
        missing = hub.missing(hub.select(name, needed)) if (hub := self.hub) else []
        if absent := [file for file in missing if file.endswith(WEIGHT_SUFFIXES)]:
            raise InputError(
                f"{absent[0]} of {self._model} is not on this machine, and planning downloads no weights; plan with "
                f"--model synthetic:{self.layout.family}, which has the released sizes, or run `h3gen download` first"
            )


def files_of(path: Path, needed: Needed = bool) -> list[Path]:
    """List what opening a component at `path` reads: its weights, and the configs and vocabularies with them."""
    if not path.is_dir() and not _CONFIG_OR_VOCABULARY.fullmatch(path.name):
        return [path, path.with_name("config.json")]
    folder = path if path.is_dir() else path.parent  # a tokenizer may be named by one of its files
    small = [file for file in folder.glob("[!.]*") if _CONFIG_OR_VOCABULARY.fullmatch(file.name)]
    has_vocabulary = any(file.stem in ("tokenizer", "vocab") for file in small)
    if has_vocabulary and needed is bool and not (folder / "config.json").exists():  # a tokenizer, and no text encoder
        return small
    with suppress(InputError):
        return weight_files(folder, needed) + small
    if has_vocabulary:
        return small
    return [folder / name for name in Folder(folder).files_in("") if _is_model_file(name)]  # some releases nest them


def embedding_width(header: "Weights") -> int | None:
    """Return the width of a text encoder's token embeddings."""
    embeddings = (x for key, x in header.shapes.items() if key.endswith(("embed_tokens.weight", "token_embd.weight")))
    return next((shape[-1] for shape in embeddings if shape), None)


def _is_model_file(file: Path | str) -> bool:
    return str(file).endswith(_MODEL_FILE_ENDINGS)


def _open_folder(model: str | Hub | None, licence: str, announce: Callable[[str], None]) -> Folder | None:
    folder = open_folder(model, announce) if isinstance(model, str) else model
    if isinstance(folder, Hub):
        folder.licence = licence
    return folder
