"""LTX-2's share of `h3gen plan`."""

import math

from ...engine.memory import Footprint
from ...engine.rates import Work
from ...engine.routes import plain_scheme
from ..forecast import Workload, file_bytes
from ..work import planned_attention
from .gemma import gemma_shapes
from .job import Ltx2Plan
from .model import Ltx2Model
from .work import forward_work


def workload(job: Ltx2Plan, model: Ltx2Model, denoising: Footprint) -> Workload:
    layout, gemma, connectors = job.stages[-1].layout, model.text_encoder, model.connectors[1]
    sampled = [
        forward_work(stage.parts, stage.layout, job.text_rows, stage.schedule.guides).steps(
            stage.attention, stage.steps, denoising.host
        )
        for stage in job.stages
    ]
    steps: dict[str | None, list[Work]] = {"stage_1": sampled[0].works}
    if job.upsampler:
        upsampling, weights = Work(), sum(map(math.prod, job.upsampler[1].shapes.values()))
        rows = (job.stages[0].layout.rows + layout.rows) // 2  # half of it runs at each size
        upsampling.multiply(plain_scheme(job.parts.wide), rows, weights)
        steps |= {"upsample": [upsampling], "stage_2": sampled[1].works}
    return Workload(
        rows={"video": layout.rows, "audio": layout.audio_rows, "text": job.text_rows},
        attention=planned_attention(sampled, layout.rows),
        steps=steps,
        text_bytes=file_bytes(gemma.weights, gemma_shapes(gemma.config)) + file_bytes(connectors, connectors.shapes),
    )
