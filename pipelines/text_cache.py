"""Text states on disk, so that a prompt passes through the 50 GB encoder once."""

import hashlib
from collections.abc import Callable, Sequence

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..engine.errors import RunError, brief
from ..engine.files import atomic, cache_folder
from ..engine.record import Run


def cached_states(key: Sequence[object], encode: Callable[[], Tensor], run: Run) -> Tensor:
    """`key` is everything that the states depend on."""
    path = cache_folder() / "text" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.safetensors"
    try:
        states = safetensors.torch.load(path.read_bytes())["states"]
    except (OSError, SafetensorError, KeyError):
        states = None
    run.facts["text"] = {"cached": states is not None}
    if states is None:
        states = encode()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as partial:
                partial.write_bytes(safetensors.torch.save({"states": states.contiguous()}))
        except (OSError, RunError) as error:
            run.warn(f"the prompt's states are not cached in {path.parent} ({brief(error)}); set H3GEN_CACHE")
    run.facts["text"]["tokens"] = len(states)
    return states
