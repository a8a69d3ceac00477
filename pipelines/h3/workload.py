"""The FLOPs, bytes and launches of H3's denoising and decoding, from sizes alone."""

import math
from collections import Counter

from ...attention import cost
from ...engine.memory import Footprint
from ...engine.rates import Work
from ...vae import auto, full, windows
from ...vae.catalog import KINDS
from ...vae.config import BLOCK_LATENTS, FRAMES_A_LATENT
from ...vae.tiling import Axis
from .decoding import Choice, Decoders
from .denoiser import Job
from .footprint import pieces
from .layout import Grid

# Row work is counted in passes: one reads or writes each value of a row once.
NORM_PASSES = 7  # over the stream, for a block's two residuals and norms
SWIGLU_PASSES = 1.5  # over the hidden layer, where the GEMM's epilogue cannot finish it
PREPARING_PASSES = {"dense": 4, "sage": 8, "sparse": 11}  # over the heads
JOINING_PASSES = 8  # over the heads, when a block runs in pieces
DECODER_PASSES = 18  # over the stream, for all of a layer
LEVEL_BYTES = 12  # for each colour of a pixel, on its way to a byte
UNFUSED = 7  # times as many in plain torch as in our kernels
PREVIEW_PASSES = 15  # over its largest activation
PREVIEW_USES = 4.4  # of the mean weight for each latent cell, since later layers run on more pixels
SOUND_BYTES = 45_000  # for each latent, channel of the decoder and residual unit of a level
LAUNCHES = 14  # of a block


def attention_calls(job: Job, step: int) -> Counter[str]:
    """Of one forward, by method, if each block is one call."""
    attention = job.attention
    return Counter(attention.policy.method_at(attention.method, step, n) for n in range(job.parts.config.layers))


def denoising(job: Job, rows: int, density: float, footprint: Footprint) -> list[Work]:
    """Forward by forward."""
    parts, config, split = job.parts, job.parts.config, pieces(job.parts, rows)
    one_pass, blocks = rows * parts.wide.dtype.itemsize, Work()
    for key, route in parts.routes.items():
        branch = parts.loras.branch_bytes(key, route) // route.inputs.dtype.itemsize
        blocks.multiply(route, rows, math.prod(parts.weights.shapes[key]) + branch)
        if key.endswith("fc1.weight") and (route.inputs.is_8bit or not route.swiglu_epilogue):
            blocks.add("row_bytes", one_pass * SWIGLU_PASSES * config.hidden)
    joining = (max(split) > 1) * JOINING_PASSES * config.attention_width
    blocks.add("row_bytes", one_pass * config.layers * (NORM_PASSES * config.width + joining))

    def forward(step: int) -> Work:
        work = Work(blocks.serial.copy(), LAUNCHES * config.layers * max(split), footprint.host)
        for method, calls in attention_calls(job, step).items():
            each = cost.flops(rows, config.attention_width, density if method == "sparse" else None)
            # Attention's rates are for the 16-bit inputs of a GPU.
            slow = method == "dense" and parts.device.has_bf16 and parts.wide.dtype.itemsize == 4
            work.add("fp32" if slow else f"{method}:{job.attention.provider}", calls * each)
            work.add("row_bytes", calls * one_pass * PREPARING_PASSES[method] * config.attention_width)
        return work

    return [forward(step) for step in range(job.plan.steps)]


def decoding(job: Job, decoders: Decoders) -> list[Work]:
    """The sound, the picture, and `auto`'s check of it."""
    config, sound = decoders.model.audio_vae[0], Work()
    units = sum(map(len, config["resblock_dilation_sizes"]))
    sound.add("row_bytes", SOUND_BYTES * job.plan.layout(0).audio_latents * config["decoder_dim"] * units)
    first, *checkers = decoders.choices(job.plan.request.decoder.lower())
    checks = [_video(decoders, choice, job.plan.grid, auto.SAMPLES) for choice in checkers]
    return [sound, _video(decoders, first, job.plan.grid), *checks]


def _video(decoders: Decoders, choice: Choice, grid: Grid, tiles: int | None = None) -> Work:
    """`tiles` are those of the full decoder, if not all."""
    (name, precision), source, device = choice, decoders.model.decoder(choice[0]), decoders.device
    config, route = source.config, KINDS[name].decoder.tested_route(precision, source.config, device)
    footprint, rows, work = decoders.footprint(choice, grid), math.prod(grid), Work()
    itemsize = route.outputs.dtype.itemsize
    if name == "preview":
        work.multiply(route, rows, int(PREVIEW_USES * footprint.fixed / itemsize))
        work.add("row_bytes", PREVIEW_PASSES * footprint.working / 3 * math.ceil(grid[0] / BLOCK_LATENTS))
        return work

    keys, sweeps = math.prod(map(min, grid, windows.WINDOW)), 1
    if name == "full":
        down, across = (Axis.of(cells, config.patch) for cells in grid[1:])
        tiles = tiles or len(full.window_starts(grid[0])) * len(down.starts) * len(across.starts)
        keys = full.WINDOW_LATENTS * down.size * across.size
        rows, sweeps = tiles * keys, math.ceil(tiles / full.MAX_BATCH)
    width, hidden = config.width, config.expansion * config.width
    levels = 3 * FRAMES_A_LATENT * config.patch**2
    work.multiply(route, rows, width * (config.layers * (4 * width + 3 * hidden) + levels))
    slow = device.has_bf16 and itemsize == 4
    work.add("fp32" if slow else "dense:sdpa", config.layers * rows / keys * cost.flops(keys, width))
    passes = DECODER_PASSES * (UNFUSED if name == "fast-ref" and device.kernels else 1)
    row = passes * width + route.inputs.is_8bit * SWIGLU_PASSES * hidden
    work.add("row_bytes", rows * (config.layers * itemsize * row + LEVEL_BYTES * levels))
    work.host_bytes = sweeps * footprint.host
    return work
