"""The memory of LTX-2's transformer."""

import math

from ...engine import step_cache
from ...engine.memory import Footprint
from .layout import Ltx2Layout
from .parts import GATE, Ltx2Weights

TEXT_TOKENS = 1024
GRAPH_TOKENS = 6000  # under this, an H100 waits for Python long enough that a few replays repay their capture


def launches_dominate(parts: Ltx2Weights, rows: int) -> bool:
    return parts.device.where.type == "cuda" and rows < GRAPH_TOKENS


def transformer_footprint(
    parts: Ltx2Weights, layout: Ltx2Layout, passes: int = 1, *, cached: bool = False
) -> Footprint:
    """From headers alone, with no block streamed yet. `passes` are those of one step."""
    copies = 1 + launches_dominate(parts, layout.rows)  # a graph has a pool of its own
    rows, row = parts.device.ranks.counts(layout.rows)[0], parts.config.width * parts.wide.dtype.itemsize
    step = copies * _step_bytes(parts, rows + TEXT_TOKENS, passes) + cached * step_cache.COPIES * passes * rows * row
    working = max(_loading_bytes(parts), step + parts.device.ranks.joined * 2 * layout.rows * row)
    layers = tuple(map(parts.block_bytes, range(parts.config.layers)))
    return Footprint(fixed=_fixed_bytes(parts), layers=layers, working=working)


def _step_bytes(parts: Ltx2Weights, rows: int, passes: int) -> int:
    """The feed-forward is the peak. Each other pass waits with its stream and an update."""
    wide, routes = parts.wide.dtype.itemsize, set(parts.routes.values())
    in_torch = 0 if parts.device.kernels and all(route.gemm != "int_mm" for route in routes) else 12  # fp32 copies
    operand = max(route.inputs.dtype.itemsize for route in routes)
    row = wide + operand + 4 * (wide + operand + in_torch) + 2 * wide * (passes - 1)
    decoded = _largest(parts) * (4 + wide) * any(route.decodes for route in routes)
    return rows * parts.config.width * row + decoded


def _fixed_bytes(parts: Ltx2Weights) -> int:
    """All but the blocks' linears. The MLPs of the timestep and the caption are 16-bit on a GPU."""
    wide, total = parts.wide.dtype.itemsize, 0
    for key, shape in parts.weights.shapes.items():
        if key not in parts.routes and not key.endswith(f"{GATE}.weight"):
            total += math.prod(shape) * (wide if ".linear" in key else 4)
    return total


def _loading_bytes(parts: Ltx2Weights) -> int:
    """Rounding a weight takes three fp32 copies of it, beside the rest of its block."""
    embedder = 8 * math.prod(parts.weights.shapes["time_embed.linear.weight"])
    copies = 15 * _largest(parts) if parts.loads_in_fp32 else 0
    return max(copies + parts.block_bytes(0), embedder)


def _largest(parts: Ltx2Weights) -> int:
    return max(map(math.prod, parts.config.block_linears.values()))
