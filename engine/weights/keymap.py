"""A checkpoint's stored names, shapes and config, and the maps that present them under a model's canonical names."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..files import read_json
from ..ops.formats import Held, Operand, combine_rows, derived
from .checkpoint import Checkpoint, Encoding, KeyTest, Shapes, anything, nothing, require_shapes


class Stored(NamedTuple):
    """How one canonical tensor is stored: as equal runs of its rows, perhaps in another order."""

    keys: tuple[str, ...]
    reorder: Callable[[Tensor], Tensor] | None = None  # permutes the first dimension, and does nothing else

    def assemble(self, *parts: Tensor) -> Tensor:
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.reorder(whole) if self.reorder else whole


KeyMap = Callable[[str], Stored]


def stack_heads(x: Tensor, heads: int) -> Tensor:
    """Rows that hold q, k and v head by head, as all of q, then k, then v."""
    return x.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)


def swap_halves(x: Tensor) -> Tensor:
    return x.roll(len(x) // 2, 0)


def stored_shapes(canonical: Shapes, key_map: KeyMap) -> Shapes:
    stored: dict[str, tuple[int, ...]] = {}
    for name, (rows, *rest) in canonical.items():
        keys = key_map(name).keys
        stored |= dict.fromkeys(keys, (rows // len(keys), *rest))
    return stored


class Remapped(Checkpoint):
    def __init__(
        self, source: Checkpoint, canonical: Shapes, key_map: KeyMap, role: str, *, spare: KeyTest = nothing
    ) -> None:
        require_shapes(source, stored_shapes(canonical, key_map), role, spare=spare)
        self.name, self.identity, self.shapes = source.name, source.identity, canonical
        self._source, self._key_map = source, key_map
        self.encodings = {name: encoding for name in canonical if (encoding := self._encoding(name))}

    def read(self, key: str, device: torch.device) -> Tensor:
        layout = self._key_map(key)
        return layout.assemble(*(self._source.read(part, device) for part in layout.keys))

    def stored(self, key: str, device: torch.device) -> Held:
        if key not in self.encodings:
            return self.read(key, device)
        layout = self._key_map(key)
        parts = [self._source.stored(part, device) for part in layout.keys]
        if len(parts) == 1 and not layout.reorder:
            return parts[0]
        if self.encodings[key].format:
            return combine_rows([part for part in parts if isinstance(part, Operand)], layout.assemble)
        return derived(parts, self.shapes[key], layout.assemble)

    def _encoding(self, name: str) -> Encoding | None:
        """Parts in different formats have no GEMM in common, so they are joined once they are decoded."""
        keys, source = self._key_map(name).keys, self._source
        if not any(key in source.encodings for key in keys):
            return None
        parts = [source.encodings.get(key) or Encoding("plain", 2 * math.prod(source.shapes[key])) for key in keys]
        return Encoding(
            "+".join(dict.fromkeys(part.name for part in parts)),
            sum(part.size for part in parts),
            parts[0].format if len({part.format for part in parts}) == 1 else None,
            any(part.full_precision for part in parts),
        )


class Reshaped(Checkpoint):
    """A checkpoint in which some tensors have other shapes, with their values in the same order."""

    def __init__(self, source: Checkpoint, shapes: Shapes) -> None:
        self.name, self.identity, self.shapes = source.name, source.identity, {**source.shapes, **shapes}
        self.encodings = {key: encoding for key, encoding in source.encodings.items() if key not in shapes}
        self._source = source

    def read(self, key: str, device: torch.device) -> Tensor:
        return self._source.read(key, device).view(self.shapes[key])

    def stored(self, key: str, device: torch.device) -> Held:
        return self._source.stored(key, device) if key in self.encodings else self.read(key, device)


class Joined(Checkpoint):
    """The tensors of several checkpoints, whose names differ."""

    def __init__(self, *sources: Checkpoint) -> None:
        self.name = " with ".join(dict.fromkeys(source.name for source in sources))
        self.identity = " ".join(source.identity for source in sources)
        self._sources = {key: source for source in sources for key in source.shapes}
        self.shapes = {key: source.shapes[key] for key, source in self._sources.items()}
        self.encodings = {key: encoding for source in sources for key, encoding in source.encodings.items()}

    def read(self, key: str, device: torch.device) -> Tensor:
        return self._sources[key].read(key, device)

    def stored(self, key: str, device: torch.device) -> Held:
        return self._sources[key].stored(key, device)


ConfigFinder = Callable[[], Path | None]  # the model's config for a component that came from elsewhere
Component = tuple[dict[str, Any], Checkpoint]  # a library's config, and weights under its names


def own_config(path: Path, role: str, *marks: str) -> dict[str, Any]:
    """The config in a folder or beside a file, known by one of these fields. Beside a file, another's is no fault."""
    file = (path if path.is_dir() else path.parent) / "config.json"
    if not file.is_file():
        return {}
    if (config := read_json(file)).keys() & marks:
        return config
    if path.is_dir():
        raise InputError(f"the config of {path} is not that of {role}; restore it, or download it again")
    return {}


def shared_config(finder: ConfigFinder) -> dict[str, Any]:
    return read_json(path) if (path := finder()) else {}


def as_named(name: str) -> Stored:
    return Stored((name,))


def renamed(name: str, patterns: dict[str, str]) -> str:
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name


def count(shapes: Shapes, stack: str) -> int:
    """How long the list of modules named `stack` is."""
    numbers = (re.match(rf"{re.escape(stack)}\.(\d{{1,4}})\.", key) for key in shapes)
    return 1 + max((int(number[1]) for number in numbers if number), default=-1)


class Header:
    """The tensors that share a prefix with the first of `anchors` to be found, less that prefix, and renamed."""

    def __init__(self, source: Checkpoint, role: str, *anchors: str, rename: Callable[[str], str] = str) -> None:
        found = [key[: -len(end)] for end in anchors for key in source.shapes if f".{key}".endswith(f".{end}")]
        if not found:
            raise InputError(f"{source.name} is not {role}: it has no tensor {anchors[0]}; give that file instead")
        self._source, self._role, self._prefix = source, role, found[0]
        self._keys = {rename(key.removeprefix(found[0])): key for key in source.shapes if key.startswith(found[0])}
        self.shapes = {name: source.shapes[key] for name, key in self._keys.items()}

    def sizes(self, key: str, dimensions: int) -> tuple[int, ...]:
        if len(self.shapes.get(key, ())) != dimensions or not all(self.shapes[key]):
            raise InputError(f"{self._source.name} has no {dimensions}-d tensor {key}; check that it is {self._role}")
        return self.shapes[key]

    def present(self, canonical: Shapes, key_map: KeyMap = as_named, *, spare: KeyTest = anything) -> Checkpoint:
        """These tensors under canonical names. Any other is refused, unless it is known to be `spare`."""

        def prefixed(name: str) -> Stored:
            stored = key_map(name)
            return stored._replace(keys=tuple(self._keys.get(key, self._prefix + key) for key in stored.keys))

        refused = {key for name, key in self._keys.items() if not spare(name)}
        return Remapped(self._source, canonical, prefixed, self._role, spare=lambda key: key not in refused)
