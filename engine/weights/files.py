"""Which files hold a component's weights, and what kind of file each is."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Literal

from ..errors import InputError, brief
from ..files import read_json

PICKLES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")
_PICKLE_STARTS = (b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))  # torch.save writes a zip
_NO_PICKLES = "pickles can run code, so h3gen never reads them; use the .safetensors version"


def weight_files(path: Path, needed: Callable[[str], object]) -> list[Path]:
    """List the weight files at a path: the file itself, a folder's one file, or its shards with a needed tensor."""
    if re.search(r"(-\d+-of-(?!0*1\.)\d+\.safetensors|\.index\.json)$", path.name.lower()):
        raise InputError(f"{path} is one file of a sharded checkpoint; give its folder")
    if not path.is_dir():
        return [path]
    names = [file.name for file in path.glob("[!.]*")]  # macOS leaves ._ files
    if indexes := preferred_indexes(names):
        return _shards([path / index for index in indexes], needed)
    files = [path / name for name in unsharded(names)]
    if len(files) > 1:
        raise InputError(f"{path} holds several weight files and no index; name one, or download the index")
    if files:
        return files
    if pickles := [path / name for name in sorted(names) if name.lower().endswith(PICKLES)]:
        raise InputError(f"{pickles[0]} is the only kind of weights in its folder: {_NO_PICKLES}")
    raise InputError(f"{path} holds no .safetensors or .gguf weights; name the folder that does")


def preferred_indexes(names: Iterable[str]) -> list[str]:
    """Pick the shard indexes among a folder's files. diffusers' name is last: Lightricks' Gemma has a stale one."""
    return sorted(_plainest(names, "*.safetensors.index*.json"), key=lambda name: "diffusion_pytorch_model" in name)


def unsharded(names: Collection[str]) -> list[str]:
    """Pick the files that may be a folder's weights, if it has no index."""
    return _plainest(names, "*.safetensors") or _plainest(names, "*.gguf")


def _plainest(names: Iterable[str], pattern: str) -> list[str]:
    """Pick the matches with the fewest dots, which leaves out variants such as model.fp16.safetensors."""
    found = sorted((name.count("."), name) for name in names if Path(name.lower()).match(pattern))
    return [name for dots, name in found if dots == found[0][0]]


def container(path: Path) -> Literal["safetensors", "gguf"]:
    """Tell a file's format from its first bytes, whatever its name, and refuse one that is plainly no weights."""
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the path, or finish the download")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path} ({brief(error)}); check its permissions") from error
    if start.startswith(b"GGUF"):
        return "gguf"
    if start[7:9] == b"\0{":  # before the others, because a header's length can begin like a pickle
        return "safetensors"
    if b"version https://git-lfs" in start:
        raise InputError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`, or download the file")
    if start.startswith(_PICKLE_STARTS):
        raise InputError(f"{path} is a pickle or a zip: {_NO_PICKLES}")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise InputError(f"{path} is a web page, not the weights; download it again with the page's download link")
    return "safetensors"


def _shards(indexes: list[Path], needed: Callable[[str], object]) -> list[Path]:
    """List the needed shards of the first index whose download is complete."""
    faults = []
    for index in indexes:
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise InputError(f"{index} does not list the shards; download it again")
        shards = sorted({index.parent / name for key, name in weight_map.items() if needed(key)})
        if not (missing := [shard for shard in shards if not shard.is_file()]):
            return shards
        faults.append(f"there is no file {missing[0]} (missing shards: {len(missing)} of {len(shards)})")
    raise InputError(f"{faults[0]}; finish the download")
