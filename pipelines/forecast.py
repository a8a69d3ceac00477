"""What a request would run, and the memory and time that it would take, from headers alone."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.checkpoint import Checkpoint
from ..engine.device import Device
from ..engine.memory import DoesNotFit, Footprint
from ..engine.random_weights import RandomWeights
from ..engine.rates import Work, sources
from ..engine.record import Run
from .decoding import Decoders
from .estimate import demands
from .family import Family, Plan

PLAN_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A family's arithmetic about a job's encoding and denoising."""

    rows: dict[str, int]  # by kind
    attention: dict[str, Any]  # as in the record
    steps: dict[str | None, list[Work]]  # by part of the denoise stage, if it has any
    text_bytes: int  # read from disk
    # By stage, the bytes beside the transformer's weights, where they are known better than from its footprint.
    working: dict[str, int] = field(default_factory=dict)
    pieces: dict[str, int] = field(default_factory=dict)


def forecast(job: Plan, family: Family, decoders: Decoders, run: Run, *, preview: bool = False) -> dict[str, Any]:
    """Under the run record's names. A request that does not fit is described as small as it gets."""
    plan, parts, memory = job.plan, job.parts, decoders.memory
    wanted = demands(job, decoders, preview=preview)
    try:
        memory.fit(*wanted)
        refusal = None
    except DoesNotFit as error:
        refusal = str(error)
    encode, denoise, sound, *decodes = (memory.arranged(demand.footprint) for demand in wanted)

    outlook = family.outlook(job, decoders.model, denoise)
    steps = outlook.steps
    works = {"denoise": [work for own in steps.values() for work in own], "decode": decoders.work(plan)}
    rates, seconds = _seconds(works | {part: own for part, own in steps.items() if part}, decoders.device, run)

    peaks = _peaks(job, outlook.working, decoders, [encode, denoise, sound, *decodes], preview)
    stages: dict[str, Any] = {name: {"seconds": seconds.get(name), "peak_bytes": peak} for name, peak in peaks.items()}
    stages["encode"]["read_bytes"] = outlook.text_bytes
    stages["load"]["read_bytes"] = file_bytes(parts.weights, parts.weights.shapes)
    if None not in steps:
        stages["denoise"]["parts"] = {part: {"seconds": seconds.get(part)} for part in steps if part}

    choice, record = decoders.choices(plan.request.decoder)[0], run.record()
    cell = decoders.model.decoder(choice[0]).config.patch
    if plan.request.seed != plan.seed:  # the run would draw its own
        del record["request"]["seed"]
    return {
        "format": PLAN_FORMAT,
        **{key: record[key] for key in ("request", "model", *job.facts, "fps", "environment", "warnings")},
        "fits": refusal is None,
        "reason": refusal,
        "canvas": "{2}x{1}".format(*(cells * cell for cells in plan.grid)),
        "rows": outlook.rows,
        "forwards": job.forwards,
        "attention": outlook.attention,
        "routes": dict(Counter(route.name for route in parts.routes.values())),
        "decoder": {
            "name": choice[0],
            "precision": decoders.route(choice).name,
            "streamed_layers": decodes[0].streamed,
        },
        "memory": {
            "blocks": len(denoise.layers),
            "streamed_blocks": denoise.streamed,
            "host_bytes": denoise.host,
            **outlook.pieces,
            "budget_bytes": int(memory.budget) if 0 <= memory.budget < math.inf else None,
        },
        "stages": stages,
        "peak_bytes": max(peaks.values()),
        "seconds": sum(seconds[name] for name in works) if seconds else None,
        "rates": rates,
    }


def _seconds(works: dict[str, list[Work]], device: Device, run: Run) -> tuple[str | None, dict[str, float]]:
    """By stage, and where the rates are from."""
    lacking = set[str]()
    for source in sources(device):
        if not (lacking := source.lacks(work for stage in works.values() for work in stage)):
            return source.name, {name: sum(w.seconds(source.rates) for w in stage) for name, stage in works.items()}
    which = f" of {', '.join(sorted(lacking))}" if lacking else ""
    run.warn(f"{device.name} has no timings{which}, so there is no estimate of time; run `h3gen doctor` on it once")
    return None, {}


def _peaks(
    job: Plan, working: dict[str, int], decoders: Decoders, stages: list[Footprint], preview: bool
) -> dict[str, int]:
    """As the record counts them, with the weights that earlier stages leave on the device."""
    encode, denoise, *later = stages
    previewing = decoders.footprint(decoders.reference("preview"), job.plan.grid).working if preview else 0
    left = decoders.memory.left_beside([denoise, *later])[1:]
    held = [replace(footprint, fixed=footprint.fixed + kept) for footprint, kept in zip(later, left, strict=True)]
    return {
        "encode": max(encode.peak, denoise.weights + working["encode"] if "encode" in working else 0),
        "load": max(denoise.weights + working.get("load", denoise.working), *(footprint.weights for footprint in held)),
        "denoise": denoise.weights + max(working.get("denoise", denoise.working), previewing),
        "decode": max(footprint.peak for footprint in held),
    }


def file_bytes(weights: Checkpoint, keys: Iterable[str]) -> int:
    """About: what is not quantised is taken as 16-bit. Random weights are drawn, not read."""
    if isinstance(weights, RandomWeights):
        return 0
    return sum(weights.encodings[k].size if k in weights.encodings else 2 * math.prod(weights.shapes[k]) for k in keys)
