"""Latents to frames and a waveform: which decoder runs, and the decoders kept between requests."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from ..engine.errors import InputError
from ..engine.measure.rates import Work
from ..engine.measure.record import Run
from ..engine.ops.precision import LinearScheme
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Demand, Footprint, Memory
from ..vae.catalog import DecoderSpec
from ..vae.decoder import Decoder, Geometry, Grid, Waveform
from ..vae.options import FUSED_PRECISIONS
from .clip_spec import ClipSpec
from .models.model import ModelBase
from .models.registry import title_of
from .outputs.latents import Latents, decoding_seed
from .request import flag

Choice = tuple[str, str]  # a decoder's name and precision
PREVIEW_PASSES = 15  # over its largest activation
PREVIEW_USES = 4.4  # of the mean weight for each latent cell, since later layers run on more pixels
_ADVICE = "give latents written by --save-latents"


class Trial(NamedTuple):
    """The decoders that `validate-vae` runs, and the pairs of them that it compares."""

    choices: dict[str, Choice]  # by label; the first is the one under test
    pairs: list[tuple[str, str, float | None]]  # a label, the one that it is held against, and the least dB


class Decoders(ABC):
    """A model's video and audio decoders: their checks, their memory and their loading. Each family subclasses it."""

    family: ClassVar[str]
    specs: ClassVar[Mapping[str, DecoderSpec]]
    min_psnr: ClassVar[float]  # `validate-vae`'s default

    def __init__(self, model: ModelBase[Any, Any], precision: str, device: Device, memory: Memory) -> None:
        self.model, self.precision, self.device, self.memory = model, precision, device, memory

    def for_model(self, model: ModelBase[Any, Any]) -> Self:
        """The decoders of the model that `for_request` or `for_latents` gave, which may be of another version."""
        return type(self)(model, self.precision, self.device, self.memory)

    @abstractmethod
    def fps(self, latents: Latents, run: Run) -> float:
        """The frame rate of saved latents."""

    @abstractmethod
    def audio_shape(self) -> tuple[int | None, ...]:
        """The shape of the latent that the audio decoder takes, with None for its length."""

    @abstractmethod
    def audio_channels(self) -> int:
        """The channels of one audio token in the transformer."""

    @abstractmethod
    def audio_footprint(self, seconds: float) -> Footprint:
        """The audio decoder's memory, for a clip of that length."""

    @abstractmethod
    def audio_decoder(self) -> Any:
        """A newly loaded audio decoder. It is called with a latent and its seconds, and has a `sample_rate`."""

    @abstractmethod
    def work(self, clip: ClipSpec) -> list[Work]:
        """The work of decoding the clip's audio and video."""

    @abstractmethod
    def trial(self, min_psnr: float, min_psnr_full: float, run: Run) -> Trial:
        """The decoders that `validate-vae` compares, of those that the model has."""

    def reference(self, name: str) -> Choice:
        """The choice of a decoder that checks or previews another. It never takes a fused precision."""
        return name, "auto" if self.precision in FUSED_PRECISIONS else self.precision

    def choices(self, name: str) -> list[Choice]:
        """The decoders that `--decoder name` runs. The first makes the frames, and any other checks them."""
        return [(name, self.precision)]

    def scheme(self, choice: Choice) -> LinearScheme:
        name, precision = choice
        return self.specs[name].decoder.tested_scheme(precision, self.model.decoder(name).config, self.device)

    def plan(self, choices: list[Choice], run: Run) -> Geometry:
        """Check, from headers alone, that these decoders can run, and on the same latents."""
        unused = self.model.overrides.keys() - {self.specs[name].component for name, _ in choices}
        for name, spec in self.specs.items():
            if spec.component in unused:
                unused.remove(spec.component)
                self.model.decoder(name)
                run.warn(f"{flag(spec.component)} is not used; --decoder {name} would use it")
        files = [self.model.decoder(name) for name, _ in choices]
        for (name, precision), file in zip(choices, files, strict=True):
            if (file.config.channels, file.config.patch) != (files[0].config.channels, files[0].config.patch):
                raise InputError(f"the {name} and {choices[0][0]} decoders take different latents; use one model's")
            run.warn(file.notice, self.scheme((name, precision)).notice)
        geometry: Geometry = files[0].config
        return geometry

    def require_family(self, latents: Latents) -> None:
        if latents.family not in (None, self.family):
            title, maker = title_of(str(latents.family)), latents.request.get("model")
            raise InputError(
                f"these latents are of the {title} family, and {self.model.name} is an {title_of(self.family)} model; "
                + (f"pass {maker} as --model" if maker else "give --model one of that family")
            )

    def adopt(self, latents: Latents, name: str, run: Run) -> Latents:
        """Saved latents as this model can decode them: without their audio if it has no audio VAE for them."""
        model, maker = self.model, str(latents.request.get("model", ""))
        noise = model.draws_noise(self.choices(name)[0][0])
        own = os.path.normpath(maker) == os.path.normpath(model.name)
        own_decoder = noise or not model.overrides
        if maker and not own and (own_decoder or model.named):
            if not model.named:
                raise InputError(f"these latents were made by {maker}; pass that as --model")
            run.warn(f"these latents were made by {maker}, and are decoded by {model.name}")
        if own_decoder:
            run.warn(model.defaults.notice)
        if latents.audio is not None and model.lacks_audio and not noise and not own:
            run.warn("there is no audio VAE, so the clip is silent; pass --audio-vae or --model for its sound")
            return replace(latents, audio=None)
        return latents

    def require_channels(self, video: int, audio: int | None, config: Geometry, subject: str) -> None:
        """Refuse channel counts that the decoders do not take. `subject` opens the message: "the latents have"."""
        wanted = {"video": (video, config.channels)}
        if audio is not None:
            wanted["audio"] = audio, self.audio_channels()
        for name, (found, taken) in wanted.items():
            if found != taken:
                raise InputError(
                    f"{subject} {found} {name} channels and the {name} decoder takes {taken}; "
                    "use the model that they belong to"
                )

    def require_decodable(self, latents: Latents, config: Geometry) -> None:
        video, audio = latents.video, latents.audio
        if video.ndim != 4 or not video.numel():
            raise InputError(f"the video latent is {list(video.shape)}, not [channels, T, h, w]; {_ADVICE}")
        self.require_channels(len(video), None, config, "the latents have")
        if audio is not None:
            shape = self.audio_shape()
            fits = audio.ndim == len(shape) and all(x in (None, y) for x, y in zip(shape, audio.shape, strict=True))
            if not fits or not audio.numel():
                taken = ", ".join(str(side or "length") for side in shape)
                raise InputError(f"the audio latent is {list(audio.shape)}, not this model's [{taken}]; {_ADVICE}")

    def demand(self, choice: Choice, grid: Grid) -> Demand:
        advice = "lower --size or --frames"
        if choice[0] not in ("full", "preview"):
            advice += ", or use --decoder full"
        return Demand(self.footprint(choice, grid), f"the {choice[0]} decoder", advice)

    def footprint(self, choice: Choice, grid: Grid) -> Footprint:
        """A video decoder's memory for a latent of this grid, with as many layers offloaded as the budget needs."""
        (name, precision), memory = choice, self.memory
        file = self.model.decoder(name)
        return memory.arranged(self.specs[name].footprint(file, precision, self.device, grid, memory.budget))

    def preview_work(self, choice: Choice, grid: Grid, block: int) -> Work:
        """The work of a preview decoder that takes `block` latent frames at once."""
        footprint, scheme, work = self.footprint(choice, grid), self.scheme(choice), Work()
        work.multiply(scheme, math.prod(grid), int(PREVIEW_USES * footprint.fixed / scheme.outputs.dtype.itemsize))
        work.add("row_bytes", PREVIEW_PASSES * footprint.working / 3 * math.ceil(grid[0] / block))
        return work

    def require_room(self, choices: Iterable[Choice], latents: Latents) -> None:
        self.memory.fit(*(self.demand(choice, latents.video.shape[1:]) for choice in choices))

    def build(self, choice: Choice, grid: Grid) -> Decoder:
        (name, precision), offloaded = choice, self.footprint(choice, grid).offloaded
        return self.specs[name].build(self.model.decoder(name), precision, self.device, offloaded, self.memory.budget)

    def kept(self, choice: Choice, grid: Grid) -> Decoder:
        """The video decoder that an earlier request loaded, or else a new one, which is kept for the next."""
        key = *choice, self.model.decoder(choice[0]).weights.identity  # a model's folder may hold several versions
        return self.memory.keep(key, self.footprint(choice, grid), lambda: self.build(choice, grid))

    def video(self, name: str, latents: Latents, min_psnr_full: float, run: Run) -> Decoder:
        """The loaded video decoder that `--decoder name` asks for."""
        with run.stage("load"):
            return self.kept((name, self.precision), latents.video.shape[1:]).seeded(decoding_seed(latents))

    def audio(self, latent: Tensor, seconds: float, run: Run) -> tuple[Waveform, int]:
        """The waveform of an audio latent, and its sample rate."""
        with run.stage("load"):
            key = "audio", self.model.audio_vae[1].identity
            decoder = self.memory.keep(key, self.audio_footprint(seconds), self.audio_decoder)
        with run.stage("decode"):
            return decoder(latent, seconds), decoder.sample_rate
