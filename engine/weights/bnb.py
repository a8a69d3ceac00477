"""bitsandbytes' 4-bit weights, NF4 and FP4. They carry their own table of levels, so reading needs no library."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import brief
from ..ops.formats import Packed, in_slices, look_up_nibbles
from .checkpoint import Encoding, Quantised, RawTensors
from .comfy import unreadable

STATE = ".quant_state.bitsandbytes__"


def find(raw: RawTensors) -> dict[str, Quantised]:
    """Find the weights that bitsandbytes has quantised, and check each one's sizes."""
    found = {}
    for state in (key for key in raw.shapes if STATE in key):
        key = state.partition(STATE)[0]
        try:
            found[key] = _weight(raw, key, state)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise unreadable(raw, f"{key} is quantised, but not as bitsandbytes does it ({brief(error)})") from error
    return found


def _weight(raw: RawTensors, key: str, state_key: str) -> Quantised:
    state = raw.json(state_key)
    shape, block = tuple(state["shape"]), state["blocksize"]
    count = math.prod(shape)
    blocks = -(-count // block)
    sizes = {key: -(-count // 2), f"{key}.quant_map": 4 * 16, f"{key}.absmax": 4 * blocks}
    nesting = None
    if "nested_blocksize" in state:  # the blocks' scales are quantised too
        nesting = state["nested_blocksize"], float(state["nested_offset"])
        sizes |= {f"{key}.absmax": blocks, f"{key}.nested_quant_map": 4 * 256}
        sizes[f"{key}.nested_absmax"] = 4 * -(-blocks // nesting[0])
    for name, size in sizes.items():
        if raw.extents[name].size != size:
            raise ValueError(f"{name} does not have {size} bytes")

    def load(device: torch.device) -> Packed:
        codes, *scales = sizes
        padded = F.pad(raw.extents[codes].read(device), (0, blocks * block // 2 - sizes[codes])).view(blocks, -1)
        return Packed((padded, *(raw.read(name, device) for name in scales)), shape, partial(_decode, count, nesting))

    return Quantised(shape, Encoding(str(state["quant_type"]), sum(sizes.values())), load, (state_key, *sizes))


def _decode(
    count: int,
    nesting: tuple[int, float] | None,
    dtype: torch.dtype,
    codes: Tensor,
    levels: Tensor,
    scales: Tensor,
    *nested: Tensor,
) -> Tensor:
    """Decode `count` values. `nesting` has the block size and offset of the scales, if those are quantised too."""
    if nesting:
        (block, offset), (table, outer) = nesting, nested
        scales = table[scales.int()] * outer[:, None].expand(-1, block).flatten()[: len(scales)] + offset

    def decode(codes: Tensor, scales: Tensor) -> Tensor:
        return look_up_nibbles(codes, levels).mul_(scales[:, None])

    return in_slices(decode, 2 * codes.shape[1], dtype, codes, scales).flatten()[:count]
