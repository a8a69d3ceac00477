"""What a checkpoint says of itself: its tensors' names and shapes under any prefix, and the config beside it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint, KeyTest, Shapes, anything
from .errors import InputError
from .files import read_json
from .keymap import KeyMap, Remapped, Stored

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
