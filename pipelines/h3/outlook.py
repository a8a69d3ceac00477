"""H3's share of `h3gen plan`."""

from collections import Counter

from ...attention.cost import expected_density
from ...engine.random_weights import RandomWeights
from ..forecast import Outlook, file_bytes
from .denoiser import Job
from .footprint import loading_bytes, pieces, refining_bytes, step_bytes
from .model import Model
from .text import text_shapes
from .work import forward_work


def outlook(job: Job, model: Model) -> Outlook:
    parts, layout, attention, text = job.parts, job.layout, job.attention, model.text_encoder
    forward, split, steps = forward_work(parts, layout.rows), pieces(parts, layout.rows), range(job.plan.steps)
    trained = not isinstance(parts.weights, RandomWeights)
    density = expected_density(layout.rows, layout.prefix, job.plan.policy.tau, trained=trained)
    methods = sum((forward.methods(attention, step) for step in steps), Counter[str]())
    calls = {f"{method}:{attention.provider}": count * split.head_groups for method, count in methods.items()}
    itemsize, slow = parts.wide.dtype.itemsize, parts.device.has_bf16
    return Outlook(
        rows={
            "text": layout.text_rows,
            "conditions": layout.audio_start - layout.text_rows,
            "audio": layout.prefix - layout.audio_start,
            "video": layout.rows - layout.prefix,
        },
        attention={"calls": calls, "rows": layout.rows} | ({"density": density} if methods["sparse"] else {}),
        pieces=split._asdict(),
        steps={None: [forward.at(attention, step, density, itemsize, fp32_is_slow=slow) for step in steps]},
        working={
            "encode": refining_bytes(parts, layout.text_rows, layout.audio_start),
            "load": loading_bytes(parts),
            "denoise": step_bytes(parts, layout.rows, layout.audio_start),
        },
        text_bytes=file_bytes(text.weights, text_shapes(text.config)),
    )
