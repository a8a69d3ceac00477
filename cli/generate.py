"""`h3gen generate`."""

from ..pipelines.batch import Job, checked, run_jobs
from ..pipelines.outputs.destination import Outputs, default_output
from . import flags
from .console import summarise
from .ranks import dealt, leads, one_clip
from .takes import Seeded, Tally, open_runner


@flags.grouped
def generate(
    clip: Seeded,
    loading: flags.Loading,
    output: flags.Output = None,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
) -> None:
    """Make one clip, or one for each seed, with its run record beside it."""
    output = str(default_output()) if output is None else output
    takes = clip.takes(output, save_latents, preview)
    for take in takes:
        Outputs.checked(take.output, take.save_latents, take.preview, inputs=filter(None, [clip.prompt_file]))
    if len(takes) == 1:
        files = {"output": output, "save_latents": save_latents, "preview": preview}
        with one_clip() as (distributed, progress):
            runner = open_runner(loading, distributed=distributed)
            finish = runner.start(takes[0].request, keep_frames=False, progress=progress, **files)
        if leads():
            summarise(finish().record, output)
        return
    runner = open_runner(loading)
    for take in takes:
        checked(runner, take)
    tally = Tally()
    run_jobs(runner, [Job(f"seed {take.request.seed}", take) for take in dealt(takes)], tally, tally.made)
    tally.finish()
