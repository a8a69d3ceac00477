"""An H3 model's components, each opened and checked from its headers when it is first needed."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint, open_component, understood
from ...engine.errors import InputError
from ...engine.files import read_json, user_path
from ...engine.keymap import stored_shapes
from ...vae.audio import audio_shapes, check_audio_weights
from ...vae.catalog import KINDS
from ...vae.sources import Source
from ..defaults import Defaults
from ..folders import ModelFolder
from ..tokenizers import ByteTokenizer, FolderTokenizer, Tokenizer
from . import keys
from .config import DEFAULTS, SHIFTS, TransformerConfig
from .random_models import RANDOM_MODELS, RandomModel
from .text import TextEncoder, text_shapes

_FOLDERS = {"fast_vae": "vae_fast"}  # where a component's folder is not named as its flag is


class Model:
    def __init__(self, name: str | None, overrides: dict[str, Path]) -> None:
        """`overrides` gives the components that come from elsewhere, by their flags' names."""
        self.named = name is not None or bool(os.environ.get("H3GEN_MODEL"))
        name = os.environ.get("H3GEN_MODEL") or "demo" if name is None else name
        self.name, self.overrides = name, overrides
        self._random = RANDOM_MODELS.get(name.lower())
        self._folder = None if self._random else ModelFolder(name)
        self.notices = [] if self.named else ["there is no --model and no H3GEN_MODEL, so the model is demo"]
        self._decoders: dict[str, Source] = {}

    def draws_noise(self, decoder: str) -> bool:
        """Whether that decoder's weights are random."""
        return self._drawn_decoder(KINDS[decoder].component) is not None

    @property
    def has_random_audio(self) -> bool:
        return self._drawn("audio_vae") is not None

    def weight_files(self) -> list[Path]:
        """Those on this machine, found without a download."""
        folders = [*self.overrides.values()]
        if not self._random:
            folders += [
                user_path(self.name) / name for name in ("transformer", "text_encoder", "vae", "audio_vae", "vae_fast")
            ]
        return [*folders, *(file for folder in folders for file in folder.glob("*.safetensors"))]

    @cached_property
    def defaults(self) -> Defaults:
        if self._random:
            return self._random.defaults
        stated = self._find("h3gen.json")
        return DEFAULTS.overridden_by(stated) if stated else DEFAULTS

    @cached_property
    def shifts(self) -> tuple[float, float]:
        video, audio = (self._shift(name) for name in SHIFTS)
        return video, audio

    @cached_property
    def transformer(self) -> tuple[TransformerConfig, Checkpoint]:
        if random := self._drawn("transformer"):
            stored = random.weights(stored_shapes(keys.transformer_shapes(random.transformer), keys.in_diffusers))
            return random.transformer, keys.transformer_weights(stored, random.transformer)
        with understood(self._path("transformer"), "H3's transformer"):
            stated, weights = self._open("transformer")
            config = TransformerConfig.from_diffusers(stated)
            return config, keys.transformer_weights(weights, config)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        if random := self._drawn("text_encoder"):
            return TextEncoder.checked(random.text_encoder, random.weights(text_shapes(random.text_encoder)))
        with understood(self._path("text_encoder"), "H3's text encoder"):
            return TextEncoder.checked(*self._open("text_encoder"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        drawn = self._drawn("tokenizer") and self._drawn("text_encoder")
        return ByteTokenizer() if drawn else FolderTokenizer(self._path("tokenizer"))

    @cached_property
    def audio_vae(self) -> tuple[dict[str, Any], Checkpoint]:
        if random := self._drawn("audio_vae"):
            return random.audio_vae, random.weights(audio_shapes(random.audio_vae))
        with understood(self._path("audio_vae"), "H3's audio VAE"):
            config, weights = self._open("audio_vae")
            check_audio_weights(config, weights)
            return config, weights

    def has_decoder(self, name: str) -> bool:
        component = KINDS[name].component
        return bool(self._drawn_decoder(component) or self._given(component))

    def decoder(self, name: str) -> Source:
        kind = KINDS[name]
        if kind.component not in self._decoders:
            random = self._drawn_decoder(kind.component)
            self._decoders[kind.component] = (
                random.decoder(kind.component)
                if random
                else kind.open(self._path(kind.component), partial(self._find, "vae/config.json"))
            )
        return self._decoders[kind.component]

    def _drawn(self, component: str) -> RandomModel | None:
        return None if component in self.overrides else self._random

    def _drawn_decoder(self, component: str) -> RandomModel | None:
        """A random decoder is nothing to check a real one against."""
        return None if {"vae", "fast_vae"} & self.overrides.keys() else self._drawn(component)

    def _find(self, name: str) -> Path | None:
        return self._folder.find(name) if self._folder else None

    def _given(self, component: str) -> Path | None:
        return self.overrides.get(component) or self._find(_FOLDERS.get(component, component))

    def _path(self, component: str) -> Path:
        if path := self._given(component):
            return path
        folder, flag = _FOLDERS.get(component, component), f"--{component.replace('_', '-')}"
        if component == "vae" and "fast_vae" in self.overrides:
            raise InputError("there is no full VAE; use --decoder fast, or pass --vae or a --model that has one")
        raise InputError(f"the model {self.name} has no {folder} folder; pass {flag}, or a --model that has one")

    def _open(self, component: str) -> tuple[dict[str, Any], Checkpoint]:
        return open_component(self._path(component), partial(self._find, f"{component}/config.json"))

    def _shift(self, name: str) -> float:
        path = self._find(f"{name}/scheduler_config.json")
        if self._folder and not path:
            self.notices.append(f"{self.name} has no {name} config, so the shift is H3's usual {SHIFTS[name]:g}")
        config = read_json(path) if path else {}
        shift = config.get("shift", SHIFTS[name])
        if not isinstance(shift, int | float) or not 0 < shift < 1e6 or config.get("stochastic_sampling"):
            raise InputError(f"h3gen samples by Euler's method with a positive shift; correct {path}")
        return float(shift)
