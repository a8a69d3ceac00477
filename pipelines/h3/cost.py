"""The memory, FLOPs and launches of H3's forward, and the chunking that keeps a long sequence's temporaries small."""

import math
from typing import NamedTuple

from ...attention.blocks import block_count
from ...attention.interface import Attention
from ...attention.methods import USUAL_SPARSITY
from ...engine.measure.rates import Work
from ...engine.ops.precision import LinearScheme, plain_scheme
from ...engine.runtime import step_cache
from ...engine.runtime.memory import GIB, Footprint, swiglu_bytes
from ...engine.weights.checkpoint import Checkpoint
from ..cost import Forward, multiply, norm_bytes
from .config import PATCH
from .layout import H3Layout
from .weights import H3Weights, linear_keys

PIECE_BYTES = 4 * GIB  # the most temporaries of a block that is not chunked; the standard clip's attention has 3
FINER = 3.2  # a block that is gets chunks this much smaller, because large ones fragment torch's cache
AUDIO_BYTES_A_LATENT = 2**20
LAUNCHES = 14  # of a block
JOINING_PASSES = 3  # over the heads of a chunked block. A pass reads or writes each value once.
SELECTION_BYTES = 6  # for each pair of blocks, in `vsa` and `sla`: an fp32 score and a mark, or two marks and a list


class Chunking(NamedTuple):
    """How a block is cut up. It follows from the sizes alone, so `--max-vram` cannot change a result."""

    head_groups: int  # equal groups, for the q, k, v projection and attention
    row_chunks: int  # of the tokens, for everything else


def choose_chunking(weights: H3Weights, tokens: int) -> Chunking:
    heads, own_tokens = weights.config.heads, weights.device.ranks.counts(tokens)[0]
    sizes = [own_tokens * size for size in _temporaries_a_token(weights)]
    groups, chunks = (math.ceil(FINER * size / PIECE_BYTES) if max(sizes) > PIECE_BYTES else 1 for size in sizes)
    return Chunking(next((n for n in range(groups, heads) if heads % n == 0), heads), chunks)


def transformer_footprint(
    weights: H3Weights,
    tokens: int,
    text_tokens: int = 0,
    cond_tokens: int = 0,
    *,
    cached: bool = False,
    selection: int = 0,
) -> Footprint:
    """The transformer's memory with no block offloaded yet, and with a step cache if `cached`.

    `cond_tokens` are those of the `tokens` that no step changes: the text and the conditions.
    """
    step = step_bytes(weights, tokens, cond_tokens, selection)
    if cached:
        values = weights.device.ranks.counts(tokens)[0] * weights.config.width
        step += step_cache.COPIES * values * weights.compute_format.dtype.itemsize
    working = max(loading_bytes(weights), refining_bytes(weights, text_tokens, cond_tokens), step)
    return Footprint(layers=tuple(map(weights.block_bytes, range(weights.config.layers))), working=working)


def step_bytes(weights: H3Weights, tokens: int, cond_tokens: int, selection: int = 0) -> int:
    """The peak of a forward's temporaries: in attention, in the feed-forward, or while it embeds the tokens.

    `selection` is what `selection_bytes` gives.
    """
    config, ranks, itemsize = weights.config, weights.device.ranks, weights.compute_format.dtype.itemsize
    (groups, chunks), (attention, feed_forward) = choose_chunking(weights, tokens), _temporaries_a_token(weights)
    residual, attended = config.width * itemsize, config.attention_width * itemsize
    normed = config.width * max(scheme.inputs.dtype.itemsize for scheme in weights.schemes.values())

    if config.gated and not weights.gate_in_qkv("blocks.0"):  # its linear may take another format
        normed *= 2

    attending = attention / groups
    if groups > 1:
        attending += normed + attended
    if ranks.joined:  # q, k, v and any gate as they arrive, and the output on its way back
        attending += (6 if config.gated else 5) * attended / groups
    finishing = feed_forward / chunks + (attended + residual) * (chunks - 1) / chunks
    own_tokens = ranks.counts(tokens)[0]
    held = (own_tokens + cond_tokens) * residual + max(_decoded_bytes(weights, key) for key in weights.schemes)
    held += 4 * (config.output_heads - 1) * (config.video_channels * PATCH**2 + config.audio_channels) * config.width
    in_attention = own_tokens * attending + ranks.counts(config.heads // groups)[0] * selection
    return held + int(max(in_attention, own_tokens * finishing, tokens * config.width * (4 + itemsize)))


def selection_bytes(attention: Attention, layout: H3Layout) -> int:
    """What each head holds while `vsa` or `sla` chooses its blocks. It grows with the square of their number."""
    if attention.method not in USUAL_SPARSITY:
        return 0
    tiles = layout.tiles() if attention.method == "vsa" else None
    return SELECTION_BYTES * (tiles.blocks if tiles else block_count(layout.tokens)) ** 2


def loading_bytes(weights: H3Weights) -> int:
    """The peak of loading's temporaries: three fp32 copies of a weight that is rounded, or a block's AdaLN."""
    adaln = 6 * math.prod(weights.checkpoint.shapes["blocks.0.adaln_proj.linear.weight"])  # as stored, and in fp32
    return max(15 * max(_linear_sizes(weights)) if weights.loads_in_fp32 else 0, adaln)


def refining_bytes(weights: H3Weights, text_tokens: int, cond_tokens: int) -> int:
    """The text refiner's peak: one block, as it is read or as it runs unchunked, beside the embedded conditions."""
    config, sizes, itemsize = weights.config, _linear_sizes(weights), weights.compute_format.dtype.itemsize
    swiglu = swiglu_bytes(config.hidden, plain_scheme(weights.compute_format), weights.device)
    running = text_tokens * max(_temporaries_a_token(weights)[0], config.width * itemsize + swiglu)
    return (sum(sizes) + cond_tokens * config.width) * itemsize + max(4 * max(sizes), running)


def audio_footprint(checkpoint: Checkpoint, latents: int) -> Footprint:
    """The audio decoder's memory, for so many latents in each stereo channel."""
    fixed = 4 * sum(math.prod(shape) for key, shape in checkpoint.shapes.items() if key.startswith("dec"))
    return Footprint(fixed=fixed, working=AUDIO_BYTES_A_LATENT * latents)


def forward_work(weights: H3Weights, layout: H3Layout) -> Forward:
    config, tokens, chunks = weights.config, layout.tokens, max(choose_chunking(weights, layout.tokens))
    work = Work(launches=LAUNCHES * config.layers * chunks)
    for key in weights.schemes:
        multiply(work, weights, key, tokens)
    if chunks > 1:
        attended = tokens * config.attention_width * weights.compute_format.dtype.itemsize
        work.add("row_bytes", config.layers * JOINING_PASSES * attended)
    return Forward(
        weights=weights,
        work=work,
        row_bytes=tokens * sum(_traffic_a_token(weights, f"blocks.{n}") for n in range(config.layers)),
        tokens=tokens,
        prefix=layout.exact_tokens,
        sinks=layout.sinks,
        width=config.attention_width,
        layers=range(config.layers),
        tiles=layout.tiles(),
        gated=config.gated,
    )


def _temporaries_a_token(weights: H3Weights) -> tuple[int, int]:
    """The bytes of one token's temporaries in attention, and in the feed-forward."""
    config, device, itemsize = weights.config, weights.device, weights.compute_format.dtype.itemsize
    schemes = set(weights.schemes.values())
    in_torch = 0 if device.kernels and all(scheme.gemm != "int_mm" for scheme in schemes) else 16  # fp32 copies
    # q, k and v; as much again for their normed or 8-bit copies, the block lists and the output; and any gate.
    attention = config.attention_width * ((7 if config.gated else 6) * itemsize + in_torch)
    swiglu = max(swiglu_bytes(config.hidden, scheme, device) for scheme in schemes)
    return attention, 2 * config.width * itemsize + swiglu


def _traffic_a_token(weights: H3Weights, block: str) -> int:
    """The bytes that a block's row-wise kernels read and write for one token: its norms, casts and SwiGLU."""
    config, itemsize = weights.config, weights.compute_format.dtype.itemsize
    qkv, out, up, down = (weights.schemes[key] for key in linear_keys(block))

    def cast(scheme: LinearScheme) -> int:
        operand = scheme.inputs.dtype.itemsize
        return 0 if operand == itemsize else itemsize + operand

    norms = norm_bytes(weights, qkv) + norm_bytes(weights, up)
    if config.gated and not weights.gate_in_qkv(block):
        norms += norm_bytes(weights, weights.schemes[linear_keys(block, gated=True)[-1]])
    swiglu = cast(down) if up.fuses_swiglu else 2 * itemsize + down.inputs.dtype.itemsize
    return config.width * norms + config.attention_width * cast(out) + config.hidden * swiglu


def _decoded_bytes(weights: H3Weights, key: str) -> int:
    """The temporaries of a quantised weight that is decoded at each call, by way of fp32."""
    scheme = weights.schemes[key]
    return math.prod(weights.checkpoint.shapes[key]) * (4 + scheme.outputs.dtype.itemsize) if scheme.decodes else 0


def _linear_sizes(weights: H3Weights) -> list[int]:
    """The number of weights in each linear of a block."""
    return [math.prod(weights.checkpoint.shapes[key]) for key in linear_keys("blocks.0")]
