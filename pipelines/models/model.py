"""A model of any family: components that are found, or synthesised, and opened when they are first needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ...engine.files import PathLike
from ...engine.weights.checkpoint import Checkpoint
from ...engine.weights.files import weight_files
from ...engine.weights.keymap import Component, ConfigFinder
from ...vae.decoder import DecoderFile
from ..request import Defaults, Request, parse_lora
from .detect import explaining_wrong_file
from .file_layout import Location
from .folders import WEIGHT_SUFFIXES, Hub, Needed
from .locate import Locator, Memo, Sources

T = TypeVar("T")
LocatorT = TypeVar("LocatorT", bound=Locator)
SyntheticT = TypeVar("SyntheticT")

Opener = Callable[[Path, ConfigFinder], T]  # opens a component from its headers, and checks it


class Download(NamedTuple):
    """The files that a request still needs from the hub."""

    hub: Hub
    names: list[str]
    transformer: str  # its name, whether or not it is among them
    transformer_bytes: int


class ModelBase(ABC, Generic[LocatorT, SyntheticT]):
    """A model's components. Opening one reads and checks its headers, and no weights."""

    def __init__(self, name: str, locator: LocatorT, synthetic: SyntheticT | None, *, named: bool) -> None:
        """`synthetic` stands in for the components that no flag names, in a model that has no files."""
        self.name, self.overrides = name, locator.overrides
        self.named = named  # by --model or H3GEN_MODEL, and not only by its components' flags
        self.name_notices: list[str] = []  # those that hold for every request
        self._locator, self._synthetic = locator, synthetic
        self._opened = Memo()

    # What a family supplies.

    @abstractmethod
    def for_request(self, request: Request) -> Self:
        """Return this model with the transformer that was trained for the request. `self` stays as it was."""

    def for_latents(self, request: Mapping[str, Any]) -> Self:
        """Return this model with the decoders that go with saved latents, given the request that they record."""
        return self

    @property
    @abstractmethod
    def transformer(self) -> tuple[Any, Checkpoint]:
        """The transformer's config and its tensors."""

    @property
    @abstractmethod
    def defaults(self) -> Defaults:
        """The size, length and steps of a request that states none."""

    @property
    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The transformer's file and how it was read, for the run record."""

    @property
    @abstractmethod
    def notices(self) -> list[str]:
        """What the user should know of the transformer, and of the other components opened so far."""

    @property
    @abstractmethod
    def audio_vae(self) -> Component: ...

    @abstractmethod
    def has_decoder(self, name: str) -> bool: ...

    @abstractmethod
    def decoder(self, name: str) -> DecoderFile: ...

    @abstractmethod
    def draws_noise(self, decoder: str) -> bool:
        """Tell whether that decoder is synthetic, so that its frames are noise."""

    # What all families share.

    @property
    def has_synthetic_transformer(self) -> bool:
        return self._synthetic_for("transformer") is not None

    @property
    def lacks_audio(self) -> bool:
        """Whether the audio VAE is synthetic, or is not among the files of a model that only flags make up."""
        return self._synthetic_for("audio_vae") is not None or not (self.named or self._locator.locate("audio_vae"))

    def find(self, name: str) -> Path | None:
        """Fetch a small file of the model, such as a config, if there is one of that name."""
        return self._locator.find(name)

    def weight_files(self) -> list[Path]:
        """List every local file that the model might read."""
        return self._locator.weight_files()

    def sources(self) -> Sources:
        """List the files and the hub commit that the components opened so far came from, for any request."""
        return self._locator.sources()

    def add_source(self, path: Path, needed: Needed) -> None:
        """Count among the model's sources a checkpoint that some tensors are borrowed from."""
        self._locator.fetch(path, needed)

    def with_own_loras(self, request: Request) -> Request:
        """Return the request with a path for each LoRA that it names within the model's `loras/`."""

        def located(spec: PathLike, option: str) -> PathLike:
            lora = parse_lora(spec)
            path = self._locator.lora(lora.path, option)
            return str(lora._replace(path=path)) if path else spec

        loras, distilled = [located(spec, "loras") for spec in request.loras], request.distilled_lora
        return replace(request, loras=loras, distilled_lora=distilled and located(distilled, "distilled_lora"))

    @contextmanager
    def without_downloads(self) -> Iterator[None]:
        """Refuse weights that only the hub has, in this model and in those that `for_request` gives meanwhile."""
        self._locator.may_download = False
        try:
            yield
        finally:
            self._locator.may_download = True

    def download_of(self, components: dict[str, Needed]) -> Download | None:
        """Work out what opening these components would fetch, if that is any weights. Only indexes are fetched."""
        locator = self._locator
        if not (locator.may_download and (hub := locator.hub)):
            return None
        locations = {name: locator.locations(name) or [locator.require(name)] for name in components}
        names = [
            file
            for name, needed in components.items()
            for location in locations[name]
            if isinstance(location, str)
            for file in hub.select(location, needed)
        ]
        missing = hub.missing(dict.fromkeys(names))
        if not any(name.endswith(WEIGHT_SUFFIXES) for name in missing):
            return None
        if isinstance(transformer := locations["transformer"][0], str):
            return Download(hub, missing, transformer, hub.size(hub.select(transformer, bool)))
        size = sum(file.stat().st_size for file in weight_files(transformer, bool))
        return Download(hub, missing, transformer.name, size)

    def _sibling(self) -> Self:
        """Copy the model, so that the copy may prefer another transformer. Both share every file that either opens."""
        sibling = copy(self)
        sibling._locator = copy(self._locator)
        return sibling

    def _synthetic_for(self, component: str) -> SyntheticT | None:
        """Return the synthetic model, if this component comes from it."""
        return None if component in self.overrides else self._synthetic

    def _component(
        self, name: str, opener: Opener[T], synthesise: Callable[[SyntheticT], T], needed: Needed = bool
    ) -> T:
        """Open a component, or synthesise it if the model has no file for it. Either is done once."""
        if synthetic := self._synthetic_for(name):
            return self._opened.once((name, opener), lambda: synthesise(synthetic))
        return self._open(name, opener, needed)

    def _open(self, component: str, opener: Opener[T], needed: Needed = bool) -> T:
        """Open a component's file or folder, once for each location that the component is found in."""
        location = self._locate(component)

        def open_file() -> T:
            path = self._locator.fetch(location, needed)
            with explaining_wrong_file(path, self._locator.layout.family, component):
                return opener(path, partial(self._locator.config, component))

        return self._opened.once((component, opener, location), open_file)

    def _locate(self, component: str) -> Location:
        return self._locator.require(component)

    def _with_stated_defaults(self, defaults: Defaults) -> Defaults:
        """Override the defaults with those in the model's h3gen.json, if it has one."""
        stated = self.find("h3gen.json")
        return defaults.overridden_by(stated) if stated else defaults
