"""`h3gen generate`."""

from typer import Exit

from ..pipelines.batch import Job, checked, run_jobs
from ..pipelines.destination import Outputs, default_output
from . import flags
from .console import progress_bars, summarise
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
    runner = open_runner(loading)
    if len(takes) == 1:
        files = {"output": output, "save_latents": save_latents, "preview": preview}
        with progress_bars() as progress:
            finish = runner.start(takes[0].request, keep_frames=False, progress=progress, **files)
        summarise(finish().record, output)
        return
    for take in takes:
        checked(runner, take)
    tally = Tally()
    run_jobs(runner, [Job(f"seed {take.request.seed}", take) for take in takes], tally, tally.made)
    if tally.counts["failed"]:
        raise Exit(1)
