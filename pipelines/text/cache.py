"""Text states on disk, so that a prompt passes through an encoder of 25 or 50 GB once."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from ...engine.record import Run
from ...engine.tensor_cache import TensorCache, Tensors

Prompt = TypeVar("Prompt")


def cached_texts(
    prompts: Iterable[tuple[object, Prompt]], encode: Callable[[list[Prompt]], list[Tensors]], at_once: int, run: Run
) -> Iterator[Tensors]:
    """Each prompt comes after its key, which is everything that its states depend on. `at_once` bounds the memory."""
    cache, remaining = TensorCache("text", "the prompt's states", run.warn), iter(prompts)
    run.facts["text"] = {"cached": True}
    while group := list(islice(remaining, at_once)):
        texts = [cache.get(key) for key, _ in group]
        if missing := [n for n, text in enumerate(texts) if not text]:
            run.facts["text"]["cached"] = False
            for n, text in zip(missing, encode([group[n][1] for n in missing]), strict=True):
                texts[n] = text
                cache.put(group[n][0], text)
        yield from texts
