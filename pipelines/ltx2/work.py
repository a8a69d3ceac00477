"""The FLOPs, bytes and launches of LTX-2's step, from sizes alone."""

from collections.abc import Sequence

from ...engine.rates import Work
from ..work import Forward, multiply, norm_bytes
from .footprint import launches_dominate
from .layout import Ltx2Layout
from .parts import Ltx2Weights
from .sampler import Guidance

LAUNCHES = 72  # of a block
EXCHANGE = "audio_to_video_attn", "video_to_audio_attn"


def forward_work(parts: Ltx2Weights, layout: Ltx2Layout, text_rows: int, guides: Sequence[Guidance] = ()) -> Forward:
    """Of the plain pass and each guide's. One that only perturbs shares the blocks before that with the plain one."""
    config, video, audio = parts.config, layout.rows, layout.audio_rows
    blocks = [(n, False, False) for n in range(config.layers)]
    for guide in guides:
        first = 0 if guide.negative or guide.isolated else min(guide.perturbed)
        blocks += [(n, n in guide.perturbed, guide.isolated) for n in range(first, config.layers)]
    sides = {  # the rows that ask, and those that are asked
        "attn1": (video, video),
        "audio_attn1": (audio, audio),
        "attn2": (video, text_rows),
        "audio_attn2": (audio, text_rows),
        "audio_to_video_attn": (video, audio),
        "video_to_audio_attn": (audio, video),
        "ff": (video, 0),
        "audio_ff": (audio, 0),
    }
    work = Work(launches=0 if launches_dominate(parts, video) else LAUNCHES * len(blocks))  # or it is a graph
    wide, attentions, row_bytes, cross_flops = parts.wide.dtype.itemsize, config.attentions, 0, 0
    for n, perturbed, isolated in blocks:
        for name, (_, inputs) in config.block_linears.items():
            owner, key = name.partition(".")[0], f"transformer_blocks.{n}.{name}.weight"
            if key in parts.routes and not (isolated and owner in EXCHANGE):
                rows = sides[owner][name.endswith("to_kv")]
                multiply(work, parts, key, rows)
                row_bytes += rows * inputs * _operand_bytes(parts, key)
        skipped = {"attn1", *(["audio_attn1"] * perturbed), *(EXCHANGE * isolated)}
        for name in attentions.keys() - skipped:
            cross_flops += 4 * sides[name][0] * sides[name][1] * attentions[name].width
            work.add("row_bytes", 2 * wide * sum(sides[name]) * attentions[name].width)  # the norms of q and k
    return Forward(
        parts=parts,
        work=work,
        row_bytes=row_bytes,
        cross_flops=cross_flops,
        rows=video,
        width=config.width,
        layers=[n for n, perturbed, _ in blocks if not perturbed],
    )


def _operand_bytes(parts: Ltx2Weights, key: str) -> int:
    """For each value that a linear takes."""
    route, opens_a_layer = parts.routes[key], key.removesuffix(".weight").endswith(("to_qkv", "to_q", "net.0.proj"))
    return norm_bytes(parts, route) if opens_a_layer else parts.wide.dtype.itemsize + route.inputs.dtype.itemsize
