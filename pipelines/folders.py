"""Where a model's components are: in a folder, on the hub, or named one by one."""

import re
from pathlib import Path

from ..engine.errors import InputError, brief
from ..engine.files import user_path
from ..engine.record import log

_LICENCE = (
    "downloading from {0}: read https://huggingface.co/{0}/blob/main/LICENSE first. "
    "MiniMax H3's licence is reported to grant no rights in the EU, the UK, South Korea or the USA"
)


class ModelFolder:
    """A diffusers folder, or a hub repository of one. Components are fetched only when asked for."""

    def __init__(self, model: str) -> None:
        self.name = model
        self._root: Path | None = user_path(model)
        self._announced = False
        self._snapshots: dict[str, Path] = {}
        if model and self._root.is_dir():
            return
        if self._root.is_file():
            raise InputError(f"--model {model} is a file; give the model's folder, or pass the file as --transformer")
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) or self._root.parent.is_dir():
            raise InputError(f"there is no model folder {model!r}; give a folder, a hub id, demo or synthetic")
        self._root = None

    def find(self, name: str) -> Path | None:
        """A sub-folder or file of the model, if it has one."""
        part = name.partition("/")[0]
        if not self._root and part not in self._snapshots:
            self._snapshots[part] = self._download(part)
        path = (self._root or self._snapshots[part]) / name
        return path if path.exists() else None

    def _download(self, name: str) -> Path:
        from huggingface_hub import snapshot_download

        # H3's repository holds every layout, half a terabyte in all.
        wanted = [name, *(f"{name}/*.{kind}" for kind in ("json", "txt", "model", "safetensors"))]
        revision = next((folder.name for folder in self._snapshots.values()), None)  # every part from one commit
        try:
            # A dry run asks first, so that a mistyped id gets its error and no licence notice.
            pending = snapshot_download(self.name, dry_run=True, revision=revision, allow_patterns=wanted)
        except Exception:
            pending = []  # offline: the cache may still have it, and the call below names the cause if not
        if not self._announced and any(file.will_download for file in pending):
            self._announced = True
            log.warning(_LICENCE.format(self.name))
        try:
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=wanted))
        except Exception as error:
            raise InputError(
                f"{self.name} is no folder here, and the hub did not give it ({brief(error)}); check --model"
            ) from error
