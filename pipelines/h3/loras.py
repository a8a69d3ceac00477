"""A request's LoRAs for H3, and the schedule that they ask for."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ...engine.checkpoint import Checkpoint
from ..lora_spec import LoraSpec
from ..models import loras
from .config import H3Config
from .lora_files import END_EMBEDDER, EmbedderFinder, H3LoraFile
from .places import partition_of
from .recipes import steps_in_name
from .sampler import H3Schedule

_FEW_STEP = re.compile(r"turbo|distil|lightning|dmd|h3.flex", re.IGNORECASE)  # in names that give no steps


class H3Loras(loras.Loras):
    _active: Sequence[H3LoraFile]

    @classmethod
    def opened(
        cls,
        files: Sequence[tuple[Any, ...]],
        config: H3Config,
        weights: Checkpoint,
        find_embedder: EmbedderFinder | None = None,
    ) -> Self:
        """From the fields of each file's `LoraSpec`. They are checked against the model before its weights are read."""
        return cls([H3LoraFile(LoraSpec(*spec), config, weights.shapes, find_embedder) for spec in files])

    @property
    def time_embedder(self) -> Checkpoint | None:
        """The unpruned model's, if a LoRA changes a pruned model's AdaLN at the full width."""
        return next((file.time_embedder for file in self._active if file.time_embedder), None)

    @property
    def end_gate(self) -> float | None:
        """The share of each step's end time in the time embedding, if a LoRA was trained on both."""
        gates = (file.recipe.end_gate for file in self._active if file.recipe)
        return next((gate for gate in gates if gate is not None), None)

    def schedule(
        self, *, steps: int | None, shift: float | None, audio_shift: float | None, sampler: str, default: H3Schedule
    ) -> tuple[H3Schedule, list[str]]:
        """What was asked for, else the first known recipe, else the steps in a name, else `default`; and notices."""
        given = {"steps": steps, "video_shift": shift, "audio_shift": audio_shift}
        asked: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        schedule, notices, leader = replace(default, sampler=sampler, **asked), [], None
        for file in sorted(self._active, key=lambda file: file.recipe is None):
            name, recipe, named = file.path.name, file.recipe, steps_in_name(file.path)
            if (recipe or named) and leader:
                notices.append(f"{name} is a few-step LoRA too, but the schedule is that of {leader}")
            elif recipe:
                trained = H3Schedule(recipe.steps, recipe.video_shift, recipe.audio_shift, grid=recipe.grid)
                schedule, leader = replace(trained, sampler=sampler, **asked), name
                alpha = (
                    f" and alpha {file.alpha.value:g}"
                    if file.alpha.source in file.alpha_sources and file.alpha.value
                    else ""
                )
                outcome = "using that" if schedule == trained else f"as asked, using {_described(schedule)}"
                notices.append(f"{name} is {recipe.name}, made for {_described(trained)}{alpha}; {outcome}")
            elif named and steps is None:
                schedule, leader = replace(schedule, steps=named), name
                notices.append(
                    f"no recipe is known for {name}, but its name says {named} steps; using {_described(schedule)}; "
                    "set --steps and --shift if its publisher gives others"
                )
            elif _FEW_STEP.search(name) and steps is None:
                notices.append(f"no recipe is known for {name}; if it is a few-step LoRA, set --steps and --shift")
            if file.style == "diffusers" and "rank" in file.alpha_sources and (not recipe or "v_turbo" in recipe.name):
                advice = (
                    "if it is too strong, lower its strength" if recipe else "if it was renamed, give its name back"
                )
                notices.append(f"{name} states no alpha, so the rank is used; {advice}")
        return schedule, [*self.notices, *notices]

    def mismatches(self, partition: str | None) -> list[str]:
        """Notices for LoRAs trained on the other of H3's two transformers, whose keys and shapes are the same."""
        other = {"fl2va": "ref2v", "ref2va": "fl2v"}.get(partition or "")
        return [
            f"{file.path.name} was trained on the {other}a transformer, and this is the {partition} one"
            for file in self._active
            if other and (file.recipe or steps_in_name(file.path)) and partition_of(Path(file.path.name)) == f"{other}a"
        ]

    def _base(self, key: str) -> str:
        return key.replace(END_EMBEDDER, "time_embedder")


def _described(schedule: H3Schedule) -> str:
    grid = " on its own grid" if schedule.grid else ""
    return (
        f"{schedule.steps} {schedule.sampler} steps{grid} "
        f"at shift {schedule.video_shift:g}, audio shift {schedule.audio_shift:g}"
    )
