"""Latents to frames and sound: which decoder runs, and the decoders kept between requests."""

import math
import os
from dataclasses import replace
from functools import cached_property

from ...engine.device import Device
from ...engine.errors import InputError
from ...engine.record import Run
from ...vae.audio import AudioDecoder
from ...vae.auto import AutoDecoder
from ...vae.catalog import KINDS
from ...vae.config import VideoConfig
from ...vae.decoder import Decoder
from ...vae.full import FullDecoder
from ...vae.names import FUSED_PRECISIONS
from ..latents import Latents
from .model import Model

Choice = tuple[str, str]  # a decoder's name and precision
WORKING_BYTES = 5 * 2**30  # beside the weights, at 1344x768


class Decoders:
    def __init__(self, model: Model, precision: str, device: Device) -> None:
        self.model, self.precision, self.device = model, precision, device
        self._loaded: dict[Choice, Decoder] = {}

    def reference(self, name: str) -> Choice:
        """A decoder that checks or previews another runs the ordinary way."""
        return name, "auto" if self.precision in FUSED_PRECISIONS else self.precision

    def choices(self, name: str) -> list[Choice]:
        return [("fast", self.precision), self.reference("full")] if name == "auto" else [(name, self.precision)]

    def plan(self, choices: list[Choice], run: Run) -> VideoConfig:
        """Check, from headers alone, that these decoders can run, and on the same latents."""
        used = {KINDS[name].component for name, _ in choices}
        for name in ("fast", "preview", "full"):
            if (component := KINDS[name].component) in self.model.overrides.keys() - used:
                self.model.decoder(name)
                run.warn(f"--{component.replace('_', '-')} is not used; --decoder {name} would use it")
        sources = [self.model.decoder(name) for name, _ in choices]
        for (name, precision), source in zip(choices, sources, strict=True):
            if (source.config.channels, source.config.patch) != (sources[0].config.channels, sources[0].config.patch):
                raise InputError(f"the {name} and {choices[0][0]} decoders take different latents; use one model's")
            run.warn(source.notice, KINDS[name].decoder.tested_route(precision, source.config, self.device).notice)
        return sources[0].config

    def adopt(self, latents: Latents, name: str, run: Run) -> Latents:
        """Saved latents, less what this model cannot honestly decode."""
        model, maker = self.model, str(latents.request.get("model", ""))
        noise = model.draws_noise(self.choices(name)[0][0])
        own = os.path.normpath(maker) == os.path.normpath(model.name)
        if maker and not own and (noise or model.named):
            if not model.named:
                raise InputError(f"these latents were made by {maker}; pass that as --model")
            run.warn(f"these latents were made by {maker}, and are decoded by {model.name}")
        if noise:
            run.warn(model.defaults.notice)
        if latents.audio is not None and model.has_random_audio and not noise and not own:
            run.warn("there is no audio VAE, so the clip is silent; pass --audio-vae or --model for its sound")
            return replace(latents, audio=None)
        return latents

    def require_channels(self, video: int, audio: int | None, config: VideoConfig, source: str) -> None:
        wanted = {"video": (video, config.channels)}
        if audio is not None:
            wanted["audio"] = audio, len(self.model.audio_vae[0]["latents_mean"])
        for name, (given, taken) in wanted.items():
            if given != taken:
                raise InputError(
                    f"{source} {given} {name} channels and the {name} decoder takes {taken}; "
                    "use the model that they belong to"
                )

    def require_decodable(self, latents: Latents, config: VideoConfig) -> None:
        video, audio = latents.video, latents.audio
        advice = "give latents written by --save-latents"
        if latents.family != "h3":
            raise InputError(f"these latents are of the {latents.family!r} family, not h3; use that family's model")
        if video.ndim != 4 or not video.numel():
            raise InputError(f"the video latent is {list(video.shape)}, not [channels, T, h, w]; {advice}")
        if audio is not None and (audio.ndim != 3 or len(audio) != 2 or not audio.numel()):
            raise InputError(f"the audio latent is {list(audio.shape)}, not [2, channels, A]; {advice}")
        self.require_channels(len(video), None if audio is None else audio.shape[1], config, "the latents have")

    def build(self, name: str, precision: str) -> Decoder:
        return KINDS[name].build(self.model.decoder(name), precision, self.device)

    def bytes_to_load(self, name: str) -> int:
        """At most what decoding will add to the device's memory."""
        missing = [self.model.decoder(kind).weights for kind, _ in set(self.choices(name)) - self._loaded.keys()]
        itemsize = 4 if self.precision == "fp32" else 2
        return WORKING_BYTES + itemsize * sum(
            math.prod(shape) for weights in missing for shape in weights.shapes.values()
        )

    def kept(self, choice: Choice) -> Decoder:
        if choice not in self._loaded:
            self._loaded[choice] = self.build(*choice)
        return self._loaded[choice]

    def video(self, name: str, min_psnr_full: float) -> Decoder:
        decoder, *checker = map(self.kept, self.choices(name))
        if not checker:
            return decoder
        assert isinstance(checker[0], FullDecoder)
        return AutoDecoder(decoder, checker[0], min_psnr_full)

    def release(self) -> None:
        self._loaded.clear()

    @cached_property
    def audio(self) -> AudioDecoder:
        return AudioDecoder(*self.model.audio_vae, self.device)
