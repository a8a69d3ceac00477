"""Latents to frames and sound: which decoder runs, and the decoders kept between requests."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...engine.device import Device
from ...engine.errors import InputError
from ...engine.memory import Demand, Footprint, Memory
from ...engine.record import Run
from ...vae.audio import AudioDecoder, Sound
from ...vae.auto import AutoDecoder
from ...vae.catalog import KINDS
from ...vae.config import VideoConfig
from ...vae.decoder import Decoder, Grid
from ...vae.names import FUSED_PRECISIONS
from ..latents import Latents
from .footprint import sound_footprint
from .model import Model

Choice = tuple[str, str]  # a decoder's name and precision


class Decoders:
    def __init__(self, model: Model, precision: str, device: Device, memory: Memory) -> None:
        self.model, self.precision, self.device, self.memory = model, precision, device, memory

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

    def demand(self, choice: Choice, grid: Grid) -> Demand:
        (name, precision), source = choice, self.model.decoder(choice[0])
        kind = KINDS[name].decoder
        route = kind.tested_route(precision, source.config, self.device)
        footprint = kind.footprint(source.config, source.weights, route, self.device, grid)
        advice = "lower --size or --frames" + (", or use --decoder full" if name.startswith("fast") else "")
        return Demand(footprint, f"the {name} decoder", advice)

    def footprint(self, choice: Choice, grid: Grid) -> Footprint:
        return self.demand(choice, grid).footprint.within(self.memory.budget)

    def require_room(self, choices: Iterable[Choice], latents: Latents) -> None:
        self.memory.fit(*(self.demand(choice, latents.video.shape[1:]) for choice in choices))

    def build(self, choice: Choice, grid: Grid) -> Decoder:
        name, precision = choice
        return KINDS[name].build(
            self.model.decoder(name), precision, self.device, self.footprint(choice, grid).streamed
        )

    def kept(self, choice: Choice, grid: Grid) -> Decoder:
        return self.memory.keep(choice, self.footprint(choice, grid), lambda: self.build(choice, grid))

    def video(self, name: str, grid: Grid, min_psnr_full: float, run: Run) -> Decoder:
        def loaded(choice: Choice) -> Any:
            with run.stage("load"):
                return self.kept(choice, grid)

        first, *checker = (partial(loaded, choice) for choice in self.choices(name))
        return AutoDecoder(first, checker[0], min_psnr_full) if checker else first()

    def sound(self, latent: Tensor, seconds: float, run: Run) -> tuple[Sound, int]:
        """With its sample rate."""
        config, weights = self.model.audio_vae
        footprint = sound_footprint(weights, latent.shape[2])
        with run.stage("load"):
            decoder = self.memory.keep("audio", footprint, lambda: AudioDecoder(config, weights, self.device))
        with run.stage("decode"):
            return decoder(latent, seconds), decoder.sample_rate
