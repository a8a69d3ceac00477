"""The arithmetic and the memory traffic of one forward."""

from ...attention import cost
from ..probe import Amounts
from .parts import Parts, linear_keys


def forward_work(parts: Parts, rows: int) -> Amounts:
    config = parts.config
    attention = int(cost.flops(rows, config.attention_width)) * config.layers
    row = sum(_row_bytes(parts, f"blocks.{n}") for n in range(config.layers))
    return Amounts(2 * rows * config.block_parameters, attention, rows * row)


def _row_bytes(parts: Parts, block: str) -> int:
    config, wide = parts.config, parts.wide.dtype.itemsize
    routes = [parts.routes[key] for key in linear_keys(block)]
    qkv, out, up, down = (route.inputs.dtype.itemsize for route in routes)
    norms = config.width * (6 * wide + qkv + up)  # each reads the stream and an update, and writes it and an operand
    mixed = config.attention_width * (wide + out) * (out != wide)
    fused = routes[2].fuses_swiglu
    return norms + mixed + config.hidden * ((wide + down) * (down != wide) if fused else 2 * wide + down)
