"""A request's prompt, keyframes and references, sized and encoded into the tokens that condition H3's transformer."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...engine.errors import InputError, RunError
from ...engine.files import PathLike
from ...engine.measure.record import Run
from ..media.files import Media
from ..media.footage import count_frames, read_audio, read_frames
from ..media.images import check_image, read_image
from ..media.inputs import Size, canvas_like, misfit, on_grid, probe_input
from ..request import Defaults
from ..text.encoder import Tensors, cached_texts
from .config import FPS, PATCH
from .encoders import IMAGE_PIXELS, VIDEO_PIXELS, AudioEncoder, VideoEncoder, VisionTokens, VisionTower
from .layout import COND_AUDIO, COND_VIDEO, COND_VIDEO_TIME, Span, patchify
from .model import H3Model

MAX_REFERENCES = 12
MAX_OF_A_KIND = {"image": 9, "video": 3, "audio": 3}
MAX_USED_SECONDS = 30  # of a reference, whose frames are held in memory; twice the trained length
VISION_FPS = 2  # at which the text encoder's vision tower reads a video
TOKENS_A_PASS = 2**16  # over the text encoder's weights; a vision token takes 90 kB of host memory meanwhile
LANCZOS = Image.Resampling.LANCZOS


@dataclass(frozen=True)
class Input:
    """A keyframe's file, or a reference's."""

    media: Media
    keyframe: Literal["first", "last"] | None = None


@dataclass(frozen=True)
class Inputs:
    """A request's keyframes or references, and the size at which each is used."""

    items: tuple[Input, ...] = ()  # in the order of their tags in the text, and of their tokens

    @classmethod
    def opened(cls, first: PathLike | None, last: PathLike | None, references: Sequence[PathLike]) -> "Inputs":
        """Open the files' headers, and refuse a set of them that H3 does not take."""
        if references and (first is not None or last is not None):
            raise InputError(
                "--reference does not go with --first-frame or --last-frame, since H3 has a transformer for each; "
                "give the frame as another --reference, or drop the references"
            )
        if len(references) > MAX_REFERENCES:
            raise InputError(
                f"H3 takes at most {MAX_REFERENCES} references, not {len(references)}; "
                f"drop some, such as {os.fspath(references[-1])}"
            )
        items = [Input(probe_input(path, "--reference")) for path in references]
        _require_counts([item.media for item in items])
        if first is not None:
            items.append(Input(probe_input(first, "--first-frame"), "first"))
        if last is not None:
            items.append(Input(probe_input(last, "--last-frame"), "last"))
        return cls(tuple(items))

    def size(self, defaults: Defaults, step: int) -> Size | None:
        """The canvas that the first keyframe asks for."""
        keyframes = [item.media.size for item in self.items if item.keyframe]
        return canvas_like(keyframes[0], defaults.size, step) if keyframes else None

    def outline(self, item: Input, canvas: Size, max_frames: int, defaults: Defaults, step: int) -> Tensor:
        """A meta tensor in the shape of `frames`. The file is checked to its last used frame, and no pixel is kept."""
        if item.media.kind == "video":
            count = count_frames(item.media.path, FPS, max_frames)
        else:
            check_image(item.media.path)
            count = 1
        width, height = _used_size(item, canvas, defaults, step)
        return torch.empty(count, height, width, 3, dtype=torch.uint8, device="meta")

    def frames(self, item: Input, canvas: Size, max_frames: int, defaults: Defaults, step: int) -> Tensor:
        """The pixels that both the VAE and the text encoder read, as uint8 [F, H, W, 3].

        A second keyframe is cropped to the canvas. Any other image is stretched to its size.
        """
        path, size, used = item.media.path, item.media.size, _used_size(item, canvas, defaults, step)
        if item.media.kind == "video":
            return read_frames(path, used, FPS, max_frames)
        image = read_image(path, used[0] * used[1])
        if not item.keyframe or item is self.items[0]:
            image = image.resize(used, LANCZOS)
        else:
            scale = max(canvas[0] / size[0], canvas[1] / size[1])
            width, height = (max(round(side * scale), least) for side, least in zip(size, canvas, strict=True))
            left, top = (width - canvas[0]) // 2, (height - canvas[1]) // 2
            image = image.resize((width, height), LANCZOS).crop((left, top, left + canvas[0], top + canvas[1]))
        return torch.from_numpy(np.array(image))[None]


def _used_size(item: Input, canvas: Size, defaults: Defaults, step: int) -> Size:
    size = item.media.size
    if item.media.kind == "video":
        return canvas_like(size, defaults.size, step)
    return canvas if item.keyframe else on_grid(size, defaults.reference_edge / min(size), step)


def _require_counts(references: list[Media]) -> None:
    counts: Counter[str] = Counter()
    for media in references:
        counts[media.kind] += 1
        if counts[media.kind] > (most := MAX_OF_A_KIND[media.kind]):
            raise InputError(f"H3 takes at most {most} {media.kind} references, and {media.path} is one more; drop it")
    if counts.keys() == {"audio"}:
        raise InputError(f"H3 cannot take the sound {references[0].path} alone; add an image or a video as --reference")


@dataclass(frozen=True)
class H3Prompt:
    """A request's encoded prompt and conditions, on the CPU."""

    states: Tensor  # the text encoder's hidden states
    vision_spans: tuple[range, ...]  # as `H3Layout` takes them
    latents: list[tuple[int, Tensor]]  # in packed order, with their token types: audio tokens, or a video latent

    def cond_tokens(self, generator: torch.Generator) -> list[tuple[int, Tensor]]:
        """The conditions as tokens, with their types. Video gets a trace of noise, drawn before the clip's noise."""
        time = torch.tensor(COND_VIDEO_TIME)

        def noised(latent: Tensor) -> Tensor:
            return patchify(time * latent + (1 - time) * torch.randn(latent.shape, generator=generator))

        return [(token_type, noised(x) if token_type == COND_VIDEO else x) for token_type, x in self.latents]


class Conditioning:
    """What the text encoder and the VAEs read of a request's keyframes and references, and the tokens that result.

    Making one checks the media and the encoders' headers, so bad input is found before weights load.
    Images and videos are then only shapes, since a plan needs no more. Encoding reads them again, `with_pixels`.
    """

    def __init__(
        self, inputs: Inputs, model: H3Model, canvas: Size, frames: int, cell: int, *, with_pixels: bool = False
    ) -> None:
        self._inputs, self._model, self._read = inputs, model, inputs.frames if with_pixels else inputs.outline
        self._canvas, self._frames, self._cell = canvas, min(frames, MAX_USED_SECONDS * FPS), cell
        self.tags: dict[str, str] = {}  # as a prompt names each file
        self.notices: list[str | None] = []
        self._counts: Counter[str] = Counter()
        self._preamble: list[str | Tensor] = []  # what the text encoder reads before the prompt: tags, and views
        self._vae_inputs: list[tuple[int, Tensor]] = []  # frames or a waveform, with its token type
        self.spans = tuple(self._add(item) for item in inputs.items)

    @property
    def vision_tokens(self) -> int:
        """The most text tokens that come before the prompt's own."""
        return sum(len(x) if isinstance(x, str) else self._view_tokens(x) for x in self._preamble)

    def peak_bytes(self, prompt_tokens: int, dtype: torch.dtype) -> int:
        """About the most that `encode` holds on the device. The encoders take turns."""
        peaks = [self._model.text_encoder.peak_bytes(self.vision_tokens + prompt_tokens, dtype)]
        peaks += [self._tower.peak_bytes(self._view_tokens(x), dtype) for x in self._preamble if not isinstance(x, str)]
        for token_type, x in self._vae_inputs:
            peaks.append((self._video_encoder if token_type == COND_VIDEO else self._audio_encoder).peak_bytes(x))
        return max(peaks)

    def encode(self, prompt: str, device: torch.device, dtype: torch.dtype, run: Run) -> H3Prompt:
        (text,) = encode_texts([(self, prompt)], device, dtype, run)
        states, vision_spans = text["states"], tuple(range(*ends) for ends in text["pictured"].tolist())
        run.record.text.tokens = len(states)

        inputs = self._with_pixels._vae_inputs
        videos = [x for token_type, x in inputs if token_type == COND_VIDEO]
        waveforms = [x for token_type, x in inputs if token_type == COND_AUDIO]
        latents = {
            COND_VIDEO: iter(self._video_encoder(videos, device, run.progress) if videos else ()),
            COND_AUDIO: iter(self._audio_encoder(waveforms, device) if waveforms else ()),
        }
        return H3Prompt(states, vision_spans, [(token_type, next(latents[token_type])) for token_type, _ in inputs])

    def _text_key(self, prompt: str) -> str:
        """Everything that the text states depend on, but the device."""
        model = self._model
        read = [
            x if isinstance(x, str) else (x.shape, hashlib.sha256(x.numpy().data).hexdigest()) for x in self._preamble
        ]
        encoders = model.text_encoder.weights.identity, model.text_encoder.config, read and self._tower.identity
        return repr((read, prompt, model.tokenizer.identity, encoders))

    def _tokens(self, prompt: str, device: torch.device, dtype: torch.dtype) -> tuple[list[int | VisionTokens], Tensor]:
        """The tokens that the text encoder reads, and where each view starts and ends, with its two markers."""
        tokenizer, views = self._model.tokenizer, [x for x in self._preamble if not isinstance(x, str)]
        start, end = ([tokenizer.token(name)] if views else [] for name in ("<|vision_start|>", "<|vision_end|>"))
        embedded = iter(self._tower(views, device, dtype) if views else ())
        tokens: list[int | VisionTokens] = []
        spans, count = [], 0
        for segment in [*self._preamble, prompt]:
            if isinstance(segment, str):
                tokens += (words := tokenizer(segment))
                count += len(words)
            else:
                tokens += [*start, next(embedded), *end]
                spans.append((count, count + self._view_tokens(segment)))
                count += self._view_tokens(segment)
        return tokens, torch.tensor(spans)

    def _view_tokens(self, view: Tensor) -> int:
        """The text tokens of a view (an image, or a few of a video's frames): the vision tower's, and two markers."""
        return 2 + view.shape[1] * view.shape[2] // self._tower.side**2

    def _add(self, item: Input) -> Span:
        """Add a file to what the encoders read, and return its span in the layout."""
        media, audio_latents, grid, seconds = item.media, 0, None, 0.0
        if media.has_audio:
            waveform = read_audio(media.path, self._audio_encoder.sample_rate, self._frames / FPS)
            self._tag("Audio", media)
            self._vae_inputs.append((COND_AUDIO, waveform))
            audio_latents = self._audio_encoder.latents(waveform.shape[1])
            seconds = waveform.shape[1] / self._audio_encoder.sample_rate
        if media.kind != "audio":
            frames = self._read(item, self._canvas, self._frames, self._model.defaults, PATCH * self._cell)
            (self._show_video if media.kind == "video" else self._show_image)(frames, media)
            self._vae_inputs.append((COND_VIDEO, frames))
            count, height, width, _ = frames.shape
            grid = self._video_encoder.latent_frames(count), height // self._cell, width // self._cell
            seconds = count / FPS
        self._notice(item, seconds)
        return Span(audio_latents, grid, item.keyframe)

    def _show_image(self, frames: Tensor, media: Media) -> None:
        pixels = IMAGE_PIXELS.overridden_by(self._model.find("processor/preprocessor_config.json"))
        self._tag("Picture", media)
        self._preamble.append(self._tower.fit(frames, pixels))

    def _show_video(self, frames: Tensor, media: Media) -> None:
        pixels = VIDEO_PIXELS.overridden_by(self._model.find("processor/video_preprocessor_config.json"))
        sampled, depth = frames[:: FPS // VISION_FPS], self._tower.depth
        if len(sampled) < depth:
            raise InputError(
                f"{media.path} gives {len(frames)} frames at {FPS} fps, and a reference video needs more than "
                f"{(depth - 1) * FPS // VISION_FPS}; use a longer video and clip, or give one frame as an image"
            )
        sampled = self._tower.fit(sampled, pixels)
        self._tag("Video", media)
        for numbers in torch.arange(len(sampled) + -len(sampled) % depth).clamp(max=len(sampled) - 1).split(depth):
            middle = int(numbers[0] + numbers[-1]) / 2 / VISION_FPS
            self._preamble += [f"<{middle:.1f} seconds>", sampled[numbers].contiguous()]

    def _tag(self, word: str, media: Media) -> None:
        self._counts[word] += 1
        tag = f"<{word} {self._counts[word]}>"
        self.tags[tag] = str(media.path)
        self._preamble.append(f"{tag}: ")

    def _notice(self, item: Input, seconds: float) -> None:
        """Tell the user what is left out or changed of a file, of which so many `seconds` are used."""
        media = item.media
        self.notices.append(media.notice)
        if media.seconds and media.seconds > seconds + 0.25:
            self.notices.append(f"only the first {seconds:.1f} s of the {media.seconds:.1f} in {media.path} are used")
        if item.keyframe:
            self.notices.append(
                misfit(media, self._canvas, "stretched" if item is self._inputs.items[0] else "cropped")
            )

    @cached_property
    def _with_pixels(self) -> "Conditioning":
        """The same conditioning with the files' pixels read."""
        whole = Conditioning(self._inputs, self._model, self._canvas, self._frames, self._cell, with_pixels=True)
        if whole.spans != self.spans:
            raise RunError("a --reference file changed while the run was reading it; start again")
        return whole

    @cached_property
    def _tower(self) -> VisionTower:
        return VisionTower(*self._model.vision_tower)

    @cached_property
    def _video_encoder(self) -> VideoEncoder:
        return VideoEncoder(*self._model.video_encoder)

    @cached_property
    def _audio_encoder(self) -> AudioEncoder:
        return AudioEncoder(*self._model.audio_encoder)


def encode_texts(
    prompts: Sequence[tuple[Conditioning, str]], device: torch.device, dtype: torch.dtype, run: Run
) -> Iterator[Tensors]:
    """The text states of each distinct prompt, all for one model, from the cache or into it."""

    def encode(missing: list[tuple[Conditioning, str]]) -> list[Tensors]:
        read = [conditioning._tokens(prompt, device, dtype) for conditioning, prompt in missing]
        encoded = missing[0][0]._model.text_encoder([tokens for tokens, _ in read], device, dtype, run.progress)
        return [{"states": states, "pictured": spans} for states, (_, spans) in zip(encoded, read, strict=True)]

    prompts = [(conditioning._with_pixels, prompt) for conditioning, prompt in prompts]
    keyed = {(item[0]._text_key(item[1]), device.type, dtype): item for item in prompts}
    longest = max(conditioning.vision_tokens + len(prompt) for conditioning, prompt in prompts)
    return cached_texts(keyed.items(), encode, 1 + TOKENS_A_PASS // (1 + longest), run)
