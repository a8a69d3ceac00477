"""One call that puts our attention into a diffusers or transformers model."""

import itertools
from collections import Counter

from torch import nn

from ..engine.errors import InputError
from . import in_diffusers, in_transformers
from .methods import SparsePolicy
from .triage import Triage

_SERIALS = itertools.count()


def switch_attention(
    model: nn.Module, spec: str, *, tau: float = 1.0, prefix: int = 0, min_rows: int = 512
) -> Counter[str]:
    """Make `model` attend with `spec`, such as `sage` or `dense:cudnn`, and return counts that grow as it runs.

    Plain self-attention over `min_rows` or more is counted as `method:provider`. Any other call runs on the
    library's own SDPA and is counted as `exact:reason`. For `sparse`, the first `prefix` rows stay exact.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"{type(model).__name__} is not a torch module; pass the model, such as pipeline.transformer")
    for option, value, least in [("prefix", prefix, 0), ("min_rows", min_rows, 1)]:
        if not isinstance(value, int) or value < least:
            raise InputError(f"{option} must be a whole number of at least {least}, not {value!r}")
    triage = Triage(spec, SparsePolicy(tau=tau), prefix, min_rows)
    layers, parts = in_diffusers.switchable(model), in_transformers.switchable(model)
    if not layers and not parts:
        raise InputError(
            f"{type(model).__name__} has no attention that can be switched; "
            "pass a diffusers model that takes attention backends, or a transformers model"
        )
    name = f"h3gen_{next(_SERIALS)}"  # both libraries' registries are global, so each switch gets its own entry
    if layers:
        in_diffusers.switch(layers, triage, name)
    if parts:
        in_transformers.switch(parts, triage, name)
    return triage.calls
