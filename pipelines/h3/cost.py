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


def choose_chunking(weights: H3Weights, rows: int) -> Chunking:
    heads, sizes = weights.config.heads, [weights.device.ranks.counts(rows)[0] * size for size in _row_bytes(weights)]
    groups, chunks = (math.ceil(FINER * size / PIECE_BYTES) if max(sizes) > PIECE_BYTES else 1 for size in sizes)
    return Chunking(next((n for n in range(groups, heads) if heads % n == 0), heads), chunks)


def transformer_footprint(
    weights: H3Weights, rows: int, text_tokens: int = 0, cond_tokens: int = 0, *, cached: bool = False
) -> Footprint:
    """From headers alone, with no block streamed yet. Of the rows, the given ones are the text and the conditions."""
    cache = cached * step_cache.COPIES * weights.device.ranks.counts(rows)[0] * weights.config.width
    step = step_bytes(weights, rows, cond_tokens) + cache * weights.compute_format.dtype.itemsize
    phases = loading_bytes(weights), refining_bytes(weights, text_tokens, cond_tokens), step
    return Footprint(layers=tuple(map(weights.block_bytes, range(weights.config.layers))), working=max(phases))


def step_bytes(weights: H3Weights, rows: int, cond_tokens: int) -> int:
    config, wide = weights.config, weights.compute_format.dtype.itemsize
    (groups, chunks), (attention, feed_forward) = choose_chunking(weights, rows), _row_bytes(weights)
    stream, mixed = config.width * wide, config.attention_width * wide
    normed = config.width * max(scheme.inputs.dtype.itemsize for scheme in weights.schemes.values())

    attending = attention / groups + (normed + mixed) * (groups > 1)
    finishing = feed_forward / chunks + (mixed + stream) * (chunks - 1) / chunks
    own = weights.device.ranks.counts(rows)[0]
    trading = weights.device.ranks.joined * 5 * mixed / groups  # q, k and v as they arrive, and the answer's way back
    held = (own + cond_tokens) * stream + max(_call_bytes(weights, key) for key in weights.schemes)
    return held + int(max(own * max(attending + trading, finishing), rows * config.width * (4 + wide)))


def audio_footprint(weights: Checkpoint, latents: int) -> Footprint:
    fixed = 4 * sum(math.prod(shape) for key, shape in weights.shapes.items() if key.startswith("dec"))
    return Footprint(fixed=fixed, working=SOUND_BYTES_A_LATENT * latents)


def _row_bytes(weights: H3Weights) -> tuple[int, int]:
    """One row's temporaries in attention, and in the feed-forward."""
    config, device, wide = weights.config, weights.device, weights.compute_format.dtype.itemsize
    schemes = set(weights.schemes.values())
    in_torch = 0 if device.kernels and all(scheme.gemm != "int_mm" for scheme in schemes) else 16  # fp32 copies
    # q, k and v; as much again for their normed or 8-bit copies, the routes and the output.
    attention = config.attention_width * (6 * wide + in_torch)
    return attention, 2 * config.width * wide + max(swiglu_bytes(config.hidden, scheme, device) for scheme in schemes)


def _call_bytes(weights: H3Weights, key: str) -> int:
    """A weight that is decoded at each call goes by way of fp32."""
    scheme = weights.schemes[key]
    return scheme.decodes * math.prod(weights.checkpoint.shapes[key]) * (4 + scheme.outputs.dtype.itemsize)


def loading_bytes(weights: H3Weights) -> int:
    """Rounding a weight takes three fp32 copies of it. A block's AdaLN passes through too."""
    adaln = 6 * math.prod(weights.checkpoint.shapes["blocks.0.adaln_proj.linear.weight"])  # as stored, and in fp32
    return max(15 * max(_block_sizes(weights)) if weights.loads_in_fp32 else 0, adaln)


def refining_bytes(weights: H3Weights, text_tokens: int, cond_tokens: int) -> int:
    """A refiner block, as it is read or as it runs on all the text in one piece, beside the embedded conditions."""
    config, sizes, wide = weights.config, _block_sizes(weights), weights.compute_format.dtype.itemsize
    feed_forward = config.width * wide + swiglu_bytes(
        config.hidden, plain_scheme(weights.compute_format), weights.device
    )
    running = text_tokens * max(_row_bytes(weights)[0], feed_forward)
    return (sum(sizes) + cond_tokens * config.width) * wide + max(4 * max(sizes), running)


def _block_sizes(weights: H3Weights) -> list[int]:
    return [math.prod(weights.checkpoint.shapes[key]) for key in linear_keys("blocks.0")]


LAUNCHES = 14  # of a block
JOINING_PASSES = 8  # over the heads, when a block runs in pieces. A pass reads or writes each value of a row once.


def forward_work(weights: H3Weights, layout: H3Layout) -> Forward:
    config, rows, split = weights.config, layout.tokens, choose_chunking(weights, layout.tokens)
    work = Work(launches=LAUNCHES * config.layers * max(split))
    for key in weights.schemes:
        multiply(work, weights, key, rows)
    joining = (max(split) > 1) * JOINING_PASSES * config.attention_width * weights.compute_format.dtype.itemsize
    work.add("row_bytes", rows * config.layers * joining)
    return Forward(
        weights=weights,
        work=work,
        row_bytes=rows * sum(_work_row_bytes(weights, f"blocks.{n}") for n in range(config.layers)),
        tokens=rows,
        prefix=layout.prefix,
        width=config.attention_width,
        layers=range(config.layers),
    )


def _work_row_bytes(weights: H3Weights, block: str) -> int:
    config, wide = weights.config, weights.compute_format.dtype.itemsize
    schemes = [weights.schemes[key] for key in linear_keys(block)]
    out, down = (scheme.inputs.dtype.itemsize for scheme in schemes[1::2])
    norms = config.width * sum(norm_bytes(weights, scheme) for scheme in schemes[::2])
    mixed = config.attention_width * (wide + out) * (out != wide)
    fused = schemes[2].fuses_swiglu
    return norms + mixed + config.hidden * ((wide + down) * (down != wide) if fused else 2 * wide + down)
