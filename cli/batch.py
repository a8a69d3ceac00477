"""`h3gen batch`."""

import gc
from dataclasses import replace
from typing import Annotated

from typer import Argument, Context

from ..engine.errors import explained
from ..pipelines.batch import BatchJob, run_batch
from ..pipelines.takes import DeviceLost
from . import flags
from .console import say
from .ranks import dealt, leads
from .seeds import Seeded
from .tally import Tally


@flags.grouped
def batch(
    context: Context,
    jobs: Annotated[str, Argument(metavar="JOBS", help="JSON Lines: generate's long flags, with underscores.")],
    clip: Seeded,
    loading: flags.Loading,
    output: flags.Output = None,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
) -> None:
    """Make a clip for each line from one loaded model, skipping what is finished. These flags are the defaults."""
    from .job_file import JobFile  # pydantic is slow to import

    defaults = replace(clip, prompt="any") if clip.unprompted else clip
    defaults.takes("any", None, None)  # a bad flag is refused now, as it is no one line's fault
    tally = Tally()
    by_model: dict[flags.Loading, list[BatchJob]] = {}
    told = (tally.failed, say) if leads() else (lambda name, fault: None, lambda message: None)
    for own, job in dealt(JobFile(jobs, context).read(*told)):
        by_model.setdefault(own, []).append(job)
    for own, share in by_model.items():
        try:
            run_batch(own.open(), share, tally)
        except Exception as error:
            if isinstance(error, DeviceLost) or (own == loading and len(by_model) == 1):  # nothing can run
                raise
            for job in share:
                tally.failed(job.name, explained(error))
        gc.collect()  # the next model's budget is what is free
    tally.finish()
