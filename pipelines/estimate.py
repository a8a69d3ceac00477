"""Estimates of a request's memory and time, from headers alone, or before a download from the files' sizes."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from rich.filesize import decimal

from ..engine.errors import InputError
from ..engine.measure.rates import Work, sources
from ..engine.measure.record import Run
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Demand, DoesNotFit, Footprint, Memory
from ..engine.weights.checkpoint import Checkpoint, RandomWeights
from .decoding import Decoders
from .family import Family, Plan
from .models.model import Download
from .request import LoadOptions, Request


def estimate(job: Plan, decoders: Decoders, memory: Memory, *, preview: bool = False) -> dict[str, Footprint]:
    """Each stage as it will run in that memory, with nothing else on the device. One that cannot is refused."""
    encode, denoise, _, *decodes = memory.fit(*demands(job, decoders, preview=preview))
    return {"encode": encode, "denoise": denoise, "decode": max(decodes, key=lambda footprint: footprint.peak)}


def demands(job: Plan, decoders: Decoders, *, preview: bool) -> list[Demand]:
    """Of encoding, denoising, the sound's decoder and each video decoder."""
    clip, (encode, denoise) = job.clip, job.footprints()
    if preview:  # it runs between steps
        between = decoders.footprint(decoders.reference("preview"), clip.grid)
        denoise = replace(denoise, fixed=denoise.fixed + between.weights, working=max(denoise.working, between.working))
    is_8bit = all(scheme.weights.is_8bit for scheme in job.weights.schemes.values())
    fewer = " or give fewer references" * bool(clip.request.references)
    return [
        Demand(encode, "encoding", f"shorten the prompt{fewer}"),
        Demand(denoise, "denoising", "lower --size or --frames" + ", or use --precision int8" * (not is_8bit)),
        Demand(decoders.audio_footprint(clip.frames / clip.fps), "the sound", "lower --frames"),
        *(decoders.demand(choice, clip.grid) for choice in decoders.choices(clip.request.decoder)),
    ]


PLAN_FORMAT = 1
_AS_IN_THE_RECORD = "request", "model", "tags", "sampling", "fps", "environment", "warnings"


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A family's arithmetic about a job's encoding and denoising."""

    tokens: dict[str, int]  # by kind
    attention: dict[str, Any]  # as in the record
    steps: dict[str | None, list[Work]]  # by part of the denoise stage, if it has any
    text_bytes: int  # read from disk
    # By stage, the bytes beside the transformer's weights, where they are known better than from its footprint.
    working: dict[str, int] = field(default_factory=dict)
    chunking: dict[str, int] = field(default_factory=dict)


def forecast(job: Plan, family: Family, decoders: Decoders, run: Run, *, preview: bool = False) -> dict[str, Any]:
    """Under the run record's names. A request that does not fit is described as small as it gets."""
    clip, weights, memory = job.clip, job.weights, decoders.memory
    wanted = demands(job, decoders, preview=preview)
    try:
        memory.fit(*wanted)
        refusal = None
    except DoesNotFit as error:
        refusal = str(error)
    encode, denoise, sound, *decodes = (memory.arranged(demand.footprint) for demand in wanted)

    workload = family.workload(job, decoders.model, denoise)
    steps = workload.steps
    works = {"denoise": [work for own in steps.values() for work in own], "decode": decoders.work(clip)}
    rates, seconds = _seconds(works | {part: own for part, own in steps.items() if part}, decoders.device, run)

    peaks = _peaks(job, workload.working, decoders, [encode, denoise, sound, *decodes], preview)
    stages: dict[str, Any] = {name: {"seconds": seconds.get(name), "peak_bytes": peak} for name, peak in peaks.items()}
    stages["encode"]["read_bytes"] = workload.text_bytes
    stages["load"]["read_bytes"] = file_bytes(weights.checkpoint, weights.checkpoint.shapes)
    if None not in steps:
        stages["denoise"]["parts"] = {part: {"seconds": seconds.get(part)} for part in steps if part}

    choice, record = decoders.choices(clip.request.decoder)[0], run.as_json()
    cell = decoders.model.decoder(choice[0]).config.patch
    if clip.request.seed != clip.seed:  # the run would draw its own
        del record["request"]["seed"]
    return {
        "format": PLAN_FORMAT,
        **{key: record[key] for key in _AS_IN_THE_RECORD if key in record},
        "fits": refusal is None,
        "reason": refusal,
        "canvas": "{2}x{1}".format(*(cells * cell for cells in clip.grid)),
        "rows": workload.tokens,
        "forwards": job.forwards,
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
    previewing = decoders.footprint(decoders.reference("preview"), job.clip.grid).working if preview else 0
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


# A transformer's file as a share of the released one in 16 bits. Pruned and in 2.6 bits, H3's is about an eighth.
QUANTISED_BELOW = 0.95
OTHER_MODEL_BELOW = 1 / 16
# The least share of a smaller file that its blocks take. An unpruned one may keep all of AdaLN in 16 bits.
BLOCKS_OF_PRUNED, BLOCKS_OF_OTHERS = 0.8, 0.2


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
    """Plan the request on the family's synthetic model, which has the released sizes. A toy model is let through."""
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
    cell = model.decoder(decoders.choices(request.decoder)[0][0]).config.patch
    job = family.denoiser(model, options, device, memory).plan(request, cell)
    encode, denoise, *later = demands(job, decoders, preview=preview)
    if download.transformer_bytes < QUANTISED_BELOW * released_bytes:
        denoise = denoise._replace(footprint=_at_its_smallest(denoise.footprint, download))
    try:
        memory.fit(encode, denoise, *later)
    except DoesNotFit as error:
        raise DoesNotFit(f"the model's {not_fetched}, because {error}") from error


def _at_its_smallest(footprint: Footprint, download: Download) -> Footprint:
    """Shrink the blocks to the least that a file of this size can hold, so that a model that fits is never refused."""
    share = BLOCKS_OF_PRUNED if "pruned" in download.transformer.lower() else BLOCKS_OF_OTHERS
    scale = min(1, share * download.transformer_bytes / sum(footprint.layers))
    return replace(footprint, layers=tuple(int(scale * size) for size in footprint.layers))
