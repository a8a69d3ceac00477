"""What the families' models share: components that are found, or drawn at random, when they are first needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ...engine.files import PathLike
from ...engine.weights.files import weight_files
from ...engine.weights.keymap import ConfigFinder
from ..request import Defaults, Request, parse_lora
from .folders import WEIGHT_SUFFIXES, Hub, Needed
from .locate import Locator, Sources
from .roles import in_role

T = TypeVar("T")
Found = TypeVar("Found", bound=Locator)
Random = TypeVar("Random")


class Download(NamedTuple):
    """The files that a request still needs from the hub."""

    hub: Hub
    names: list[str]
    transformer: str  # its name, whether or not it is among them
    transformer_bytes: int


class ModelBase(Generic[Found, Random]):
    def __init__(self, name: str, components: Found, random: Random | None) -> None:
        """`random` draws the components that no flag gives, for a model that has no files."""
        self.name, self.overrides, self.named = name, components.overrides, True
        self.name_notices: list[str] = []
        self._components, self._synthetic = components, random

    @contextmanager
    def without_downloads(self) -> Iterator[None]:
        """Weights that only the hub has are refused."""
        self._components.may_download = False
        try:
            yield
        finally:
            self._components.may_download = True

    def download_of(self, components: dict[str, Needed]) -> Download | None:
        """What opening these components would fetch, if that is any weights. Only the shards' indexes are fetched."""
        found = self._components
        if not (found.may_download and (hub := found.hub)):
            return None
        places = {name: found.places_of(name) or [found.required(name)] for name in components}
        names = [
            file
            for name, needed in components.items()
            for place in places[name]
            if isinstance(place, str)
            for file in hub.select(place, needed)
        ]
        missing = hub.missing(dict.fromkeys(names))
        if not any(name.endswith(WEIGHT_SUFFIXES) for name in missing):
            return None
        if isinstance(place := places["transformer"][0], str):
            return Download(hub, missing, place, hub.size(hub.select(place, bool)))
        return Download(hub, missing, place.name, sum(file.stat().st_size for file in weight_files(place, bool)))

    @property
    def has_synthetic_transformer(self) -> bool:
        return self._synthetic_for("transformer") is not None

    @property
    def lacks_audio(self) -> bool:
        """Whether the audio VAE is random, or the model is only the files that flags name, and none is that."""
        return self._synthetic_for("audio_vae") is not None or not (self.named or self._components.place("audio_vae"))

    def weight_files(self) -> list[Path]:
        return self._components.weight_files()

    def sources(self) -> Sources:
        """The files and the hub commit that the components opened so far came from."""
        return self._components.sources()

    def add_source(self, path: Path, needed: Needed) -> None:
        """Count among the model's sources a checkpoint that some tensors are borrowed from."""
        self._components.fetched(path, needed)

    def with_own_loras(self, request: Request) -> Request:
        """With a path for each LoRA that it names within the model."""

        def located(spec: PathLike, component: str) -> PathLike:
            lora = parse_lora(spec)
            path = self._components.lora(lora.path, component)
            return str(lora._replace(path=path)) if path else spec

        loras, distilled = [located(spec, "loras") for spec in request.loras], request.distilled_lora
        return replace(request, loras=loras, distilled_lora=distilled and located(distilled, "distilled_lora"))

    def find(self, name: str) -> Path | None:
        """A small file of the model, if it has one."""
        return self._components.find(name)

    def _stated(self, defaults: Defaults) -> Defaults:
        stated = self.find("h3gen.json")
        return defaults.overridden_by(stated) if stated else defaults

    def _synthetic_for(self, component: str) -> Random | None:
        return None if component in self.overrides else self._synthetic

    def _open(self, component: str, opener: Callable[[Path, ConfigFinder], T], needed: Needed = bool) -> T:
        path = self._components.path(component, needed)
        with in_role(path, self._components.places.family, component):
            return opener(path, partial(self._components.config, component))
