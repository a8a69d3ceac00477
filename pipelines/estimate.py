"""Estimates of a request's memory and time, from headers alone.

`estimate` fits every run into memory, `forecast` is `h3gen plan`, and `require_runnable` comes before a download.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from rich.filesize import decimal

from ..engine.errors import InputError
from ..engine.measure.rates import Work, sources
from ..engine.measure.record import Run
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Demand, DoesNotFit, Footprint, Memory
from .clip_spec import canvas_of
from .cost import file_bytes
from .decoding import Decoders
from .family import Family, Plan, planned
from .models.model import Download
from .request import LoadOptions, Request

PLAN_FORMAT = 1
# `plan`'s report repeats these parts of the run record as they are. No estimate is computed from them.
AS_IN_THE_RECORD = "request", "model", "tags", "sampling", "fps", "environment", "warnings"

# A transformer's file as a share of the released one in 16 bits. Pruned and in 2.6 bits, H3's is about an eighth.
QUANTISED_BELOW = 0.95
OTHER_MODEL_BELOW = 1 / 16
# The least share of a smaller file that its blocks take. An unpruned one may keep all of AdaLN in 16 bits.
BLOCKS_OF_PRUNED, BLOCKS_OF_OTHERS = 0.8, 0.2


def estimate(plan: Plan, decoders: Decoders, memory: Memory, *, preview: bool = False) -> dict[str, Footprint]:
    """Each phase's footprint as it will run, alone on the device. A request that does not fit is refused."""
    encode, denoise, audio, *decodes = memory.fit(*_demands(plan, decoders, preview))
    denoise = memory.outlasting(plan.sole_weights, denoise, [encode, audio, *decodes])
    return {"encode": encode, "denoise": denoise, "decode": max(decodes, key=lambda footprint: footprint.peak)}


def forecast(plan: Plan, decoders: Decoders, run: Run, *, preview: bool = False) -> dict[str, Any]:
    """What a run of the plan would do, under the run record's keys. One that does not fit is as small as it gets."""
    clip, weights, memory = plan.clip, plan.weights, decoders.memory
    demands = _demands(plan, decoders, preview)
    try:
        memory.fit(*demands)
        refusal = None
    except DoesNotFit as error:
        refusal = str(error)
    encode, denoise, audio, *decodes = (memory.arranged(demand.footprint) for demand in demands)
    denoise = memory.outlasting(plan.sole_weights, denoise, [encode, audio, *decodes])

    workload = plan.workload(denoise)
    parts = {part: works for part, works in workload.steps.items() if part}
    timed = {
        "denoise": [work for works in workload.steps.values() for work in works],
        "decode": decoders.work(plan.decoded),
    }
    rates, seconds = _seconds(timed | parts, decoders.device, run)

    peaks = _peaks(plan, workload.working, decoders, [encode, denoise, audio, *decodes], preview)
    phases: dict[str, Any] = {name: {"seconds": seconds.get(name), "peak_bytes": peak} for name, peak in peaks.items()}
    phases["encode"]["read_bytes"] = workload.text_bytes
    phases["load"]["read_bytes"] = file_bytes(weights.checkpoint, weights.checkpoint.shapes)
    if parts:
        phases["denoise"]["parts"] = {part: {"seconds": seconds.get(part)} for part in parts}

    choice, record = decoders.choices(clip.request.decoder)[0], run.as_json()
    cell = decoders.model.decoder(choice[0]).config.patch
    if clip.request.seed != clip.seed:  # the run would draw its own
        del record["request"]["seed"]
    return {
        "format": PLAN_FORMAT,
        **{key: record[key] for key in AS_IN_THE_RECORD if key in record},
        "fits": refusal is None,
        "reason": refusal,
        "canvas": "{}x{}".format(*canvas_of(clip.grid, cell)),
        "rows": workload.tokens,
        "forwards": plan.forwards,
        "attention": workload.attention,
        "routes": dict(Counter(scheme.name for scheme in weights.schemes.values())),
        "decoder": {
            "name": choice[0],
            "precision": decoders.scheme(choice).name,
            "streamed_layers": decodes[0].offloaded,
        },
        "memory": {
            "blocks": len(denoise.layers),
            "streamed_blocks": denoise.offloaded,
            "host_bytes": denoise.host,
            **workload.chunking,
            "budget_bytes": int(memory.budget) if 0 <= memory.budget < math.inf else None,
        },
        "stages": phases,
        "peak_bytes": max(peaks.values()),
        "seconds": sum(seconds[name] for name in timed) if seconds else None,
        "rates": rates,
    }


def require_runnable(
    download: Download,
    request: Request,
    family: Family,
    options: LoadOptions,
    device: Device,
    memory: Memory,
    *,
    preview: bool,
) -> None:
    """Refuse a download that this machine could not run. A toy model is let through.

    The request is planned on the family's synthetic model, which has the released sizes.
    """
    model = family.open(replace(options, model=f"synthetic:{family.name}", overrides={}))
    released_bytes = 2 * sum(map(math.prod, model.transformer[1].shapes.values()))
    if download.transformer_bytes < OTHER_MODEL_BELOW * released_bytes:
        return
    not_fetched = f"{decimal(download.hub.size(download.names))} were not downloaded"
    if not device.is_gpu and options.device.lower() == "auto":
        raise InputError(
            f"torch {torch.__version__} sees no GPU, and the model is far too slow on a CPU, so its {not_fetched}; "
            "install a torch build for your GPU, or pass --device cpu to go on"
        )
    decoders = family.decoders(model, options.decoder_precision, device, memory)
    config = model.decoder(decoders.choices(request.decoder)[0][0]).config
    plan = planned(family, family.denoiser(options, device, memory), decoders, request, config, Run(device, aside=True))
    encode, denoise, *later = _demands(plan, decoders, preview)
    if download.transformer_bytes < QUANTISED_BELOW * released_bytes:
        denoise = denoise._replace(footprint=_at_its_smallest(denoise.footprint, download))
    try:
        memory.fit(encode, denoise, *later)
    except DoesNotFit as error:
        raise DoesNotFit(f"the model's {not_fetched}, because {error}") from error


def _demands(plan: Plan, decoders: Decoders, preview: bool) -> list[Demand]:
    """The memory that encoding, denoising, the audio decoder and each video decoder need, in that order."""
    clip, decoded, (encode, denoise) = plan.clip, plan.decoded, plan.footprints()
    if preview:  # its decoder runs between steps
        between = decoders.footprint(decoders.reference("preview"), clip.grid)
        denoise = replace(denoise, fixed=denoise.fixed + between.weights, working=max(denoise.working, between.working))
    encode_advice, denoise_advice = "shorten the prompt", "lower --size or --frames"
    if clip.request.references:
        encode_advice += " or give fewer references"
    if can_round := not all(scheme.weights.is_8bit for scheme in plan.weights.schemes.values()):
        denoise_advice += ", or use --precision int8"
    return [
        Demand(encode, "encoding", encode_advice),
        Demand(denoise, "denoising", denoise_advice, can_round),
        Demand(decoders.audio_footprint(decoded.frames / clip.fps), "the sound", "lower --frames"),
        *(decoders.demand(choice, decoded.grid) for choice in decoders.choices(clip.request.decoder)),
    ]


def _seconds(works: dict[str, list[Work]], device: Device, run: Run) -> tuple[str | None, dict[str, float]]:
    """The source of the device's rates, and the seconds of each list of works. Without rates there is a warning."""
    lacking = set[str]()
    for source in sources(device):
        if not (lacking := source.lacks(work for phase in works.values() for work in phase)):
            return source.name, {name: sum(w.seconds(source.rates) for w in phase) for name, phase in works.items()}
    which = f" of {', '.join(sorted(lacking))}" if lacking else ""
    run.warn(f"{device.name} has no timings{which}, so there is no estimate of time; run `h3gen doctor` on it once")
    return None, {}


def _peaks(
    plan: Plan, working: dict[str, int], decoders: Decoders, footprints: list[Footprint], preview: bool
) -> dict[str, int]:
    """Each phase's peak bytes as the record counts them: with the weights that earlier phases leave on the device."""
    encode, denoise, *later = footprints
    previewing = decoders.footprint(decoders.reference("preview"), plan.clip.grid).working if preview else 0
    left = decoders.memory.left_beside([denoise, *later])[1:]
    held = [replace(footprint, fixed=footprint.fixed + kept) for footprint, kept in zip(later, left, strict=True)]
    return {
        "encode": max(encode.peak, denoise.weights + working["encode"] if "encode" in working else 0),
        "load": max(denoise.weights + working.get("load", denoise.working), *(footprint.weights for footprint in held)),
        "denoise": denoise.weights + max(working.get("denoise", denoise.working), previewing),
        "decode": max(footprint.peak for footprint in held),
    }


def _at_its_smallest(footprint: Footprint, download: Download) -> Footprint:
    """Shrink the blocks to the least that a file of this size can hold, so that a model that fits is never refused."""
    share = BLOCKS_OF_PRUNED if "pruned" in download.transformer.lower() else BLOCKS_OF_OTHERS
    scale = min(1, share * download.transformer_bytes / sum(footprint.layers))
    return replace(footprint, layers=tuple(int(scale * size) for size in footprint.layers))
