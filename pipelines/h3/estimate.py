"""A request's memory on the device, stage by stage, from headers alone."""

from dataclasses import replace

from ...engine.memory import Demand, Footprint, Memory
from .decoding import Decoders
from .denoiser import Job
from .footprint import sound_footprint, transformer_footprint
from .layout import Layout


def estimate(job: Job, decoders: Decoders, memory: Memory, *, preview: bool = False) -> dict[str, Footprint]:
    """Each stage as it will run in that memory, with nothing else on the device. One that cannot is refused."""
    layout = job.plan.layout(job.conditioning.vision_rows + job.prompt_rows, job.conditioning.spans)
    encode, denoise, _, *decodes = memory.fit(*demands(job, decoders, layout, preview=preview))
    return {"encode": encode, "denoise": denoise, "decode": max(decodes, key=lambda footprint: footprint.peak)}


def demands(job: Job, decoders: Decoders, layout: Layout, *, preview: bool) -> list[Demand]:
    """Of encoding, denoising, the sound's decoder and each video decoder."""
    grid, parts = job.plan.grid, job.parts
    encode = Footprint(working=job.conditioning.peak_bytes(job.prompt_rows, parts.wide.dtype))
    denoise = transformer_footprint(parts, layout.rows, layout.text_rows, layout.audio_start)
    if preview:  # it runs between steps
        between = decoders.footprint(decoders.reference("preview"), grid)
        denoise = replace(denoise, fixed=between.weights, working=max(denoise.working, between.working))
    smaller = "" if all(route.weights.is_8bit for route in parts.routes.values()) else ", or use --precision int8"
    return [
        Demand(encode, "encoding", "shorten the prompt or give fewer references"),
        Demand(denoise, "denoising", f"lower --size or --frames{smaller}"),
        Demand(sound_footprint(decoders.model.audio_vae[1], layout.audio_latents), "the sound", "lower --frames"),
        *(decoders.demand(choice, grid) for choice in decoders.choices(job.plan.request.decoder.lower())),
    ]
