"""A request's LoRAs: what they add to each tensor, the schedule that they ask for, and a count of what was applied."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.lora import Delta, Factors, padded_rank, summed
from ...engine.routes import Route
from .config import TransformerConfig
from .lora_files import LoraFile, base_key
from .sampler import Schedule


class Loras:
    def __init__(self, files: Sequence[LoraFile] = ()) -> None:
        self._files = files
        self._active = [file for file in files if file.strength]
        self._applied: dict[LoraFile, set[Delta]] = {file: set() for file in files}
        self.identity = tuple((file.source.identity, file.path, file.strength, repr(file.alpha)) for file in files)

    @classmethod
    def opened(cls, files: Sequence[tuple[Path, float]], config: TransformerConfig, weights: Checkpoint) -> Self:
        """From each file's path and strength. They are checked against the model from headers alone."""
        return cls([LoraFile(path, strength, config, weights.shapes) for path, strength in files])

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

    def factors(self, key: str, where: torch.device) -> Factors | None:
        """The change to a weight that is too large or too coarse to merge it into."""
        changes = [delta.factors(where) for delta in self._applying(key)]
        return summed(changes) if changes else None

    def read(self, weights: Checkpoint, key: str, where: torch.device) -> Tensor:
        """A tensor in fp32 with its changes merged."""
        deltas = list(self._applying(key))
        tensor = weights.read(base_key(key), where).to(torch.float32, copy=bool(deltas))
        for delta in deltas:
            delta.add_to(tensor)
        return tensor

    def branch_bytes(self, key: str, route: Route) -> int:
        """About what the side branch of a large linear takes on the device."""
        deltas = [delta for file in self._active for delta in file.deltas.get(key, ())]
        if not deltas:
            return 0
        rank = padded_rank(sum(delta.rank for delta in deltas))
        return rank * sum(deltas[0].sides) * route.inputs.dtype.itemsize

    def record(self) -> list[dict[str, Any]]:
        return [
            {
                "file": str(file.path),
                "strength": file.strength,
                "style": file.style,
                "recipe": file.recipe and file.recipe.name,
                "alpha_from": dict(file.alpha_sources),
                "modules": sum(delta.down is not None for delta in applied),
                "diffs": sum(delta.down is None for delta in applied),
            }
            for file, applied in self._applied.items()
        ]

    def _applying(self, key: str) -> Iterator[Delta]:
        for file in self._active:
            for delta in file.deltas.get(key, ()):
                self._applied[file].add(delta)
                yield delta


def _described(schedule: Schedule) -> str:
    grid = " on its own grid" if schedule.grid else ""
    return (
        f"{schedule.steps} {schedule.sampler} steps{grid} "
        f"at shift {schedule.video_shift:g}, audio shift {schedule.audio_shift:g}"
    )
