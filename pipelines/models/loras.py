"""A request's LoRAs: what they add to each tensor, and a count of what was applied."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.formats import Format
from ...engine.lora import Delta, Factors, branch_bytes, summed
from ...engine.lora_merge import Merge, merged, merged_at_each_use
from ...engine.packed import Held
from ...engine.routes import LinearScheme, read_weight
from .lora_files import LoraFile


class Loras:
    def __init__(self, files: Sequence[LoraFile] = (), notices: Sequence[str] = ()) -> None:
        self._active: Sequence[LoraFile] = [file for file in files if file.strength]
        self._applied: dict[LoraFile, set[Delta | Merge]] = {file: set() for file in files}
        self.identity = tuple(file.identity for file in files)
        self.notices = [*notices, *(notice for file in self._active for notice in file.notices)]

    def changes(self, key: str) -> bool:
        return any(key in file.deltas or key in file.merges for file in self._active)

    def merges_into(self, key: str) -> bool:
        """Whether a LoKr, a LoHa or a DoRA changes this weight."""
        return any(key in file.merges for file in self._active)

    def identity_at(self, keys: Collection[str]) -> list[object]:
        """Of the files that change any of these tensors."""
        return [file.identity for file in self._active if any(key in keys for key in (*file.deltas, *file.merges))]

    def factors(self, key: str, where: torch.device) -> Factors | None:
        """The change to a weight that is too large or too coarse to merge it into."""
        changes = [delta.factors(where) for delta in self._applying(key)]
        return summed(changes) if changes else None

    def read(self, weights: Checkpoint, key: str, where: torch.device) -> Tensor:
        """A tensor in fp32 with its changes merged."""
        deltas = list(self._applying(key))
        tensor = self.merged(key, weights.read(self._base(key), where)).to(torch.float32, copy=bool(deltas))
        for delta in deltas:
            delta.add_to(tensor)
        return tensor

    def merged(self, key: str, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A weight with the changes that `factors` cannot give. If it has none, it keeps its type."""
        return merged(weight, self._merging(key), dtype) if self.merges_into(key) else weight

    def weight(self, weights: Checkpoint, key: str, route: LinearScheme, where: torch.device) -> Held:
        """What a `Linear` on this route takes, beside the side branch of `factors`."""
        weight = read_weight(weights, key, route, where)
        if route.as_stored:
            return merged_at_each_use(weight, self._merging(key)) if self.merges_into(key) else weight
        assert isinstance(weight, Tensor)
        return self.merged(key, weight, torch.bfloat16 if route.weights is Format.BF16 else torch.float32)

    def merge_bytes(self, key: str, route: LinearScheme) -> int:
        """About what a large linear keeps on the device, to merge at each call."""
        merges = [merge for file in self._active for merge in file.merges.get(key, ())]
        return sum(merge.size for merge in merges) if route.as_stored else 0

    def branch_bytes(self, key: str, route: LinearScheme) -> int:
        """About what the side branch of a large linear takes on the device."""
        deltas = [delta for file in self._active for delta in file.deltas.get(key, ())]
        if not deltas:
            return 0
        return branch_bytes(sum(delta.rank for delta in deltas), deltas[0].sides, route)

    def record(self) -> list[dict[str, Any]]:
        return [
            {
                "file": str(file.path),
                "strength": file.strength,
                "style": file.style,
                "recipe": file.recipe_name,
                "alpha_from": dict(file.alpha_sources),
                "modules": sum(isinstance(change, Merge) or change.down is not None for change in applied),
                "diffs": sum(isinstance(change, Delta) and change.down is None for change in applied),
                "merged": sum(isinstance(change, Merge) for change in applied),
                **file.facts,
            }
            for file, applied in self._applied.items()
        ]

    def _base(self, key: str) -> str:
        """The model's tensor that `key` starts from."""
        return key

    def _merging(self, key: str) -> list[Merge]:
        merges = []
        for file in self._active:
            merges += file.merges.get(key, [])
            self._applied[file].update(file.merges.get(key, []))
        return merges

    def _applying(self, key: str) -> Iterator[Delta]:
        for file in self._active:
            for delta in file.deltas.get(key, ()):
                self._applied[file].add(delta)
                yield delta
