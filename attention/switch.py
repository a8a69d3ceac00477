"""One call that puts our attention into a diffusers or transformers model."""

import itertools
from collections import Counter

import torch
from torch import nn

from ..engine.errors import InputError
from ..engine.record import log
from . import in_diffusers, in_transformers
from .methods import SparsePolicy
from .triage import Dispatcher

_SERIALS = itertools.count()


def switch_attention(
    model: nn.Module, spec: str, *, tau: float = 1.0, prefix: int = 64, min_rows: int = 512
) -> Counter[str]:
    """Make `model` attend with `spec`, such as `sage` or `dense:cudnn`, and return counts that grow as it runs.

    Plain self-attention over `min_rows` or more is counted as `method:provider`. Any other call runs on the
    library's own SDPA and is counted as `exact:reason`. For `sparse`, the first `prefix` rows stay exact:
    models keep a class token, registers or text there, which are nothing like the mean of their block.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"{type(model).__name__} is not a torch module; pass the model, such as pipeline.transformer")
    for option, value, least in [("prefix", prefix, 0), ("min_rows", min_rows, 1)]:
        if not isinstance(value, int) or value < least:
            raise InputError(f"{option} must be a whole number of at least {least}, not {value!r}")
    triage = Dispatcher(spec, SparsePolicy(tau=tau), prefix, min_rows)
    layers, parts = in_diffusers.switchable_in_diffusers(model), in_transformers.switchable_in_transformers(model)
    if not layers and not parts:
        raise InputError(
            f"{type(model).__name__} has no attention that can be switched; "
            "pass a diffusers model that takes attention backends, or a transformers model"
        )
    name = f"h3gen_{next(_SERIALS)}"  # both libraries' registries are global, so each switch gets its own entry
    if layers:
        in_diffusers.switch_in_diffusers(layers, triage, name)
    if parts:
        in_transformers.switch_in_transformers(parts, triage, name)
    _IdleWatch(model, parts, triage, spec)
    return triage.calls


class _IdleWatch:
    """A forward hook that warns if the model has run and the switch has taken no call. It then removes itself.

    A caller may also run only parts of the model, as `generate` runs an encoder. Another part may yet make the calls
    that are taken, so a part is judged only when it returns for the second time.
    """

    def __init__(self, model: nn.Module, parts: list[nn.Module], triage: Dispatcher, spec: str) -> None:
        self._triage, self._subject = triage, f"{spec} has taken none of {type(model).__name__}'s attention calls"
        watched = dict.fromkeys([model, *parts])
        self._returns_left = {id(module): 1 if module is model else 2 for module in watched}
        for hook in [hook for module in model.modules() for hook in module._forward_hooks.values()]:
            if isinstance(hook, _IdleWatch):  # of a switch that this one replaces
                hook._stop()
        self._handles = [module.register_forward_hook(self) for module in watched]

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *_: object) -> None:
        if id(module) not in self._returns_left:
            return
        self._returns_left[id(module)] -= 1
        idleness = self._triage.idleness()
        if idleness is None or not self._returns_left[id(module)]:
            self._stop()
            if idleness:
                log.warning("%s: %s", self._subject, idleness)

    def __deepcopy__(self, memo: object) -> "_IdleWatch":
        """A copy of the model shares the triage, and must not copy it."""
        return self

    def _stop(self) -> None:
        self._returns_left.clear()
        for handle in self._handles:
            handle.remove()
