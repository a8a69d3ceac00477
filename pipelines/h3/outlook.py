"""H3's share of `h3gen plan`."""

from ...engine.memory import Footprint
from ..forecast import Workload, file_bytes
from ..work import planned_attention
from .denoiser import H3Plan
from .footprint import choose_chunking, loading_bytes, refining_bytes, step_bytes
from .model import H3Model
from .text import text_shapes
from .work import forward_work


def workload(job: H3Plan, model: H3Model, denoising: Footprint) -> Workload:
    parts, layout, text = job.parts, job.layout, model.text_encoder
    steps = forward_work(parts, layout).steps(job.attention, job.plan.steps, denoising.host)
    split = choose_chunking(parts, layout.rows)
    working = {"encode": refining_bytes(parts, layout.text_rows, layout.audio_start), "load": loading_bytes(parts)}
    if not job.plan.request.step_cache:  # or the footprint, which counts the cache
        working["denoise"] = step_bytes(parts, layout.rows, layout.audio_start)
    return Workload(
        rows={
            "text": layout.text_rows,
            "conditions": layout.audio_start - layout.text_rows,
            "audio": layout.prefix - layout.audio_start,
            "video": layout.rows - layout.prefix,
        },
        attention=planned_attention([steps], layout.rows, split.head_groups),
        pieces=split._asdict(),
        steps={None: steps.works},
        working=working,
        text_bytes=file_bytes(text.weights, text_shapes(text.config)),
    )
