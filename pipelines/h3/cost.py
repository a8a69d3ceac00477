"""The memory, FLOPs and launches of H3's forward, and the chunking that keeps a long sequence's temporaries small."""

import math
from typing import NamedTuple

from ...engine.measure.rates import Work
from ...engine.ops.precision import plain_scheme
from ...engine.runtime import step_cache
from ...engine.runtime.memory import GIB, Footprint, swiglu_bytes
from ...engine.weights.checkpoint import Checkpoint
from ..cost import Forward, multiply, norm_bytes
from .layout import H3Layout
from .weights import H3Weights, linear_keys

PIECE_BYTES = 4 * GIB  # the most temporaries of a block that runs in one piece; the standard clip's attention has 3
FINER = 3.2  # one that is split gets pieces this much smaller, because large ones fragment torch's cache
SOUND_BYTES_A_LATENT = 2**20


class Chunking(NamedTuple):
    """They follow from the sizes alone, never from the memory at hand, so `--max-vram` cannot change a result."""

    head_groups: int  # equal groups, for the q, k, v projection and attention
    row_chunks: int  # for everything else


def choose_chunking(parts: H3Weights, rows: int) -> Chunking:
    heads, sizes = parts.config.heads, [parts.device.ranks.counts(rows)[0] * size for size in _row_bytes(parts)]
    groups, chunks = (math.ceil(FINER * size / PIECE_BYTES) if max(sizes) > PIECE_BYTES else 1 for size in sizes)
    return Chunking(next((n for n in range(groups, heads) if heads % n == 0), heads), chunks)


def transformer_footprint(
    parts: H3Weights, rows: int, text_rows: int = 0, given_rows: int = 0, *, cached: bool = False
) -> Footprint:
    """From headers alone, with no block streamed yet. Of the rows, the given ones are the text and the conditions."""
    cache = cached * step_cache.COPIES * parts.device.ranks.counts(rows)[0] * parts.config.width
    step = step_bytes(parts, rows, given_rows) + cache * parts.wide.dtype.itemsize
    phases = loading_bytes(parts), refining_bytes(parts, text_rows, given_rows), step
    return Footprint(layers=tuple(map(parts.block_bytes, range(parts.config.layers))), working=max(phases))


def step_bytes(parts: H3Weights, rows: int, given_rows: int) -> int:
    config, wide = parts.config, parts.wide.dtype.itemsize
    (groups, chunks), (attention, feed_forward) = choose_chunking(parts, rows), _row_bytes(parts)
    stream, mixed = config.width * wide, config.attention_width * wide
    normed = config.width * max(route.inputs.dtype.itemsize for route in parts.routes.values())

    attending = attention / groups + (normed + mixed) * (groups > 1)
    finishing = feed_forward / chunks + (mixed + stream) * (chunks - 1) / chunks
    own = parts.device.ranks.counts(rows)[0]
    trading = parts.device.ranks.joined * 5 * mixed / groups  # q, k and v as they arrive, and the answer's way back
    held = (own + given_rows) * stream + max(_call_bytes(parts, key) for key in parts.routes)
    return held + int(max(own * max(attending + trading, finishing), rows * config.width * (4 + wide)))


def audio_footprint(weights: Checkpoint, latents: int) -> Footprint:
    fixed = 4 * sum(math.prod(shape) for key, shape in weights.shapes.items() if key.startswith("dec"))
    return Footprint(fixed=fixed, working=SOUND_BYTES_A_LATENT * latents)


def _row_bytes(parts: H3Weights) -> tuple[int, int]:
    """One row's temporaries in attention, and in the feed-forward."""
    config, device, wide = parts.config, parts.device, parts.wide.dtype.itemsize
    routes = set(parts.routes.values())
    in_torch = 0 if device.kernels and all(route.gemm != "int_mm" for route in routes) else 16  # fp32 copies
    # q, k and v; as much again for their normed or 8-bit copies, the routes and the output.
    attention = config.attention_width * (6 * wide + in_torch)
    return attention, 2 * config.width * wide + max(swiglu_bytes(config.hidden, route, device) for route in routes)


def _call_bytes(parts: H3Weights, key: str) -> int:
    """A weight that is decoded at each call goes by way of fp32."""
    route = parts.routes[key]
    return route.decodes * math.prod(parts.weights.shapes[key]) * (4 + route.outputs.dtype.itemsize)


def loading_bytes(parts: H3Weights) -> int:
    """Rounding a weight takes three fp32 copies of it. A block's AdaLN passes through too."""
    adaln = 6 * math.prod(parts.weights.shapes["blocks.0.adaln_proj.linear.weight"])  # as stored, and in fp32
    return max(15 * max(_block_sizes(parts)) if parts.loads_in_fp32 else 0, adaln)


def refining_bytes(parts: H3Weights, text_rows: int, given_rows: int) -> int:
    """A refiner block, as it is read or as it runs on all the text in one piece, beside the embedded conditions."""
    config, sizes, wide = parts.config, _block_sizes(parts), parts.wide.dtype.itemsize
    feed_forward = config.width * wide + swiglu_bytes(config.hidden, plain_scheme(parts.wide), parts.device)
    running = text_rows * max(_row_bytes(parts)[0], feed_forward)
    return (sum(sizes) + given_rows * config.width) * wide + max(4 * max(sizes), running)


def _block_sizes(parts: H3Weights) -> list[int]:
    return [math.prod(parts.weights.shapes[key]) for key in linear_keys("blocks.0")]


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
