"""An LTX-2 model's components, each found, opened and checked from its headers when it is first needed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...engine.errors import InputError
from ...engine.files import user_path
from ...engine.measure.record import log
from ...engine.weights.checkpoint import Checkpoint
from ...engine.weights.keymap import Component, ConfigFinder
from ...vae.catalog import LTX2_DECODERS
from ...vae.decoder import DecoderFile
from ...vae.ltx2.audio import open_audio_vae, open_vocoder
from ...vae.ltx2.checkpoint import open_encoder
from ..models.detect import model_name
from ..models.locate import Memo, Place
from ..models.model import ModelBase
from ..models.roles import in_role
from ..request import Defaults, flag
from ..text.tokenizers import ByteTokenizer, FolderTokenizer, Tokenizer
from . import synthetic
from .checkpoint import Ltx2TransformerFile, open_transformer
from .config import Ltx2Config
from .connectors import open_connectors
from .files import Ltx2Locator, is_file, reads_gemma, shares_latents
from .gemma import Gemma, open_gemma
from .synthetic import Ltx2Synthetic
from .upsampler import open_upsampler

T = TypeVar("T")

DEFAULTS = Defaults(
    size=(768, 512), frames=121, steps=8, trained_frames=(9, 481), trained_pixels=(256 * 256, 3840 * 2176)
)
_RANDOM_NOTICE = "the synthetic model has random weights: it is for timing, and draws noise"
_LATENT_BOUND = "vae", "diffusion_vae"


class Ltx2Model(ModelBase[Ltx2Locator, Ltx2Synthetic]):
    def __init__(self, name: str | None, overrides: dict[str, Path]) -> None:
        """With no name, or that of the transformer's file, flags give the components that it does not hold."""
        name = folder = model_name(name)
        random = Ltx2Synthetic() if name and name.lower() == synthetic.NAME else None
        if name and (file := user_path(name)).is_file() and overrides.get("transformer", file) == file:
            folder, overrides = None, overrides | {"transformer": file}
        components = Ltx2Locator(None if random else folder, overrides, log.warning)
        super().__init__(name or str(overrides.get("transformer", "LTX-2")), components, random)
        self.named = name is not None
        self._opened = Memo()  # by place, since the files that go with one transformer may not suit another

    def select(self, recipe: str | None) -> None:
        """Take the transformer that was trained for this recipe, where the model has both."""
        self._components.recipe = recipe
        self._components.require_before_download("transformer", "text_encoder", "audio_vae")

    @property
    def version(self) -> str:
        return self._transformer_file.version

    @property
    def recipe(self) -> str | None:
        """The one that the transformer was trained for, if anything tells."""
        if self.has_synthetic_transformer:
            return "distilled"
        return self._components.recipe_of(self._components.required("transformer"))

    @property
    def gemma_version(self) -> str | None:
        return self._transformer_file.gemma_version

    @property
    def notices(self) -> list[str]:
        """About the components opened so far."""
        places = [key for key in self._opened if key[0] != "transformer"]
        if len(places) == len(self._opened):
            return self.name_notices
        used = dict.fromkeys(name for name, *_ in places if name != "text_encoder")
        return self.name_notices + self.file_notices + list(dict.fromkeys(filter(None, map(self._mismatch, used))))

    @property
    def file_notices(self) -> list[str]:
        return self._transformer_file.notices

    @property
    def facts(self) -> dict[str, Any]:
        """For the run record: the transformer's file and how it was read."""
        return self._transformer_file.facts | {"version": self.version, "trained_for": self.recipe}

    @property
    def defaults(self) -> Defaults:
        return self.defaults_for(stages=1, steps=DEFAULTS.steps)

    def defaults_for(self, stages: int, steps: int) -> Defaults:
        """A recipe's, where the model states none of its own. The first of two stages has the size of a lone one."""
        usual = replace(DEFAULTS, size=(stages * DEFAULTS.size[0], stages * DEFAULTS.size[1]), steps=steps)
        return replace(usual, notice=_RANDOM_NOTICE) if self._synthetic else self._stated(usual)

    @property
    def text_length(self) -> int:
        return self.defaults.text_length

    @property
    def transformer(self) -> tuple[Ltx2Config, Checkpoint]:
        return self._transformer_file.config, self._transformer_file.weights

    @property
    def text_encoder(self) -> Gemma:
        return self._component("text_encoder", open_gemma, Ltx2Synthetic.text_encoder)

    @property
    def tokenizer(self) -> Tokenizer:
        """Its flag's, the one inside Gemma's file, a diffusers folder's, the one beside Gemma's weights, or any."""
        components = self._components
        if "tokenizer" not in self.overrides:
            if self._synthetic_for("text_encoder"):
                return ByteTokenizer()
            if self.text_encoder.tokenizer:
                return self.text_encoder.tokenizer
        own = "tokenizer" in self.overrides or components.has_folders  # a ComfyUI folder's may be another model's
        place = (own and components.place("tokenizer")) or components.beside_gemma() or components.required("tokenizer")

        def opened() -> Tokenizer:
            tokenizer = FolderTokenizer(components.fetched(place))
            if tokenizer.declares("<|vision_start|>"):  # its ids would all fit Gemma's vocabulary
                raise InputError(f"the tokenizer in {place} is Qwen's, which H3 uses; give Gemma's with --tokenizer")
            return tokenizer

        return self._opened.once(("text_encoder", "tokenizer", place), opened)

    @property
    def connectors(self) -> Component:
        random = self._synthetic_for("connectors")
        places = () if random else self._components.connectors()

        def opened() -> Component:
            if random:
                return random.part("connectors")
            blocks, projection = map(self._components.fetched, places)
            with in_role(blocks, "ltx2", "connectors"):
                model_config = partial(self._components.config, "connectors")
                return open_connectors(blocks, projection, lambda: self.text_encoder.width, model_config)

        config, weights = self._opened.once(("connectors", *places), opened)
        widths = tuple(weights.shapes[f"{stream}_connector.learnable_registers"][1] for stream in ("video", "audio"))
        if widths != self.transformer[0].text_widths:
            raise InputError(f"{weights.name} has the connectors of another version; give --connectors this one's")
        return config, weights

    @property
    def upsampler(self) -> Component:
        config, weights = self._component("upsampler", open_upsampler, lambda random: random.part("upsampler"))
        if (channels := config["in_channels"]) != (wanted := self.transformer[0].video_channels):
            raise InputError(f"{weights.name} takes {channels} channels, not {wanted}; give --upsampler this model's")
        return config, weights

    @property
    def video_encoder(self) -> Component:
        """Both video VAEs have it, though diffusers keeps it with the convolutional decoder alone."""
        return self._component(self.own_vae, open_encoder, lambda random: random.part("encoder"))

    @property
    def statistics(self) -> Checkpoint:
        """Weights that hold those of the video latents."""
        return self.decoder("full" if self.own_vae == "vae" else "diffusion").weights

    @property
    def audio_vae(self) -> Component:
        return self._component("audio_vae", open_audio_vae, lambda random: random.part("audio_vae"))

    @property
    def vocoder(self) -> Component:
        return self._component("vocoder", open_vocoder, lambda random: random.part("vocoder"))

    @property
    def distilled_lora(self) -> Path | None:
        """The one for this version, if the model has it."""
        place = self._components.place("distilled_lora")
        return self._components.fetched(place) if place else None

    def has(self, component: str) -> bool:
        return bool(self._synthetic_for(component) or self._components.place(component))

    def has_decoder(self, name: str) -> bool:
        return self.has(LTX2_DECODERS[name].component)

    def draws_noise(self, decoder: str) -> bool:
        """Whether that decoder's weights are random."""
        return self._synthetic_for(LTX2_DECODERS[decoder].component) is not None

    def decoder(self, name: str) -> DecoderFile:
        component = LTX2_DECODERS[name].component
        return self._component(component, LTX2_DECODERS[name].open, lambda random: random.decoder(component))

    def require_decoder_for(self, decoder: str, version: str) -> None:
        """Of latents that this version made."""
        if (component := LTX2_DECODERS[decoder].component) in _LATENT_BOUND:
            self._require_latents_of(component, version)

    @property
    def own_vae(self) -> str:
        """The component whose file defines the latents."""
        given = self.overrides.get("diffusion_vae")
        conv = "vae" in self.overrides or (not (given and given.is_file()) and self.has("vae"))
        return "vae" if conv or not self.has("diffusion_vae") else "diffusion_vae"

    @property
    def _transformer_file(self) -> Ltx2TransformerFile:
        return self._component("transformer", open_transformer, Ltx2Synthetic.transformer_file)

    def _synthetic_for(self, component: str) -> Ltx2Synthetic | None:
        """A random decoder is nothing to check a real one against."""
        together = _LATENT_BOUND if component in _LATENT_BOUND else ("audio_vae",) if component == "vocoder" else ()
        return None if self.overrides.keys() & together else super()._synthetic_for(component)

    def _component(self, name: str, opener: Callable[[Path, ConfigFinder], T], draw: Callable[[Ltx2Synthetic], T]) -> T:
        if random := self._synthetic_for(name):
            return self._opened.once((name, opener), lambda: draw(random))
        place, needed = self._components.required(name), reads_gemma if name == "text_encoder" else bool
        opened = self._opened.once((name, opener, place), lambda: self._open(name, opener, needed))
        if name == "transformer" or name in _LATENT_BOUND:
            self._require_one_latent_space()
        return opened

    def _require_one_latent_space(self) -> None:
        used = {name for name, *_ in self._opened}
        for name in used & {*_LATENT_BOUND} if "transformer" in used else ():
            place, _, version = self._versions(name)
            if place and version:
                self._require_latents_of(name, version)

    def _require_latents_of(self, component: str, version: str) -> None:
        """It has been opened, so even the hub's has a header to tell by."""
        components = self._components
        place = components.place(component)
        if place and not shares_latents(version, components.versions(components.fetched(place), component)):
            raise InputError(
                f"{place} cannot decode the latents of LTX-{version}; give {flag(component)} that version's"
            )

    def _mismatch(self, component: str) -> str | None:
        place, versions, version = self._versions(component)
        if place and version and version not in versions:
            return (
                f"{place} seems to be for LTX-{versions[0]}, and the transformer is {version}; check {flag(component)}"
            )
        return None

    def _versions(self, component: str) -> tuple[Place | None, tuple[str, ...], str | None]:
        """A component's place and what it may be of, and the transformer's version."""
        components = self._components
        place = components.connectors()[1] if component == "connectors" and not self._synthetic_for(component) else None
        place = place or components.place(component)
        if isinstance(place, str) and not is_file(place):  # the folders of one model belong together
            place = None
        return place, components.versions(place, component) if place else (), components.version()
