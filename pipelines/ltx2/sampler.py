"""LTX-2's sampler with its guidance, and the noise levels of the distilled and dev recipes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine.errors import InputError
from ..denoise import resampled
from ..request import Request, flag
from .config import Ltx2Config

RESCALE = 0.7  # how far a guided prediction's spread is pulled back to the plain one's
ANCESTRAL_SEED = 10_000  # added to the request's


class Streams(NamedTuple):
    """Rows [N, C] of the picture, by frame, row and column, and rows [L, C] of the sound."""

    video: Tensor
    audio: Tensor


class Guidance(NamedTuple):
    """A pass that is worse than the plain one in some way, and how hard each stream is pushed away from it."""

    video_weight: float
    audio_weight: float
    negative: bool = False  # it reads the negative prompt
    perturbed: tuple[int, ...] = ()  # these blocks skip their self-attention
    isolated: bool = False  # picture and sound do not attend to each other


@dataclass(frozen=True)
class Ltx2Schedule:
    sigmas: tuple[float, ...]  # the last is 0
    guides: tuple[Guidance, ...] = ()
    ancestral: bool = False

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1


Velocities = Callable[[Streams, float, int], Sequence[tuple[Tensor, Tensor]]]  # of the plain pass, then of each guide


def sample(
    velocities: Velocities, start: Streams, schedule: Ltx2Schedule, seed: int, given: int, *, compat: bool
) -> Iterator[tuple[Streams, Tensor]]:
    """After each step: the rows, and the finished picture as it predicts it. The first `given` video rows are clean."""
    generator = torch.Generator().manual_seed((seed + ANCESTRAL_SEED) % 2**64) if schedule.ancestral else None
    rows, guides = start, schedule.guides
    for step, (sigma, following) in enumerate(pairwise(schedule.sigmas)):
        passes = velocities(rows, sigma, step)
        pictures, sounds = [rows.video - sigma * v for v, _ in passes], [rows.audio - sigma * v for _, v in passes]
        if not compat:  # diffusers lets its guesses at the given rows count in the rescaling
            for picture in pictures:
                picture[:given] = start.video[:given]
        picture = _guided(pictures, [guide.video_weight for guide in guides])
        sound = _guided(sounds, [guide.audio_weight for guide in guides])
        rows = Streams(
            _advanced(rows.video, picture, sigma, following, generator),
            _advanced(rows.audio, sound, sigma, following, generator),
        )
        rows.video[:given] = picture[:given] = start.video[:given]
        yield rows, picture


def _guided(predictions: list[Tensor], weights: list[float]) -> Tensor:
    plain, *worse = predictions
    if not worse:
        return plain
    pushed = plain + sum(weight * (plain - other) for weight, other in zip(weights, worse, strict=True))
    return pushed * (RESCALE * plain.std() / pushed.std() + 1 - RESCALE)


def _advanced(x: Tensor, clean: Tensor, sigma: float, following: float, generator: torch.Generator | None) -> Tensor:
    """Euler's step. With a generator it is ancestral: it overshoots, and fresh noise brings it back."""
    if generator is None or following == 0:
        return torch.lerp(clean, x, following / sigma)
    lower = following**2 / sigma
    kept = (1 - following) / (1 - lower)
    fresh = math.sqrt(following**2 - (kept * lower) ** 2) * torch.randn(x.shape, generator=generator)
    return kept * torch.lerp(clean, x, lower / sigma) + fresh.to(x.device)


DISTILLED_SIGMAS = 1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0
DISTILLED_STEPS = len(DISTILLED_SIGMAS) - 1
REFINING = Ltx2Schedule(DISTILLED_SIGMAS[-4:])  # stage 2 of either recipe
GUIDANCE = {"guidance": 3.0, "audio_guidance": 7.0, "stg": 1.0, "modality_guidance": 3.0}
SHIFT_TOKENS = 4096  # the official shift takes every clip to have so many
LAST_SIGMA = 0.1  # of the dev recipe
NEGATIVE_TAGS = "has_subtitles", "has_blurbox", "transition from black", "transition to black", "speech_ending_short"


class Settings(NamedTuple):
    dev_steps: int
    stg_block: int  # of the released 48; another depth takes the same share
    crf: int  # of the first frames that it was trained on
    ancestral: bool = False  # in the distilled recipe's first stage


SETTINGS = {"2.0": Settings(40, 29, 33), "2.3": Settings(30, 28, 33), "2.5": Settings(30, 28, 18, ancestral=True)}


@dataclass(frozen=True)
class Ltx2Recipe:
    name: str
    stages: int
    compat: bool
    settings: Settings
    guidance: dict[str, float]  # under the request's names
    guides: tuple[Guidance, ...]
    negative_prompt: str | None  # None where no pass reads one
    notices: list[str]

    @property
    def usual_steps(self) -> int:
        return self.settings.dev_steps if self.name == "dev" else DISTILLED_STEPS

    @property
    def refines_audio(self) -> bool:
        """Whether stage 2's sound replaces stage 1's."""
        return self.name == "distilled" or self.compat

    def schedule(self, steps: int, rows: int) -> Ltx2Schedule:
        """Of the first stage, whose picture has so many rows."""
        if self.name == "dev":
            return Ltx2Schedule(dev_sigmas(steps, rows if self.compat else SHIFT_TOKENS), self.guides)
        sigmas = tuple(resampled(DISTILLED_SIGMAS, steps).tolist())
        return Ltx2Schedule(sigmas, ancestral=self.settings.ancestral and not self.compat)

    def as_flags(self) -> dict[str, Any]:
        negative = {} if self.negative_prompt is None else {"negative_prompt": self.negative_prompt}
        compat = {"compat": "diffusers"} if self.compat else {}
        return {"recipe": self.name, "stages": self.stages, **negative, **self.guidance, **compat}


def dev_sigmas(steps: int, rows: int) -> tuple[float, ...]:
    """Even times, shifted towards noise by the rows, and stretched to end at LAST_SIGMA."""
    shift = math.exp(0.95 + 1.1 * (rows - 1024) / 3072)
    signals = [step / (step + shift * (steps - step)) for step in range(1, steps)]  # 1 - sigma, which stays precise
    return 1.0, *(1 - (1 - LAST_SIGMA) * signal / signals[-1] for signal in signals), 0.0


def choose_recipe(
    request: Request, version: str, trained_as: str | None, config: Ltx2Config, stages: int
) -> Ltx2Recipe:
    """`trained_as` is the recipe that the transformer's files name, if they name one."""
    name, compat = request.recipe or trained_as, request.compat == "diffusers"
    if name is None:
        raise InputError(
            f"nothing in this LTX-{version} transformer's files says whether it is dev or distilled; "
            "give --recipe dev or --recipe distilled"
        )
    if request.distilled_lora is not None and (name, stages) != ("dev", 2):
        raise InputError(
            "--distilled-lora is for the second stage of --recipe dev --stages 2; "
            "to use it in every step, give it as --lora with --recipe distilled"
        )
    settings, notices = SETTINGS[version], []
    if name == "distilled":
        for field in ("negative_prompt", *GUIDANCE):
            if getattr(request, field) is not None:
                raise InputError(
                    f"the distilled recipe has no guidance; drop {flag(field)}, or use a dev model's --recipe dev"
                )
        if trained_as == "dev" and not request.loras:
            notices.append("this transformer is a dev one: the distilled recipe needs the distilled LoRA as a --lora")
        if request.steps not in (None, DISTILLED_STEPS):
            notices.append(f"the distilled recipe was trained for {DISTILLED_STEPS} steps; quality may suffer")
        return Ltx2Recipe(name, stages, compat, settings, {}, (), None, notices)

    if trained_as == "distilled":
        notices.append("this transformer is a distilled one, which is not trained for the dev recipe's guidance")
    scales = {key: usual if (x := getattr(request, key)) is None else float(x) for key, usual in GUIDANCE.items()}
    guides = _guides(settings.stg_block * config.layers // Ltx2Config.layers, **scales)
    if compat and not config.perturbable and scales["stg"]:
        notices.append(f"diffusers' STG does nothing in LTX-{version}, so --compat diffusers leaves that pass out")
        guides = [guide for guide in guides if not guide.perturbed]
    negative = None
    if any(guide.negative for guide in guides):
        negative = _usual_negative(compat) if request.negative_prompt is None else request.negative_prompt
    elif request.negative_prompt is not None:
        notices.append("with --guidance 1 and --audio-guidance 1, nothing reads the negative prompt")
    return Ltx2Recipe(name, stages, compat, settings, scales, tuple(guides), negative, notices)


def _guides(
    block: int, *, guidance: float, audio_guidance: float, stg: float, modality_guidance: float
) -> list[Guidance]:
    """Those that have any weight."""
    guides = [
        Guidance(stg, stg, perturbed=(block,)),
        Guidance(guidance - 1, audio_guidance - 1, negative=True),
        Guidance(modality_guidance - 1, modality_guidance - 1, isolated=True),
    ]
    return [guide for guide in guides if guide.video_weight or guide.audio_weight]


def _usual_negative(compat: bool) -> str:
    """Lightricks' list of faults. diffusers ships all of it but its start, and its pipelines default to none."""
    if compat:
        return ""
    from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT

    return ", ".join([*NEGATIVE_TAGS, DEFAULT_NEGATIVE_PROMPT])
