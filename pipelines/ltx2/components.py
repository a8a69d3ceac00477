"""LTX-2's choice among a model's files. One file may hold several components, and a folder several versions."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from ...engine.errors import InputError
from ...engine.files import read_json
from ..models import components
from ..models.components import Memo, Place
from ..models.folders import WEIGHT_SUFFIXES
from ..models.places import narrowed
from ..models.roles import holds, is_converted_copy
from ..request import flag
from .marks import doubles_space, has, is_superseded, recipe_named, shares_latents, version_named, versions_of
from .places import PLACES, is_whole, reads_gemma

T = TypeVar("T")

# A component that no flag names is first looked for in the files of these, with which it was released.
_HOSTS = {
    "vae": ("transformer",),
    "audio_vae": ("transformer", "vae"),
    "vocoder": ("audio_vae",),
    "diffusion_vae": ("vae",),
}
_GEMMA_WIDTH = 3840


class Ltx2Locator(components.Locator):
    places = PLACES
    reads_text = staticmethod(reads_gemma)

    recipe: str | None = None  # the transformer to prefer

    @cached_property
    def _answers(self) -> Memo:
        """A model asks at every use, and each answer walks its folders."""
        return Memo()

    def place(self, component: str) -> Place | None:
        """A flag may name a saved pipeline, as upsamplers are often published, in place of the folder inside it."""
        place = self._remembered(super().place, component)
        if isinstance(place, Path) and (place / "model_index.json").is_file():
            inside = [place / name for name in self.places.folders.get(component, (component,))]
            suited = narrowed([str(x) for x in inside if x.is_dir()], lambda name: self._suits(Path(name), component))
            return Path(suited[0]) if suited else place
        return place

    def _remembered(self, ask: Callable[..., T], *about: Hashable) -> T:
        return self._answers.once((ask.__name__, self.recipe, *about), partial(ask, *about))

    def places_of(self, component: str) -> list[Place]:
        if component == "connectors" and "connectors" not in self.overrides:
            with suppress(InputError):
                return [*self.connectors()]
        return super().places_of(component) + (super().places_of("vocoder") if component == "audio_vae" else [])

    def beside_gemma(self) -> Place | None:
        """The folder of its weights, if its tokenizer is there too."""
        path = self.path("text_encoder", reads_gemma)
        folder = path if path.is_dir() else path.parent
        return folder if any(folder.glob("tokenizer.*")) else None

    def recipe_of(self, place: Place) -> str | None:
        """By the transformer's name, or by the diffusers folder around it."""
        path = self._local(place)
        if path.name == "transformer_full":
            return "dev"
        if path.name != "transformer":
            header = self._header(place, "transformer")
            return (header.metadata.get("h3gen_recipe") if header else None) or recipe_named(path.name)
        if self._beside(place, "transformer_full"):
            return "distilled"
        if scheduler := self._beside(place, "scheduler/scheduler_config.json"):
            config = scheduler if isinstance(scheduler, Path) else self.find(scheduler)
            return "dev" if config and read_json(config).get("use_dynamic_shifting") else "distilled"
        return None

    def versions(self, place: Place, component: str) -> tuple[str, ...]:
        return self._remembered(self._versions, place, component)

    def _versions(self, place: Place, component: str) -> tuple[str, ...]:
        header = self._header(place, component)
        if not header and component == "transformer" and (path := self.find(f"{place}/config.json")):  # on the hub
            config = read_json(path)
            return ("2.0" if not config.get("gated_attn") else "2.3" if config.get("ff_bias", True) else "2.5",)
        return versions_of(self._local(place).name, header, component)

    def connectors(self) -> tuple[Place, Place]:
        """The places of their blocks and of the text projection, which are often kept apart."""
        return self._remembered(self._connectors)

    def _connectors(self) -> tuple[Place, Place]:
        given = self.place("connectors") if "connectors" in self.overrides else None
        transformer = self.place("transformer")
        beside = self._beside(transformer, "connectors") if isinstance(transformer, Path) else None

        def first(pattern: str, *others: Callable[[], Place | None]) -> Place:
            for find in lambda: given, lambda: transformer, lambda: beside, *others, lambda: self._own("connectors"):
                if (place := find()) and self._is_source(place, pattern, trusted=place == given):
                    return place
            raise InputError(self._lack("connectors" if "learnable" in pattern else "text_projection"))

        def gemma() -> Place | None:
            return self.place("text_encoder") if self.version() == "2.5" else None

        return first(r"learnable_registers"), first(r"aggregate_embed|text_proj_in", gemma)

    def _is_source(self, place: Place, pattern: str, *, trusted: bool) -> bool:
        """Of one part of the connectors. A file that should be, and cannot be read, is: opening it says why."""
        name = self._local(place).name
        is_named = trusted or name == "connectors" or self.places.is_named_for(name, "connectors")
        if header := self._header(place, "text_encoder" if "gemma" in name.lower() else "connectors"):
            return has(header, pattern) or (trusted and not holds(header, "ltx2", "connectors"))
        if is_whole(str(place)):
            return True
        if "learnable" in pattern:
            return "projection" not in name if is_named else is_file(place) and self.version() != "2.0"
        return is_named or "with-proj" in name

    def _own(self, component: str) -> Place | None:
        for host in _HOSTS.get(component, ()):
            with suppress(InputError):  # where there are several, a decoder has no need to choose one
                if (place := self.place(host)) and (found := self._with(place, component)):
                    return found
        return super()._own(component)

    def _with(self, host: Place, component: str) -> Place | None:
        if not is_file(host):
            return self._beside(host, "vocoder") if component == "vocoder" else None
        if header := self._header(host, component):
            return host if holds(header, "ltx2", component) else None
        return host if component == "vocoder" or (component != "diffusion_vae" and is_whole(str(host))) else None

    def _beside(self, place: Place, name: str) -> Place | None:
        """In the same diffusers folder."""
        if isinstance(place, str):
            return name if self._folder and self._folder.has(name) else None
        return path if place.is_dir() and (path := place.absolute().parent / name).exists() else None

    def version(self) -> str | None:
        """The transformer's, if one is settled."""
        with suppress(InputError):
            if (place := self.place("transformer")) and len(found := self.versions(place, "transformer")) == 1:
                return found[0]
        return None

    def _suits(self, name: Place, component: str) -> bool:
        return component != "transformer" or self.recipe is None or self.recipe_of(name) in (self.recipe, None)

    def _fits(self, name: str, component: str) -> bool:
        if component == "distilled_lora":
            return self.places.is_named_for(name, component) and version_named(name) == self.version()
        if component == "connectors":  # Gemma's file is asked apart
            return super()._fits(name, component) and not holds(self._header(name, component), "ltx2", "text_encoder")
        header = self._header(name, component) if component == "upsampler" else None
        return super()._fits(name, component) and (not header or doubles_space(header.shapes))

    def _wishes(self, component: str, names: list[str]) -> list[Callable[[str], object]]:
        def is_newest(name: str) -> bool:
            return not is_superseded(name, names)

        def is_original(name: str) -> bool:
            return not is_converted_copy(self._header(name, component), names)

        if component == "transformer":
            return [
                lambda name: self.recipe_of(name) == self.recipe if self.recipe else self.recipe_of(name) != "dev",
                is_original,
                is_newest,
            ]
        header, version = partial(self._header, component=component), self.version()
        wishes: list[Callable[[str], object]] = []
        if version:
            wishes.append(lambda name: shares_latents(version, self.versions(name, component)))
            wishes.append(lambda name: version in self.versions(name, component))
        wishes.append(lambda name: not holds(header(name), "ltx2", "transformer"))
        if component == "connectors" and (transformer := self.place("transformer")):
            wishes.append(lambda name: recipe_named(name) == self.recipe_of(transformer))
        if component == "text_encoder":
            wishes.append(lambda name: holds(header(name), "ltx2", "connectors"))
            wishes.append(lambda name: (found := header(name)) and components.text_width(found) == _GEMMA_WIDTH)
        return [*wishes, is_original, is_newest]

    def _lack(self, component: str) -> str:
        later = self.version() == "2.5"
        gemma = "gemma4-12b-with-proj-ltx-2.5" if later else "google/gemma-3-12b-it-qat-q4_0-unquantized"
        if component == "vae" and self._folder and self.place("diffusion_vae"):
            return "the only video VAE has the diffusion decoder; use --decoder diffusion, or give --vae the conv one"
        if component == "text_projection" and not later:
            return self._lack("connectors")
        if component == "text_projection":
            place = self.required("text_encoder")
            return (
                f"LTX-2.5's text projection comes in its own Gemma, {gemma}, and {place} lacks it; "
                "pass that Gemma as --text-encoder, or the projection as --connectors"
            )
        what = {
            "text_encoder": f"Gemma ({gemma})",
            "tokenizer": "Gemma's tokenizer folder",
            "connectors": "the file with its connectors or its text projection",
            "vocoder": "a file that has both the audio VAE and the vocoder",
            "upsampler": "the spatial x2 upscaler of its version, or use --stages 1",
            "preview_vae": "taeltx_2 (for 2.0) or taeltx2_3",
        }.get(component, "its file or folder")
        return f"this LTX-2 model has no {component.replace('_', ' ')}; pass {flag(component)} {what}"


def is_file(place: Place) -> bool:
    return place.is_file() if isinstance(place, Path) else place.lower().endswith(WEIGHT_SUFFIXES)
