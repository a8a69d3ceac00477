"""Text states on disk, so that a prompt passes through the 50 GB encoder once."""

import hashlib
from collections.abc import Callable, Sequence

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..engine.errors import RunError, brief
from ..engine.files import atomic, cache_folder
from ..engine.record import Run

Text = tuple[Tensor, Tensor]  # the states, and where the pictures lie among them


def cached_text(key: Sequence[object], encode: Callable[[], Text], run: Run) -> Text:
    """`key` is everything that the states depend on."""
    path = cache_folder() / "text" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.safetensors"
    try:
        stored = safetensors.torch.load(path.read_bytes())
        text = stored["states"], stored["pictured"]
    except (OSError, SafetensorError, KeyError):
        text = None
    run.facts["text"] = {"cached": text is not None}
    if text is None:
        text = encode()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as partial:
                partial.write_bytes(safetensors.torch.save({"states": text[0].contiguous(), "pictured": text[1]}))
        except (OSError, RunError) as error:
            run.warn(f"the prompt's states are not cached in {path.parent} ({brief(error)}); set H3GEN_CACHE")
    run.facts["text"]["tokens"] = len(text[0])
    return text
