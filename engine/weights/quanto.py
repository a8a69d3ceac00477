"""optimum-quanto's 8-bit weights, as Wan2GP keeps its models: each is `weight._data` times `weight._scale`."""

import math
from functools import partial

import torch

from ..ops.formats import Packed, decode_rows
from .checkpoint import FLOAT_TYPES, Encoding, Quantised, RawTensors
from .comfy import FP8_TYPES, unreadable


def find(raw: RawTensors) -> dict[str, Quantised]:
    """Find the weights that quanto has quantised, and check each from the header."""
    keys = (key.removesuffix("._data") for key in raw.shapes if key.endswith("weight._data"))
    return {key: _weight(raw, key) for key in keys}


def _weight(raw: RawTensors, key: str) -> Quantised:
    data, scale = f"{key}._data", f"{key}._scale"
    shape = raw.shapes[data]
    if len(shape) < 2 or raw.dtypes[data] not in ("I8", *FP8_TYPES) or raw.dtypes.get(scale) not in FLOAT_TYPES:
        raise unreadable(raw, f"{key} is quantised, but not as quanto's 8-bit weights are")
    if math.prod(raw.shapes[scale]) != 1 and raw.shapes[scale] != (shape[0], *[1] * (len(shape) - 1)):
        raise unreadable(raw, f"{scale} is {list(raw.shapes[scale])}, not one scale for each row")

    def load(device: torch.device) -> Packed:
        scales = raw.read(scale, device).float().flatten().expand(shape[0]).contiguous()
        return Packed((raw.read(data, device).flatten(1), scales), shape, partial(decode_rows, group=1))

    name = "quanto-int8" if raw.dtypes[data] == "I8" else "quanto-fp8"
    # These two scales are for rounding a layer's inputs and outputs, and ours stay in 16 bits.
    activations = (key.removesuffix("weight") + name for name in ("input_scale", "output_scale"))
    return Quantised(shape, Encoding(name, raw.extents[data].size + 4 * shape[0]), load, (data, scale, *activations))
