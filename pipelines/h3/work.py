"""The FLOPs, bytes and launches of H3's forward, from sizes alone."""

import math

from ...engine.rates import Work
from ..work import Forward
from .footprint import pieces
from .parts import Parts, linear_keys

LAUNCHES = 14  # of a block
JOINING_PASSES = 8  # over the heads, when a block runs in pieces. A pass reads or writes each value of a row once.


def forward_work(parts: Parts, rows: int) -> Forward:
    config, split = parts.config, pieces(parts, rows)
    work = Work(launches=LAUNCHES * config.layers * max(split))
    for key, route in parts.routes.items():
        branch = parts.loras.branch_bytes(key, route) // route.inputs.dtype.itemsize
        work.multiply(route, rows, math.prod(parts.weights.shapes[key]) + branch)
    joining = (max(split) > 1) * JOINING_PASSES * config.attention_width * parts.wide.dtype.itemsize
    work.add("row_bytes", rows * config.layers * joining)
    row_bytes = rows * sum(_row_bytes(parts, f"blocks.{n}") for n in range(config.layers))
    return Forward(work, row_bytes, rows, config.attention_width, range(config.layers))


def _row_bytes(parts: Parts, block: str) -> int:
    config, wide = parts.config, parts.wide.dtype.itemsize
    routes = [parts.routes[key] for key in linear_keys(block)]
    qkv, out, up, down = (route.inputs.dtype.itemsize for route in routes)
    norms = config.width * (6 * wide + qkv + up)  # each reads the stream and an update, and writes it and an operand
    mixed = config.attention_width * (wide + out) * (out != wide)
    fused = routes[2].fuses_swiglu
    return norms + mixed + config.hidden * ((wide + down) * (down != wide) if fused else 2 * wide + down)
