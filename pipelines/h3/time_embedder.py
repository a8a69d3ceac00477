"""The time embedder that a pruned transformer lacks, for LoRAs whose AdaLN factors read its output."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint
from ...engine.errors import InputError
from ...engine.headers import Header, as_named
from ...engine.weights import Weights, open_weights
from ..models.model import ModelBase
from ..models.roles import header_of
from .download import downloaded_time_embedders, in_time_embedder, task_flag, time_embedder_name
from .keys import in_diffusers
from .places import partition_of

_ROLE = "H3's time embedder"
_FIRST, _SECOND = "time_embedder.proj_in", "time_embedder.proj_out"


def find_time_embedder(model: ModelBase[Any, Any], partition: str, lora: Path) -> Checkpoint:
    """The four tensors, under canonical names, of the unpruned transformer of this partition."""
    if embedder := next(filter(None, map(_embedder_in, _candidates(model, partition))), None):
        model.add_source(Path(embedder.name), in_time_embedder)
        return embedder
    raise InputError(
        f"{lora} changes AdaLN at full width, so it needs the time embedder, which this pruned transformer lacks; "
        f"run `h3gen download --only time-embedder{task_flag(partition)}` (63 MB), or use an unpruned transformer"
    )


def _candidates(model: ModelBase[Any, Any], partition: str) -> Iterator[Weights | None]:
    """The model's own come before the official one, since it may be a fine-tune."""
    if path := model.find(time_embedder_name(partition)):
        yield open_weights(path)
    for path in model.weight_files():
        if partition_of(path) == partition:
            yield header_of(path, in_time_embedder)
    yield from map(open_weights, downloaded_time_embedders(partition))


def _embedder_in(file: Weights | None) -> Checkpoint | None:
    for key_map in as_named, in_diffusers:
        first, second = (key_map(f"{layer}.weight").keys[0] for layer in (_FIRST, _SECOND))
        if file and any(f".{key}".endswith(f".{first}") for key in file.shapes):
            header = Header(file, _ROLE, first)
            (hidden, features), (width, _) = header.sizes(first, 2), header.sizes(second, 2)
            shapes = {f"{_FIRST}.weight": (hidden, features), f"{_SECOND}.weight": (width, hidden)}
            return header.present({**shapes, f"{_FIRST}.bias": (hidden,), f"{_SECOND}.bias": (width,)}, key_map)
    return None
