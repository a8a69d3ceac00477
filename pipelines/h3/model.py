"""An H3 model's components, each found, opened and checked from its headers when it is first needed."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...engine.errors import InputError, choice
from ...engine.files import read_json
from ...engine.measure.record import log
from ...engine.weights.checkpoint import Checkpoint
from ...engine.weights.keymap import Component
from ...vae.catalog import H3_DECODERS
from ...vae.decoder import DecoderFile
from ...vae.h3.audio import audio_shapes, open_audio
from ...vae.h3.checkpoint import open_encoder
from ..models.detect import model_name
from ..models.model import ModelBase
from ..request import Defaults
from ..text.tokenizers import ByteTokenizer, FolderTokenizer, Tokenizer
from . import files
from .checkpoint import QKV_LAYOUTS, H3TransformerFile, open_transformer
from .config import DEFAULTS, SHIFTS, H3Config
from .encoders import audio_encoder_shapes, video_encoder_shapes, vision_shapes
from .files import PARTITIONS, H3Locator
from .synthetic import SYNTHETIC_MODELS, H3Synthetic
from .text import TextEncoder, open_text_encoder, open_vision_tower, text_shapes

DEMO = Path(__file__).with_name("demo")


class H3Model(ModelBase[H3Locator, H3Synthetic]):
    def __init__(self, name: str | None, overrides: dict[str, Path], qkv_layout: str = "auto") -> None:
        self._qkv_layout = choice("--qkv-layout", qkv_layout, QKV_LAYOUTS)
        given = model_name(name)
        # The demo never fills in for files that flags name: its configs would be taken for theirs.
        chosen = "demo" if given is None and not overrides else given
        name = str(next(iter(overrides.values()))) if chosen is None else chosen
        random = SYNTHETIC_MODELS.get(name.lower())
        folder = None if random else str(DEMO) if name.lower() == "demo" else chosen
        super().__init__(name, H3Locator(folder, overrides, log.warning), random)
        self.named = given is not None
        if chosen != given:
            self.name_notices.append("there is no --model and no H3GEN_MODEL, so the model is demo")
        self._transformers: dict[Path | str | None, H3TransformerFile] = {}  # by place
        self._place: Path | str | None = None  # of the transformer
        self._decoders: dict[str, DecoderFile] = {}

    def select(self, *, references: bool) -> None:
        """Take the transformer that was trained for this kind of request."""
        self._components.partition = "ref2va" if references else "fl2va"
        self._components.require_before_download("tokenizer", "text_encoder", "audio_vae")
        self._place = self._components.place("transformer")

    @property
    def notices(self) -> list[str]:
        """About the components opened so far."""
        if self._place not in self._transformers:
            return self.name_notices
        notices, wanted = self.name_notices + self.file_notices, self._components.partition
        if self.partition not in (None, wanted):
            notices.append(
                f"the transformer seems to be {PARTITIONS[self.partition]}, and a request "
                f"{'with' if wanted == 'ref2va' else 'without'} references is meant for {PARTITIONS[wanted]}; "
                "quality may suffer unless --transformer names that one"
            )
        return notices

    @property
    def file_notices(self) -> list[str]:
        """About the transformer's file alone, whatever it is used for."""
        return self._transformer_file().notices

    @property
    def facts(self) -> dict[str, Any]:
        """For the run record: the transformer's file and how it was read."""
        return self._transformer_file().facts

    @property
    def partition(self) -> str | None:
        return self.facts.get("partition")

    def draws_noise(self, decoder: str) -> bool:
        """Whether that decoder's weights are random."""
        return self._synthetic_decoder(H3_DECODERS[decoder].component) is not None

    @cached_property
    def defaults(self) -> Defaults:
        return self._synthetic.defaults if self._synthetic else self._stated(DEFAULTS)

    @cached_property
    def shifts(self) -> tuple[float, float]:
        return self._shift("scheduler", "video"), self._shift("audio_scheduler", "audio")

    @property
    def transformer(self) -> tuple[H3Config, Checkpoint]:
        file = self._transformer_file()
        return file.config, file.weights

    @cached_property
    def text_encoder(self) -> TextEncoder:
        if random := self._synthetic_for("text_encoder"):
            return TextEncoder.checked(random.text_encoder, random.weights(text_shapes(random.text_encoder)))
        self._components.text_width = self._text_width
        encoder, doubt = self._open("text_encoder", open_text_encoder, files.reads_text)
        if doubt and self._is_full_size:
            self.name_notices.append(f"{encoder.weights.name} {doubt}, so it may be another Qwen; check --text-encoder")
        return encoder

    @cached_property
    def vision_tower(self) -> Component:
        if random := self._synthetic_for("text_encoder"):
            return random.vision_tower, random.weights(vision_shapes(random.vision_tower))
        self._components.text_width = self._text_width
        return self._open("text_encoder", open_vision_tower, files.in_vision_tower)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._synthetic_for("tokenizer") and self._synthetic_for("text_encoder"):
            return ByteTokenizer()
        tokenizer = FolderTokenizer(self._components.path("tokenizer"))
        if self._is_full_size and not tokenizer.declares("<d>"):
            self.name_notices.append(
                "this tokenizer would split H3's dialogue tags; `h3gen download --only tokenizer` fetches its own"
            )
        return tokenizer

    @cached_property
    def video_encoder(self) -> Component:
        if random := self._synthetic_for("vae"):
            return random.video_encoder, random.weights(video_encoder_shapes(random.video_encoder))
        return self._open("vae", open_encoder)

    @cached_property
    def audio_encoder(self) -> Component:
        if random := self._synthetic_for("audio_vae"):
            return random.audio_vae, random.weights(audio_encoder_shapes(random.audio_vae))
        return self.audio_vae

    @cached_property
    def audio_vae(self) -> Component:
        if random := self._synthetic_for("audio_vae"):
            return random.audio_vae, random.weights(audio_shapes(random.audio_vae))
        return self._open("audio_vae", open_audio)

    def has_decoder(self, name: str) -> bool:
        component = H3_DECODERS[name].component
        return bool(self._synthetic_decoder(component) or self._components.place(component))

    def decoder(self, name: str) -> DecoderFile:
        component, opener = H3_DECODERS[name].component, H3_DECODERS[name].open
        if component not in self._decoders:
            random = self._synthetic_decoder(component)
            self._decoders[component] = random.decoder(component) if random else self._open(component, opener)
        return self._decoders[component]

    @property
    def _text_width(self) -> int | None:
        """What the transformer takes. A text encoder may be converted without one."""
        return self.transformer[0].text_width if self.named or self._components.place("transformer") else None

    @property
    def _is_full_size(self) -> bool:
        """A small model may differ from the released one as it likes."""
        return self._text_width == H3Config.text_width

    def _transformer_file(self) -> H3TransformerFile:
        self._place = self._place or self._components.place("transformer")
        if self._place not in self._transformers:
            random, opener = self._synthetic_for("transformer"), partial(open_transformer, qkv_layout=self._qkv_layout)
            self._transformers[self._place] = random.transformer_file() if random else self._open("transformer", opener)
        return self._transformers[self._place]

    def _synthetic_decoder(self, component: str) -> H3Synthetic | None:
        """A random decoder is nothing to check a real one against."""
        return None if {"vae", "fast_vae"} & self.overrides.keys() else self._synthetic_for(component)

    def _shift(self, name: str, stream: str) -> float:
        """From diffusers' scheduler, or the original release's index."""
        if path := self.find(f"{name}/scheduler_config.json"):
            config = read_json(path)
            shift = None if config.get("stochastic_sampling") else config.get("shift", SHIFTS[name])
        elif (path := self.find("model_index.json")) and "_minimax_h3" in read_json(path):
            try:
                shift = read_json(path)["_minimax_h3"]["sigma_shift_scales"][stream]
            except (KeyError, TypeError):
                shift = None
        else:
            if self._components.has_folders:
                self.name_notices.append(
                    f"{self.name} has no {name} config, so the shift is H3's usual {SHIFTS[name]:g}"
                )
            return SHIFTS[name]
        if not isinstance(shift, int | float) or not 0 < shift < 1e6:
            raise InputError(f"h3gen samples without added noise, with a positive shift; correct {path}")
        return float(shift)
