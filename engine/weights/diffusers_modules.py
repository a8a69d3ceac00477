"""Modules that diffusers defines, filled from our checkpoints. diffusers is imported only when one is asked for."""

from typing import Any

import torch

from ..hub_kernels import import_bitsandbytes_alone
from .checkpoint import Checkpoint, KeyTest, Shapes, anything


def empty_module(name: str, config: dict[str, Any]) -> Any:
    """Build a module of diffusers from its class's name and its config, on the meta device."""
    import_bitsandbytes_alone()
    import diffusers

    module_class = getattr(diffusers, name)
    with torch.device("meta"):
        return module_class.from_config(config).eval().requires_grad_(False)


def module_shapes(module: Any, wanted: KeyTest = anything) -> Shapes:
    return {key: tuple(x.shape) for key, x in module.state_dict().items() if wanted(key)}


def filled(module: Any, weights: Checkpoint, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> Any:
    """Read the tensors named in `shapes` into an empty module, and return it. Its other tensors stay empty."""
    module.load_state_dict({key: weights.read(key, device).to(dtype) for key in shapes}, strict=False, assign=True)
    return module
