"""Tensors on disk that are slow to compute. A file that is missing or damaged is computed again."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from .errors import RunError, brief
from .files import atomic, cache_folder

Tensors = dict[str, Tensor]


class TensorCache:
    def __init__(self, name: str, what: str, warn: Callable[[str], None], most: int | None = None) -> None:
        """A key is everything that its tensors depend on. Beyond `most` files, the oldest are deleted."""
        self._folder, self._what, self._warn, self._most = cache_folder() / name, what, warn, most

    def get(self, key: object) -> Tensors:
        """Empty if there are none."""
        try:
            return safetensors.torch.load_file(self._path(key), backend="pread")
        except (OSError, SafetensorError):
            return {}

    def put(self, key: object, tensors: Tensors) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic(self._path(key)) as partial:
                partial.write_bytes(safetensors.torch.save({name: x.contiguous() for name, x in tensors.items()}))
        except (OSError, RunError) as error:
            self._warn(f"{self._what} are not cached in {self._folder} ({brief(error)}); set H3GEN_CACHE")
        if self._most:
            with suppress(OSError):  # another process may be deleting them too
                for file in sorted(self._folder.glob("*.safetensors"), key=lambda x: -x.stat().st_mtime)[self._most :]:
                    file.unlink()

    def _path(self, key: object) -> Path:
        return self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.safetensors"
