"""Text states on disk, so that a prompt passes through an encoder of 25 or 50 GB once."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ...engine.errors import RunError, brief
from ...engine.files import atomic, cache_folder
from ...engine.record import Run

Tensors = dict[str, Tensor]
Prompt = TypeVar("Prompt")


def cached_texts(
    prompts: Iterable[tuple[object, Prompt]], encode: Callable[[list[Prompt]], list[Tensors]], at_once: int, run: Run
) -> Iterator[Tensors]:
    """Each prompt comes after its key, which is everything that its states depend on. `at_once` bounds the memory."""
    folder, remaining = cache_folder() / "text", iter(prompts)
    run.facts["text"] = {"cached": True}
    while group := list(islice(remaining, at_once)):
        paths = {folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.safetensors": x for key, x in group}
        texts = {path: _stored(path) for path in paths}
        if missing := [path for path in paths if not texts[path]]:
            run.facts["text"]["cached"] = False
            texts.update(zip(missing, encode([paths[path] for path in missing]), strict=True))
        try:
            for path in missing:
                _store(path, texts[path])
        except (OSError, RunError) as error:
            run.warn(f"the prompt's states are not cached in {folder} ({brief(error)}); set H3GEN_CACHE")
        yield from texts.values()


def _stored(path: Path) -> Tensors:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError):
        return {}


def _store(path: Path, text: Tensors) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save({name: x.contiguous() for name, x in text.items()}))
