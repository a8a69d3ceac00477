"""One call that puts our 8-bit linears into any torch module."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, choice
from ..measure.record import log
from ..runtime.device import Device, find_device
from .formats import MX_GROUP
from .linear import Linear, tested
from .precision import LinearScheme, automatic_precisions, best_8bit, choose_scheme

_PRECISIONS = ("auto", "int8", "fp8", "mxfp8", "mxfp8-emulated", "nvfp4", "nvfp4-emulated")


@dataclass(frozen=True)
class Swap:
    """What `swap_linears` did to a model."""

    swapped: int
    kept: Counter[str]  # layers left as they were, by reason
    calls: Counter[str]  # by scheme; grows as the model runs


class SwappedLinear(nn.Module):
    """Our `Linear` in the place of an `nn.Linear`.

    It has no parameters, so casting the model cannot spoil its scales.
    """

    def __init__(self, layer: nn.Linear, scheme: LinearScheme, device: Device, calls: Counter[str]) -> None:
        super().__init__()
        self.in_features, self.out_features, self._device = layer.in_features, layer.out_features, device
        bias = None if layer.bias is None else layer.bias.detach()
        with torch.autocast(device.torch_device.type, enabled=False):
            self._linear = Linear(layer.weight.detach().contiguous(), scheme, device, bias=bias, calls=calls)

    def forward(self, x: Tensor) -> Tensor:
        device = self._device.torch_device
        if x.device != device:
            raise InputError(f"this linear was swapped on {device} and cannot move; swap with device='{x.device}'")
        if x.shape[-1:] != (self.in_features,):
            raise InputError(f"this linear takes inputs that end in {self.in_features}, not {list(x.shape)}")
        if x.requires_grad and torch.is_grad_enabled():
            raise InputError("8-bit linears have no gradient; run the model under torch.no_grad()")
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else x.dtype
        shape = (*x.shape[:-1], self.out_features)
        if not x.numel():
            return x.new_empty(shape, dtype=dtype)
        with self._device.current(), torch.autocast(device.type, enabled=False):
            return self._linear(x.reshape(-1, self.in_features).contiguous()).to(dtype).reshape(shape)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, route={self._linear.scheme.name}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise InputError(f"a state dict would lack the swapped {prefix}weight; save the model before swap_linears")


def swap_linears(
    model: nn.Module,
    precision: str = "auto",
    *,
    min_width: int = 1024,
    skip: Sequence[str] = (),
    device: torch.device | str | None = None,
) -> Swap:
    """Replace each `nn.Linear` with both sides at least `min_width`, unless its name matches a glob in `skip`.

    The new layers stay on `device`, which by default is where each weight is now.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"{type(model).__name__} is not a torch module; pass the model, such as pipeline.transformer")
    precision = choice("8-bit precision", precision, _PRECISIONS)
    chosen, kept = _find_layers(model, min_width, [skip] if isinstance(skip, str) else skip)
    if not chosen:
        raise InputError(
            f"{type(model).__name__} holds no nn.Linear to swap (kept: {dict(kept) or 'none'}); "
            "lower min_width, or pass the module that holds the layers"
        )
    devices = [find_device(device or model.get_parameter(f"{names[0]}.weight").device) for names in chosen]
    schemes = {layer_device: _tested_scheme(precision, layer_device) for layer_device in set(devices)}
    for notice in {scheme.notice for scheme in schemes.values() if scheme.notice}:
        log.warning("%s", notice)

    calls: Counter[str] = Counter()
    for names, layer_device in zip(chosen, devices, strict=True):  # by name, so each old weight is freed as we go
        layer = model.get_submodule(names[0])
        assert isinstance(layer, nn.Linear)
        swapped = SwappedLinear(layer, schemes[layer_device], layer_device, calls)
        for name in names:
            model.set_submodule(name, swapped)
    return Swap(len(chosen), kept, calls)


def _tested_scheme(precision: str, device: Device) -> LinearScheme:
    if precision == "auto" and automatic_precisions(device)[0] != best_8bit(device):
        precision = best_8bit(device)
    return tested(choose_scheme(precision, device, ()), device)


def _find_layers(model: nn.Module, min_width: int, skip: Sequence[str]) -> tuple[list[list[str]], Counter[str]]:
    """Return each layer to swap, as all the names that it goes by, and a count of why the others stay."""
    layers: dict[nn.Linear, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and isinstance(module, nn.Linear):
            layers[module].append(name)
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for names in layers.values() for name in names):
            raise InputError(f"skip pattern {pattern!r} matches no linear; use a glob over names in named_modules()")
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))

    chosen: list[list[str]] = []
    kept: Counter[str] = Counter()
    for layer, names in layers.items():
        sides = layer.in_features, layer.out_features
        reasons = {
            "skipped": any(fnmatchcase(name, pattern) for name in names for pattern in skip),
            "small": min(sides) < min_width,
            "ragged": any(side % MX_GROUP for side in sides),
            "subclass": type(layer) is not nn.Linear,
            # Offloading libraries hook a layer by replacing `forward` on the instance.
            "hooked": layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer),
            "tied": owners[id(layer.weight)] > 1,
        }
        if obstacle := next((reason for reason, applies in reasons.items() if applies), None):
            kept[obstacle] += 1
        elif layer.weight.is_meta:
            raise InputError(f"{names[0]} is on the meta device; load its weights before swap_linears")
        else:
            chosen.append(names)
    return chosen, kept
