"""What no weight file states: a model's usual clip and its trained range. `h3gen.json` may override them."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ..engine.errors import InputError
from ..engine.files import read_json
from .request import Request, asked_size


@dataclass(frozen=True, kw_only=True)
class Defaults:
    size: tuple[int, int]
    frames: int
    steps: int
    trained_frames: tuple[int, int]  # least and most
    trained_pixels: tuple[int, int]  # of one frame
    reference_edge: int = 2048  # the short side that a reference image is scaled to
    text_length: int = 1024  # the tokens that LTX-2's connectors give
    notice: str = ""  # shown on every run
    vocabulary: tuple[str, ...] = ()  # for a model that knows only a few words

    def vocabulary_notices(self, prompt: str) -> list[str]:
        words = re.findall(r"\w+", prompt.lower()) or [prompt.strip()]
        if self.vocabulary and (unknown := [word for word in words if word not in self.vocabulary]):
            return [f"this model does not know {unknown[0][:40]!r}; its only words are {', '.join(self.vocabulary)}"]
        return []

    def overridden_by(self, path: Path) -> "Defaults":
        stated = read_json(path)
        known = [field.name for field in fields(self)]
        try:
            if unknown := sorted(stated.keys() - known):
                raise ValueError(f"unknown key {unknown[0]!r}; use {', '.join(known)}")
            merged = replace(self, **stated)
            usual = Request(prompt="any", size=merged.size, frames=int(merged.frames), steps=int(merged.steps))
            width, height = asked_size(usual) or self.size
            frames, pixels = ((int(low), int(high)) for low, high in (merged.trained_frames, merged.trained_pixels))
            if not 32 <= int(merged.reference_edge) <= 8192:
                raise ValueError("reference_edge must be from 32 to 8192")
            if not 1 <= int(merged.text_length) <= 8192:
                raise ValueError("text_length must be from 1 to 8192")
            if not isinstance(merged.vocabulary, list | tuple):
                raise ValueError("vocabulary must be a list of words")
        except (TypeError, ValueError) as error:
            raise InputError(f"correct {path}: {error}") from error
        return Defaults(
            size=(width, height),
            frames=int(merged.frames),
            steps=int(merged.steps),
            trained_frames=frames,
            trained_pixels=pixels,
            reference_edge=int(merged.reference_edge),
            text_length=int(merged.text_length),
            notice=str(merged.notice or ""),
            vocabulary=tuple(str(word).lower() for word in merged.vocabulary),
        )
