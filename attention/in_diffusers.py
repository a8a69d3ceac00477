"""Our attention as a backend of diffusers' attention dispatcher."""

import copy
from typing import Any

from torch import Tensor, nn

from ..engine.errors import InputError
from ..engine.record import log
from .triage import Dispatcher


def switchable_in_diffusers(model: nn.Module) -> list[Any]:
    """The attention layers whose processors call the dispatcher."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "set_processor")]
    found = [layer for layer in layers if hasattr(layer.processor, "_attention_backend")]
    if any(getattr(layer.processor, "_parallel_config", None) is not None for layer in found):
        raise InputError(f"{type(model).__name__} is context-parallel, which h3gen's attention is not; load it whole")
    if 0 < len(found) < len(layers):
        left = f"{len(layers) - len(found)} of {len(layers)} attention layers"
        log.warning("%s have processors that take no backend, so they are neither switched nor counted", left)
    return found


def switch_in_diffusers(layers: list[Any], triage: Dispatcher, name: str) -> None:
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    exact = _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE]

    # The dispatcher passes only the arguments that this signature names.
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: object = None,
    ) -> Tensor:
        if return_lse or _parallel_config is not None:
            raise InputError("h3gen's attention has no log-sum-exp or context parallelism; use reset_attention_backend")
        masked = attn_mask is not None
        out = triage.attend(query, key, value, masked=masked, causal=is_causal, dropout=dropout_p, scale=scale)
        if out is not None:
            return out
        return exact(
            query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )

    # Backends are keyed by a closed enum. An instance that the enum does not list leaves its members as they were.
    backend = str.__new__(AttentionBackendName, name)
    backend._name_ = backend._value_ = name
    _AttentionBackendRegistry.register(backend)(attend)
    for layer in layers:
        processor = copy.copy(layer.processor)  # another model may hold the same one
        processor._attention_backend = backend
        layer.set_processor(processor)
