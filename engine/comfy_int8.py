"""ComfyUI's INT8 layers, with or without ConvRot, read back as fp32."""

import json
from typing import Any

import torch
from torch import Tensor

from .checkpoint import FLOAT_TYPES, Checkpoint, Safetensors, Shapes
from .errors import InputError
from .formats import rotate

_COMPANIONS = (".comfy_quant", ".weight_scale")


class Int8Expanded(Checkpoint):
    """The checkpoint as it was before quantising. Layers with no marker pass through."""

    def __init__(self, source: Safetensors) -> None:
        self.name, self.identity, self._source = source.name, source.identity, source
        self.shapes: Shapes = {key: shape for key, shape in source.shapes.items() if not key.endswith(_COMPANIONS)}
        self._groups = {key: self._group(key) for key in self.shapes if source.dtypes[key] not in FLOAT_TYPES}

    def read(self, key: str, where: torch.device) -> Tensor:
        stored = self._source.read(key, where)
        if key not in self._groups:
            return stored
        group = self._groups[key]
        values = stored * self._source.read(f"{key}_scale", where).float().view(-1, 1)
        return rotate(values.unflatten(1, (-1, group)).flip(2).flatten(1), group)

    def _group(self, key: str) -> int:
        """The columns that ConvRot mixed, or 1."""
        try:
            marker = self._marker(key.removesuffix(".weight"))
            group = marker.get("convrot_groupsize", 256) if marker.get("convrot") else 1
            rows, columns = self.shapes[key]
            if (
                (marker["format"], self._source.dtypes[key]) == ("int8_tensorwise", "I8")
                and self._source.shapes[f"{key}_scale"] in ((), (1,), (rows,), (rows, 1))
                and group in (1, 4, 16, 64, 256, 1024)
                and columns % group == 0
            ):
                return group
        except (KeyError, TypeError, ValueError):
            pass
        raise InputError(f"{key} in {self.name} is quantised, but not as ComfyUI's INT8; use the 16-bit or 32-bit file")

    def _marker(self, layer: str) -> dict[str, Any]:
        if f"{layer}.comfy_quant" in self._source.shapes:
            marker = json.loads(self._source.read(f"{layer}.comfy_quant", torch.device("cpu")).numpy().tobytes())
        else:
            marker = json.loads(self._source.metadata["_quantization_metadata"])["layers"][layer]
        return {**marker, **marker.get("params", {})}
