"""A request's memory on the device, stage by stage, from headers alone."""

from dataclasses import replace

from ..engine.memory import Demand, Footprint, Memory
from .decoding import Decoders
from .family import Plan


def estimate(job: Plan, decoders: Decoders, memory: Memory, *, preview: bool = False) -> dict[str, Footprint]:
    """Each stage as it will run in that memory, with nothing else on the device. One that cannot is refused."""
    encode, denoise, _, *decodes = memory.fit(*demands(job, decoders, preview=preview))
    return {"encode": encode, "denoise": denoise, "decode": max(decodes, key=lambda footprint: footprint.peak)}


def demands(job: Plan, decoders: Decoders, *, preview: bool) -> list[Demand]:
    """Of encoding, denoising, the sound's decoder and each video decoder."""
    plan, (encode, denoise) = job.plan, job.footprints()
    if preview:  # it runs between steps
        between = decoders.footprint(decoders.reference("preview"), plan.grid)
        denoise = replace(denoise, fixed=denoise.fixed + between.weights, working=max(denoise.working, between.working))
    is_8bit = all(route.weights.is_8bit for route in job.parts.routes.values())
    fewer = " or give fewer references" * bool(plan.request.references)
    return [
        Demand(encode, "encoding", f"shorten the prompt{fewer}"),
        Demand(denoise, "denoising", "lower --size or --frames" + ", or use --precision int8" * (not is_8bit)),
        Demand(decoders.sound_footprint(plan.frames / plan.fps), "the sound", "lower --frames"),
        *(decoders.demand(choice, plan.grid) for choice in decoders.choices(plan.request.decoder)),
    ]
