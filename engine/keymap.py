"""A stored layout presented under a model's canonical names, so that nothing later knows where weights came from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .checkpoint import Checkpoint, Shapes, require_shapes


class Stored(NamedTuple):
    """How one canonical tensor is stored: as equal runs of its rows, perhaps in another order."""

    keys: tuple[str, ...]
    reorder: Callable[[Tensor], Tensor] | None = None


KeyMap = Callable[[str], Stored]


def swap_halves(x: Tensor) -> Tensor:
    return x.roll(len(x) // 2, 0)


def stored_shapes(canonical: Shapes, key_map: KeyMap) -> Shapes:
    stored: dict[str, tuple[int, ...]] = {}
    for name, (rows, *rest) in canonical.items():
        keys = key_map(name).keys
        stored |= dict.fromkeys(keys, (rows // len(keys), *rest))
    return stored


class Remapped:
    def __init__(
        self, source: Checkpoint, canonical: Shapes, key_map: KeyMap, role: str, *, others_allowed: bool = False
    ) -> None:
        require_shapes(source, stored_shapes(canonical, key_map), role, others_allowed=others_allowed)
        self.name, self.identity, self.shapes = source.name, source.identity, canonical
        self._source, self._key_map = source, key_map

    def read(self, key: str, where: torch.device) -> Tensor:
        keys, reorder = self._key_map(key)
        parts = [self._source.read(part, where) for part in keys]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return reorder(whole) if reorder else whole
