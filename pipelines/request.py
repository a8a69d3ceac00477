"""What a user asks for, checked as far as it can be without a model. Imports no torch."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from ..attention.methods import SparsePolicy, parse_attention
from ..engine.errors import InputError, choice
from ..engine.files import user_path
from ..vae.limits import MIN_PSNR_FULL, require_limit
from ..vae.names import DECODERS
from .destination import PathLike

PRECISIONS = ("auto", "mxfp8", "mxfp8-emulated", "fp8", "int8", "bf16", "fp32")
SAMPLERS = ("euler", "res_multistep")

MAX_PROMPT_CHARACTERS = 100_000
MAX_SIDE = 8192
MAX_FRAMES = 10_000
MAX_STEPS = 1000
MAX_SEED = 2**64 - 1
SHIFT_RANGE = (0.01, 1000)
MAX_STRENGTH = 1000


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})\s*", text)
    if not match:
        raise InputError(f"--size {text!r} is not a size; write WIDTHxHEIGHT, such as 1344x768")
    return int(match[1]), int(match[2])


def parse_lora(spec: PathLike) -> tuple[Path, float]:
    """FILE[:STRENGTH]. A colon that is followed by no number, or that names a file, is part of the path."""
    text = os.fspath(spec)
    name, colon, tail = text.rpartition(":")
    try:
        strength = float(tail)
    except ValueError:
        return user_path(text), 1.0
    if not colon or user_path(text).exists():
        return user_path(text), 1.0
    if not abs(strength) <= MAX_STRENGTH:
        raise InputError(f"the strength of --lora {text} must be a number from -{MAX_STRENGTH} to {MAX_STRENGTH}")
    return user_path(name), strength


def require_count(flag: str, value: int | None, most: int, least: int = 1) -> None:
    if value is not None and not (isinstance(value, Integral) and least <= value <= most):
        raise InputError(f"{flag} must be a whole number from {least} to {most}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Request:
    """One clip. What is left as None is the model's own default; the seed is then random."""

    prompt: str
    first_frame: PathLike | None = None
    last_frame: PathLike | None = None
    references: Sequence[PathLike] = ()
    loras: Sequence[PathLike] = ()  # each FILE[:STRENGTH]
    seed: int | None = None
    size: tuple[int, int] | str | None = None  # (width, height) or "WxH"
    frames: int | None = None
    seconds: float | None = None
    steps: int | None = None
    sampler: str = "euler"
    shift: float | None = None
    audio_shift: float | None = None
    attention: str = "dense"
    tau: float = 1.0
    dense_steps: int | None = None  # a fifth of the steps, rounded up
    dense_layers: int = 2
    decoder: str = "full"
    min_psnr_full: float = MIN_PSNR_FULL  # under this, the `auto` decoder turns to `full`

    def __post_init__(self) -> None:
        _check_prompt(self.prompt)
        require_count("--seed", self.seed, MAX_SEED, least=-1)
        if self.width_and_height is not None and len(self.width_and_height) != 2:
            raise InputError(f"the size must be (width, height), not {self.size}")
        for side in self.width_and_height or ():
            require_count("each side of --size", side, MAX_SIDE)
        require_count("--frames", self.frames, MAX_FRAMES)
        require_count("--steps", self.steps, MAX_STEPS)
        require_count("--dense-steps", self.dense_steps, 2**31, least=0)
        require_count("--dense-layers", self.dense_layers, 2**31, least=0)
        if self.seconds is not None and self.frames is not None:
            raise InputError("--frames and --seconds both set the length; give only one")
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise InputError(f"--seconds must be a positive number, not {self.seconds}")
        for flag, shift in (("--shift", self.shift), ("--audio-shift", self.audio_shift)):
            if shift is not None and not SHIFT_RANGE[0] <= shift <= SHIFT_RANGE[1]:
                raise InputError("{} must be a number from {} to {}, not {}".format(flag, *SHIFT_RANGE, shift))
        for name, files in (("references", self.references), ("loras", self.loras)):
            if isinstance(files, str | os.PathLike):
                raise InputError(f"{name} must be a list of files, even if there is only one")
        _ = self.lora_files
        choice("--sampler", self.sampler, SAMPLERS)
        parse_attention(self.attention)
        choice("--decoder", self.decoder, DECODERS)
        require_limit("--min-psnr-full", self.min_psnr_full)
        self.policy(steps=1)

    @property
    def width_and_height(self) -> tuple[int, int] | None:
        return parse_size(self.size) if isinstance(self.size, str) else self.size

    @property
    def lora_files(self) -> list[tuple[Path, float]]:
        return [parse_lora(spec) for spec in self.loras]

    @property
    def media(self) -> list[PathLike]:
        return [file for file in (self.first_frame, self.last_frame, *self.references) if file is not None]

    def policy(self, steps: int) -> SparsePolicy:
        dense_steps = math.ceil(steps / 5) if self.dense_steps is None else self.dense_steps
        return SparsePolicy(tau=float(self.tau), dense_steps=int(dense_steps), dense_layers=int(self.dense_layers))


def _check_prompt(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters; shorten it")
    if not prompt.strip():
        raise InputError("the prompt is empty; describe the clip with --prompt or --prompt-file")
    if re.search("[\0\ud800-\udfff]", prompt):
        raise InputError("the prompt is not UTF-8 text; save or type it as UTF-8")
