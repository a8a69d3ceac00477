"""A request's LoRAs: what they add to each tensor, and a count of what was applied."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.lora import Delta, Factors, padded_rank, summed
from ...engine.routes import Route
from .lora_files import LoraFile


class Loras:
    def __init__(self, files: Sequence[LoraFile] = (), notices: Sequence[str] = ()) -> None:
        self._active: Sequence[LoraFile] = [file for file in files if file.strength]
        self._applied: dict[LoraFile, set[Delta]] = {file: set() for file in files}
        self.identity, self.notices = tuple(file.identity for file in files), list(notices)

    def changes(self, key: str) -> bool:
        return any(key in file.deltas for file in self._active)

    def identity_at(self, keys: Collection[str]) -> list[object]:
        """Of the files that change any of these tensors."""
        return [file.identity for file in self._active if any(key in keys for key in file.deltas)]

    def factors(self, key: str, where: torch.device) -> Factors | None:
        """The change to a weight that is too large or too coarse to merge it into."""
        changes = [delta.factors(where) for delta in self._applying(key)]
        return summed(changes) if changes else None

    def read(self, weights: Checkpoint, key: str, where: torch.device) -> Tensor:
        """A tensor in fp32 with its changes merged."""
        deltas = list(self._applying(key))
        tensor = weights.read(self._base(key), where).to(torch.float32, copy=bool(deltas))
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
                "recipe": file.recipe_name,
                "alpha_from": dict(file.alpha_sources),
                "modules": sum(delta.down is not None for delta in applied),
                "diffs": sum(delta.down is None for delta in applied),
            }
            for file, applied in self._applied.items()
        ]

    def _base(self, key: str) -> str:
        """The model's tensor that `key` starts from."""
        return key

    def _applying(self, key: str) -> Iterator[Delta]:
        for file in self._active:
            for delta in file.deltas.get(key, ()):
                self._applied[file].add(delta)
                yield delta
