"""The FLOPs, bytes and launches of H3's forward, from sizes alone."""

from ...engine.rates import Work
from ..work import Forward, multiply, norm_bytes
from .footprint import choose_chunking
from .layout import H3Layout
from .parts import H3Weights, linear_keys

LAUNCHES = 14  # of a block
JOINING_PASSES = 8  # over the heads, when a block runs in pieces. A pass reads or writes each value of a row once.


def forward_work(parts: H3Weights, layout: H3Layout) -> Forward:
    config, rows, split = parts.config, layout.rows, choose_chunking(parts, layout.rows)
    work = Work(launches=LAUNCHES * config.layers * max(split))
    for key in parts.routes:
        multiply(work, parts, key, rows)
    joining = (max(split) > 1) * JOINING_PASSES * config.attention_width * parts.wide.dtype.itemsize
    work.add("row_bytes", rows * config.layers * joining)
    return Forward(
        parts=parts,
        work=work,
        row_bytes=rows * sum(_work_row_bytes(parts, f"blocks.{n}") for n in range(config.layers)),
        rows=rows,
        prefix=layout.prefix,
        width=config.attention_width,
        layers=range(config.layers),
    )


def _work_row_bytes(parts: H3Weights, block: str) -> int:
    config, wide = parts.config, parts.wide.dtype.itemsize
    routes = [parts.routes[key] for key in linear_keys(block)]
    out, down = (route.inputs.dtype.itemsize for route in routes[1::2])
    norms = config.width * sum(norm_bytes(parts, route) for route in routes[::2])
    mixed = config.attention_width * (wide + out) * (out != wide)
    fused = routes[2].fuses_swiglu
    return norms + mixed + config.hidden * ((wide + down) * (down != wide) if fused else 2 * wide + down)
