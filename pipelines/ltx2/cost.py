"""The memory, FLOPs and launches of a step of LTX-2's transformer, from sizes alone."""

import math
from collections.abc import Sequence

from ...engine.measure.rates import Work
from ...engine.runtime import step_cache
from ...engine.runtime.memory import Footprint
from ..cost import Forward, multiply, norm_bytes
from .layout import Ltx2Layout
from .sampler import Guidance
from .weights import GATE, Ltx2Weights

TEXT_TOKENS = 1024
GRAPH_TOKENS = 6000  # under this, an H100 waits for Python long enough that a few replays repay their capture


def launches_dominate(weights: Ltx2Weights, rows: int) -> bool:
    return weights.device.torch_device.type == "cuda" and rows < GRAPH_TOKENS


def transformer_footprint(
    weights: Ltx2Weights, layout: Ltx2Layout, passes: int = 1, *, cached: bool = False
) -> Footprint:
    """From headers alone, with no block streamed yet. `passes` are those of one step."""
    copies = 1 + launches_dominate(weights, layout.tokens)  # a graph has a pool of its own
    rows, row = (
        weights.device.ranks.counts(layout.tokens)[0],
        weights.config.width * weights.compute_format.dtype.itemsize,
    )
    step = copies * _step_bytes(weights, rows + TEXT_TOKENS, passes) + cached * step_cache.COPIES * passes * rows * row
    working = max(_loading_bytes(weights), step + weights.device.ranks.joined * 2 * layout.tokens * row)
    layers = tuple(map(weights.block_bytes, range(weights.config.layers)))
    return Footprint(fixed=_fixed_bytes(weights), layers=layers, working=working)


def _step_bytes(weights: Ltx2Weights, rows: int, passes: int) -> int:
    """The feed-forward is the peak. Each other pass waits with its stream and an update."""
    wide, schemes = weights.compute_format.dtype.itemsize, set(weights.schemes.values())
    in_torch = 0 if weights.device.kernels and all(scheme.gemm != "int_mm" for scheme in schemes) else 12  # fp32 copies
    operand = max(scheme.inputs.dtype.itemsize for scheme in schemes)
    row = wide + operand + 4 * (wide + operand + in_torch) + 2 * wide * (passes - 1)
    decoded = _largest(weights) * (4 + wide) * any(scheme.decodes for scheme in schemes)
    return rows * weights.config.width * row + decoded


def _fixed_bytes(weights: Ltx2Weights) -> int:
    """All but the blocks' linears. The MLPs of the timestep and the caption are 16-bit on a GPU."""
    wide, total = weights.compute_format.dtype.itemsize, 0
    for key, shape in weights.checkpoint.shapes.items():
        if key not in weights.schemes and not key.endswith(f"{GATE}.weight"):
            total += math.prod(shape) * (wide if ".linear" in key else 4)
    return total


def _loading_bytes(weights: Ltx2Weights) -> int:
    """Rounding a weight takes three fp32 copies of it, beside the rest of its block."""
    embedder = 8 * math.prod(weights.checkpoint.shapes["time_embed.linear.weight"])
    copies = 15 * _largest(weights) if weights.loads_in_fp32 else 0
    return max(copies + weights.block_bytes(0), embedder)


def _largest(weights: Ltx2Weights) -> int:
    return max(map(math.prod, weights.config.block_linears.values()))


LAUNCHES = 72  # of a block
EXCHANGE = "audio_to_video_attn", "video_to_audio_attn"


def forward_work(
    weights: Ltx2Weights, layout: Ltx2Layout, text_tokens: int, guides: Sequence[Guidance] = ()
) -> Forward:
    """Of the plain pass and each guide's. One that only perturbs shares the blocks before that with the plain one."""
    config, video, audio = weights.config, layout.tokens, layout.audio_tokens
    blocks = [(n, False, False) for n in range(config.layers)]
    for guide in guides:
        first = 0 if guide.negative or guide.isolated else min(guide.perturbed)
        blocks += [(n, n in guide.perturbed, guide.isolated) for n in range(first, config.layers)]
    sides = {  # the rows that ask, and those that are asked
        "attn1": (video, video),
        "audio_attn1": (audio, audio),
        "attn2": (video, text_tokens),
        "audio_attn2": (audio, text_tokens),
        "audio_to_video_attn": (video, audio),
        "video_to_audio_attn": (audio, video),
        "ff": (video, 0),
        "audio_ff": (audio, 0),
    }
    work = Work(launches=0 if launches_dominate(weights, video) else LAUNCHES * len(blocks))  # or it is a graph
    wide, attentions, row_bytes, cross_flops = weights.compute_format.dtype.itemsize, config.attentions, 0, 0
    for n, perturbed, isolated in blocks:
        for name, (_, inputs) in config.block_linears.items():
            owner, key = name.partition(".")[0], f"transformer_blocks.{n}.{name}.weight"
            if key in weights.schemes and not (isolated and owner in EXCHANGE):
                rows = sides[owner][name.endswith("to_kv")]
                multiply(work, weights, key, rows)
                row_bytes += rows * inputs * _operand_bytes(weights, key)
        skipped = {"attn1", *(["audio_attn1"] * perturbed), *(EXCHANGE * isolated)}
        for name in attentions.keys() - skipped:
            cross_flops += 4 * sides[name][0] * sides[name][1] * attentions[name].width
            work.add("row_bytes", 2 * wide * sum(sides[name]) * attentions[name].width)  # the norms of q and k
    return Forward(
        weights=weights,
        work=work,
        row_bytes=row_bytes,
        cross_flops=cross_flops,
        tokens=video,
        width=config.width,
        layers=[n for n, perturbed, _ in blocks if not perturbed],
    )


def _operand_bytes(weights: Ltx2Weights, key: str) -> int:
    """For each value that a linear takes."""
    scheme, opens_a_layer = weights.schemes[key], key.removesuffix(".weight").endswith(("to_qkv", "to_q", "net.0.proj"))
    return (
        norm_bytes(weights, scheme)
        if opens_a_layer
        else weights.compute_format.dtype.itemsize + scheme.inputs.dtype.itemsize
    )
