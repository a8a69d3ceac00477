"""Our attention as an implementation in transformers' `AttentionInterface`."""

import copy
import inspect
import re
import sys
from typing import Any

from torch import Tensor, nn

from ..engine.errors import InputError
from .triage import Dispatcher

# A model that does this may build its mask for "sdpa" alone, and would go without one under any other name.
_ASKS_FOR_SDPA = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa["']""")


def switchable_in_transformers(model: nn.Module) -> list[Any]:
    """The transformers models within `model`, outermost first."""
    parts: list[Any] = [module for module in model.modules() if hasattr(module, "set_attn_implementation")]
    for kind in dict.fromkeys(type(part) for part in parts):
        if not kind._can_set_attn_implementation():
            fault = "does not use transformers' attention interface; load it without trust_remote_code, or"
        elif not kind._supports_sdpa:
            fault = "does not support SDPA, which its masked calls would need;"
        elif _ASKS_FOR_SDPA.search(inspect.getsource(sys.modules[kind.__module__])):
            fault = "treats SDPA specially, and could lose a mask with any other attention;"
        else:
            continue
        raise InputError(f"{kind.__name__} {fault} pass only the parts of the model that can be switched")
    return parts


def switch_in_transformers(parts: list[Any], triage: Dispatcher, name: str) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        masked = attention_mask is not None or any(options.get(x) is not None for x in ("position_bias", "softcap"))
        # A causal model is given no mask when nothing is padded, and a layer that does not say is taken as causal.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        out = triage.attend(q, k, v, masked=masked, causal=causal, dropout=dropout, scale=scaling)
        if out is not None:
            return out.contiguous(), None
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, is_causal=is_causal, **options
        )

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, sdpa_mask)  # for a name missing here, transformers builds no masks at all
    _unshare_configs(parts)
    for part in parts:
        if part.config._attn_implementation != name:
            part.set_attn_implementation(name)


def _unshare_configs(parts: list[Any]) -> None:
    """The choice is stored in the config, which every model built from that object shares."""
    from transformers import PreTrainedConfig

    modules = dict.fromkeys(module for part in parts for module in part.modules())
    held = [(m, key, value) for m in modules for key, value in vars(m).items() if isinstance(value, PreTrainedConfig)]
    copies = copy.deepcopy([config for _, _, config in held])  # in one go, so that sub-configs stay linked
    for (module, key, _), config in zip(held, copies, strict=True):
        setattr(module, key, config)
