"""Weights by name, read one at a time. Opening a checkpoint reads headers alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import InputError, brief
from .files import fingerprint, read_json

Shapes = Mapping[str, tuple[int, ...]]
FLOAT_TYPES = ("F64", "F32", "BF16", "F16")


class Checkpoint(Protocol):
    name: str  # for messages
    identity: str  # changes when the weights do, for cache keys
    shapes: Shapes

    def read(self, key: str, where: torch.device) -> Tensor: ...


class Safetensors:
    """One safetensors file, or a folder with one file or an index of shards."""

    def __init__(self, path: Path, *, quantised_allowed: bool = False) -> None:
        self.name = str(path)
        files = _weight_files(path) if path.is_dir() else [path]
        handles = [open_safetensors(file) for file in files]
        self._handles = {key: handle for handle in handles for key in handle.keys()}  # noqa: SIM118
        slices = {key: handle.get_slice(key) for key, handle in self._handles.items()}
        self.shapes: Shapes = {key: tuple(piece.get_shape()) for key, piece in slices.items()}
        self.dtypes: dict[str, str] = {key: piece.get_dtype() for key, piece in slices.items()}
        self.metadata = {key: value for handle in handles for key, value in (handle.metadata() or {}).items()}
        self.identity = fingerprint(files)
        for key, dtype in self.dtypes.items():
            if dtype not in FLOAT_TYPES and not quantised_allowed:
                raise InputError(f"{path} is quantised ({key} is {dtype}); use the 16-bit or 32-bit weights")

    def read(self, key: str, where: torch.device) -> Tensor:
        return self._handles[key].get_tensor(key).to(where)


def open_safetensors(path: Path) -> safe_open:
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the path, or finish the download")
    try:
        return safe_open(path, "pt", backend="pread")  # Windows would charge a mapping of all 144 GB to the page file
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({brief(error)}); "
            "if it was cut off or is a Git LFS pointer, fetch it again"
        ) from error


def open_component(path: Path, model_config: Callable[[], Path | None]) -> tuple[dict[str, Any], Safetensors]:
    """The config and weights in a file or folder. A config beside the weights wins over the model's own."""
    weights = Safetensors(path)
    config = (path if path.is_dir() else path.parent) / "config.json"
    return read_json(config if config.exists() else model_config() or config), weights


@contextmanager
def understood(path: Path, role: str) -> Iterator[None]:
    """Around code that reads a config: some other model's lacks a field, or has one of another type."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise InputError(
            f"the config of {path} is not that of {role} ({type(error).__name__}: {brief(error)}); "
            "give the one from the model's diffusers folder"
        ) from error


def require_shapes(checkpoint: Checkpoint, expected: Shapes, role: str, *, others_allowed: bool = False) -> None:
    """Refuse a checkpoint that lacks a tensor, has one of another shape, or has one that nothing would use."""
    advice = f"check that it is {role}, and that its config belongs to it"
    for key, shape in expected.items():
        if key not in checkpoint.shapes:
            raise InputError(f"{checkpoint.name} has no tensor {key}; {advice}")
        if checkpoint.shapes[key] != shape:
            raise InputError(
                f"{key} in {checkpoint.name} is {list(checkpoint.shapes[key])}, not {list(shape)}; {advice}"
            )
    if not others_allowed and (unused := sorted(checkpoint.shapes.keys() - expected.keys())):
        raise InputError(f"{checkpoint.name} has a tensor that h3gen would ignore, {unused[0]}; {advice}")


def _weight_files(folder: Path) -> list[Path]:
    # A variant such as model.fp16.safetensors has a longer name than the file it varies.
    def plainest(pattern: str) -> list[Path]:
        return sorted(folder.glob(pattern), key=lambda path: (path.name.count("."), path.name))

    if indexes := plainest("*.safetensors.index*.json"):
        return [folder / name for name in sorted(set(read_json(indexes[0]).get("weight_map", {}).values()))]
    files = plainest("*.safetensors")
    if not files:
        raise InputError(f"{folder} holds no .safetensors weights (pickles are never read); name the folder that does")
    if len(files) > 1 and files[0].name.count(".") == files[1].name.count("."):
        raise InputError(f"{folder} holds several weight files and no index; name one, or download the index")
    return files[:1]
