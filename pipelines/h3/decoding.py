"""Latents to frames and sound: which decoder runs, and the decoders kept between requests."""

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
        sources = [self.model.decoder(name) for name, _ in choices]
        for (name, precision), source in zip(choices, sources, strict=True):
            if (source.config.channels, source.config.patch) != (sources[0].config.channels, sources[0].config.patch):
                raise InputError(f"the {name} and {choices[0][0]} decoders take different latents; use one model's")
            run.warn(source.notice, KINDS[name].checked_route(precision, source, self.device).notice)
        return sources[0].config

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
        kind, source = KINDS[name], self.model.decoder(name)
        return kind.build(source.config, source.weights, kind.route(precision, source.config, self.device), self.device)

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

    @cached_property
    def audio(self) -> AudioDecoder:
        return AudioDecoder(*self.model.audio_vae, self.device)
