"""What a request would run, and the memory and time that it would take, from headers alone."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...attention.cost import expected_density
from ...engine.checkpoint import Checkpoint
from ...engine.memory import DoesNotFit, Footprint, Memory
from ...engine.random_weights import RandomWeights
from ...engine.rates import Work, sources
from ...engine.record import Run
from ...vae.catalog import KINDS
from ..tokenizers import ByteTokenizer
from . import workload
from .decoding import Decoders
from .denoiser import Job
from .estimate import demands
from .footprint import loading_bytes, pieces, refining_bytes, step_bytes
from .layout import Layout
from .text import text_shapes

PLAN_FORMAT = 1


def forecast(job: Job, decoders: Decoders, memory: Memory, run: Run, *, preview: bool = False) -> dict[str, Any]:
    """Under the run record's names. A request that does not fit is described as small as it gets."""
    plan, parts, layout = job.plan, job.parts, _layout(job, decoders)
    wanted = demands(job, decoders, layout, preview=preview)
    try:
        memory.fit(*wanted)
        refusal = None
    except DoesNotFit as error:
        refusal = str(error)
    encode, denoise, sound, *decodes = (demand.footprint.within(memory.budget) for demand in wanted)

    split, trained = pieces(parts, layout.rows), not isinstance(parts.weights, RandomWeights)
    density = expected_density(layout.rows, layout.prefix, plan.policy.tau, trained=trained)
    methods = sum((workload.attention_calls(job, step) for step in range(plan.steps)), Counter[str]())
    calls = {f"{method}:{job.attention.provider}": count * split.head_groups for method, count in methods.items()}
    works = {"denoise": workload.denoising(job, layout.rows, density, denoise)}
    works["decode"] = workload.decoding(job, decoders)
    rates, seconds = _seconds(works, job, run)

    peaks = _peaks(job, decoders, memory, layout, [encode, denoise, sound, *decodes], preview)
    stages = {name: {"seconds": seconds.get(name), "peak_bytes": peak} for name, peak in peaks.items()}
    text = decoders.model.text_encoder
    stages["encode"]["read_bytes"] = _file_bytes(text.weights, text_shapes(text.config))
    stages["load"]["read_bytes"] = _file_bytes(parts.weights, parts.weights.shapes)

    name, precision = decoders.choices(plan.request.decoder.lower())[0]
    config, record = decoders.model.decoder(name).config, run.record()
    if plan.request.seed != plan.seed:  # the run would draw its own
        del record["request"]["seed"]
    return {
        "format": PLAN_FORMAT,
        **{key: record[key] for key in ("request", "model", "tags", "environment", "warnings")},
        "fits": refusal is None,
        "reason": refusal,
        "canvas": "{2}x{1}".format(*(cells * config.patch for cells in plan.grid)),
        "rows": {
            "text": layout.text_rows,
            "conditions": layout.audio_start - layout.text_rows,
            "audio": layout.prefix - layout.audio_start,
            "video": layout.rows - layout.prefix,
        },
        "forwards": plan.steps,
        "attention": {"calls": calls, "rows": layout.rows} | ({"density": density} if methods["sparse"] else {}),
        "routes": dict(Counter(route.name for route in parts.routes.values())),
        "decoder": {
            "name": name,
            "precision": KINDS[name].decoder.tested_route(precision, config, parts.device).name,
            "streamed_layers": decodes[0].streamed,
        },
        "memory": {
            "blocks": len(denoise.layers),
            "streamed_blocks": denoise.streamed,
            "host_bytes": denoise.host,
            **split._asdict(),
            "budget_bytes": int(memory.budget) if 0 <= memory.budget < math.inf else None,
        },
        "stages": stages,
        "peak_bytes": max(peaks.values()),
        "seconds": sum(seconds.values()) if seconds else None,
        "rates": rates,
    }


def _layout(job: Job, decoders: Decoders) -> Layout:
    """A folder's tokenizer takes seconds to import, so the rows that it would give are guessed."""
    tokenizer, prompt = decoders.model.tokenizer, job.plan.request.prompt
    words = len(tokenizer(prompt)) if isinstance(tokenizer, ByteTokenizer) else job.prompt_rows
    return job.plan.layout(job.conditioning.vision_rows + words, job.conditioning.spans)


def _seconds(works: dict[str, list[Work]], job: Job, run: Run) -> tuple[str | None, dict[str, float]]:
    """By stage, and where the rates are from."""
    device, lacking = job.parts.device, set[str]()
    for source in sources(device):
        if not (lacking := source.lacks(work for stage in works.values() for work in stage)):
            return source.name, {name: sum(w.seconds(source.rates) for w in stage) for name, stage in works.items()}
    which = f" of {', '.join(sorted(lacking))}" if lacking else ""
    run.warn(f"{device.name} has no timings{which}, so there is no estimate of time; run `h3gen doctor` on it once")
    return None, {}


def _peaks(
    job: Job, decoders: Decoders, memory: Memory, layout: Layout, stages: list[Footprint], preview: bool
) -> dict[str, int]:
    """As the record counts them, with the weights that earlier stages leave on the device."""
    encode, denoise, *later = stages
    previewing = decoders.footprint(decoders.reference("preview"), layout.grid).working if preview else 0
    left = memory.left_beside([denoise, *later])[1:]
    held = [replace(footprint, fixed=footprint.fixed + kept) for footprint, kept in zip(later, left, strict=True)]
    return {
        "encode": max(encode.peak, denoise.weights + refining_bytes(job.parts, layout.text_rows, layout.audio_start)),
        "load": max(denoise.weights + loading_bytes(job.parts), *(footprint.weights for footprint in held)),
        "denoise": denoise.weights + max(step_bytes(job.parts, layout.rows, layout.audio_start), previewing),
        "decode": max(footprint.peak for footprint in held),
    }


def _file_bytes(weights: Checkpoint, keys: Iterable[str]) -> int:
    """About: what is not quantised is taken as 16-bit. Random weights are drawn, not read."""
    if isinstance(weights, RandomWeights):
        return 0
    return sum(weights.encodings[k].size if k in weights.encodings else 2 * math.prod(weights.shapes[k]) for k in keys)
