"""A request's LoRAs for H3, and the schedule that they ask for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from ...engine.checkpoint import Checkpoint
from ..lora_spec import LoraSpec
from ..models import loras
from .config import TransformerConfig
from .lora_files import END_EMBEDDER, H3LoraFile
from .sampler import Schedule


class Loras(loras.Loras):
    _active: Sequence[H3LoraFile]

    @classmethod
    def opened(cls, files: Sequence[tuple[Any, ...]], config: TransformerConfig, weights: Checkpoint) -> Self:
        """From each file's path and strength. They are checked against the model from headers alone."""
        return cls([H3LoraFile(LoraSpec(*spec), config, weights.shapes) for spec in files])

    @property
    def end_gate(self) -> float | None:
        """The share of each step's end time in the time embedding, if a LoRA was trained on both."""
        gates = (file.recipe.end_gate for file in self._active if file.recipe)
        return next((gate for gate in gates if gate is not None), None)

    def schedule(
        self, *, steps: int | None, shift: float | None, audio_shift: float | None, sampler: str, default: Schedule
    ) -> tuple[Schedule, list[str]]:
        """What was asked for, else the first known recipe, else `default`; and notices that say so."""
        given = {"steps": steps, "video_shift": shift, "audio_shift": audio_shift}
        asked: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        schedule, notices, leader = replace(default, sampler=sampler, **asked), [], None
        for file in self._active:
            name, recipe = file.path.name, file.recipe
            if recipe and leader:
                notices.append(f"{name} is a few-step LoRA too, but the schedule is that of {leader}")
            elif recipe:
                trained = Schedule(recipe.steps, recipe.video_shift, recipe.audio_shift, grid=recipe.grid)
                schedule, leader = replace(trained, sampler=sampler, **asked), name
                alpha = (
                    f" and alpha {file.alpha.value:g}"
                    if file.alpha.source in file.alpha_sources and file.alpha.value
                    else ""
                )
                outcome = "using that" if schedule == trained else f"as asked, using {_described(schedule)}"
                notices.append(f"{name} is {recipe.name}, made for {_described(trained)}{alpha}; {outcome}")
            elif "turbo" in name.lower() and steps is None:
                notices.append(f"no recipe is known for {name}; if it is a few-step LoRA, set --steps and --shift")
            if file.style == "diffusers" and "rank" in file.alpha_sources and not recipe:
                notices.append(f"{name} states no alpha, so the rank is used; if it was renamed, give its name back")
        return schedule, notices

    def mismatches(self, partition: str | None) -> list[str]:
        """Notices for LoRAs trained on the other of H3's two transformers, whose keys and shapes are the same."""
        other = {"fl2va": "ref2v", "ref2va": "fl2v"}.get(partition or "")
        return [
            f"{file.path.name} was trained on the {other}a transformer, and this is the {partition} one"
            for file in self._active
            if other and file.recipe and file.recipe.name.startswith(other)
        ]

    def _base(self, key: str) -> str:
        return key.replace(END_EMBEDDER, "time_embedder")


def _described(schedule: Schedule) -> str:
    grid = " on its own grid" if schedule.grid else ""
    return (
        f"{schedule.steps} {schedule.sampler} steps{grid} "
        f"at shift {schedule.video_shift:g}, audio shift {schedule.audio_shift:g}"
    )
