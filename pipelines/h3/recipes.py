"""How the published few-step LoRAs were trained to be sampled. Turbo's files do not say, so they go by name."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ...engine.errors import InputError, brief
from ..request import MAX_STEPS, SHIFT_RANGE

MAX_NAMED_STEPS = 16  # a larger number in a name counts steps of training
HYPERFLOW_GRID = (1.0, 0.931506, 0.839236, 0.703462, 0.5, 0.296538, 0.160764, 0.068494, 0.0)


@dataclass(frozen=True)
class H3Recipe:
    name: str
    steps: int
    video_shift: float
    alpha: float | None = None  # for a file that states none
    audio_shift: float = 3.0
    grid: tuple[float, ...] | None = None
    end_gate: float | None = None  # the share of a step's end time in the time embedding


_BY_NAME = (
    H3Recipe("fl2v_turbo_4step_v0.1", 4, 12.0, 8),
    H3Recipe("fl2v_turbo_4step_v0.1_768p_sla", 4, 6.0, 128),
    H3Recipe("fl2v_turbo_4step_v1.0_768p", 4, 6.0, 128),
    H3Recipe("fl2v_turbo_4step_v1.1_768p", 4, 6.0, 128),
    H3Recipe("fl2v_turbo_4step_v1.2_768p", 4, 6.0, 8),
    H3Recipe("fl2v_turbo_4step_v1.3_768p", 4, 6.0),
    H3Recipe("fl2v_turbo_8step_v1.0", 8, 12.0, 8),
    H3Recipe("fl2v_turbo_8step_v1.0_768p", 8, 6.0, 8),
    H3Recipe("fl2v_turbo_8step_v1.2_768p", 8, 12.0, 128),
    H3Recipe("ref2v_turbo_4step_v0.1", 4, 12.0, 8),
    H3Recipe("ref2v_turbo_8step_v1.0_768p", 8, 6.0, 8),
    H3Recipe("h3_turbo_v4_step600", 8, 12.0),
)
_VARIANT = re.compile(r"(?<![a-z0-9])(?:(?!544p)\d{3,4}p|sla|vsa)(?![a-z0-9])")  # words that mark another training run
_STEPS = re.compile(
    r"(?<!\d)(?<!\d\.)(?<![^2]v)(?<!^v)"  # no end of a longer number, and no version: "1.5steps", "v4step"
    r"(?:(\d\d?)steps?+|(?<![a-z])(\d\d?)[-_ ]steps?+(?![-_ ]\d{2,}+(?!p)))"  # no "epoch_4_step_600"
    r"(?=[^a-z\d]|(?-i:[A-Z])|v\d|lora|$)",  # the word ends: "4step_v1", "4stepV10"
    re.IGNORECASE,
)
_UNNAMED = "adapter_model", "pytorch_lora_weights"  # as PEFT and diffusers save every LoRA


def find_recipe(path: Path, metadata: Mapping[str, str], has_end_embedder: bool) -> H3Recipe | None:
    name = re.sub(r"[-. ]", "_", path.name.lower())
    name = re.sub(r"lightx2v_|alpha\d+_", "", name).replace("larryvrh_v", "turbo_v")  # as other hosts rename them
    if has_end_embedder or "hyperflow_sigmas" in metadata or "hyperflow_8step" in name:
        try:
            return _hyperflow(metadata, has_end_embedder)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"the HyperFlow settings in {path} are unusable ({brief(error)}); fetch it again"
            ) from error
    for recipe in _BY_NAME:
        entry = recipe.name.replace(".", "_")
        if re.search(rf"{entry}(?!\d)", name) and set(_VARIANT.findall(name)) == set(_VARIANT.findall(entry)):
            return recipe
    return None


def steps_in_name(path: Path) -> int | None:
    """The steps that a few-step LoRA's name gives, if it gives one number. An unnamed file goes by its folder."""
    name = path.absolute().parent.name if path.stem in _UNNAMED else path.name
    counts = {int(joined or apart) for joined, apart in _STEPS.findall(name)}
    few = counts & set(range(1, MAX_NAMED_STEPS + 1))
    return few.pop() if len(few) == 1 else None


def _hyperflow(metadata: Mapping[str, str], has_end_embedder: bool) -> H3Recipe:
    stated = metadata.get("hyperflow_sigmas")
    grid = tuple(map(float, json.loads(f"[{stated.strip(' []')}]"))) if stated else HYPERFLOW_GRID
    if grid[:1] + grid[-1:] != (1, 0) or not all(a > b for a, b in pairwise(grid)) or len(grid) > MAX_STEPS + 1:
        raise ValueError(f"hyperflow_sigmas must fall from 1 to 0 in at most {MAX_STEPS} steps")
    usual = {"gate": 0.25, "video_shift": 12, "audio_shift": 3}
    gate, video, audio = (float(metadata.get(f"hyperflow_{name}", value)) for name, value in usual.items())
    if not (0 <= gate <= 1 and all(SHIFT_RANGE[0] <= shift <= SHIFT_RANGE[1] for shift in (video, audio))):
        raise ValueError("the gate must be from 0 to 1, and the shifts from {} to {}".format(*SHIFT_RANGE))
    if not has_end_embedder:
        return H3Recipe("HyperFlow without its end time", len(grid) - 1, video, audio_shift=audio, grid=grid)
    return H3Recipe("HyperFlow", len(grid) - 1, video, audio_shift=audio, grid=grid, end_gate=gate)
