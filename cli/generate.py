"""`h3gen generate` and `h3gen decode`."""

import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from ..pipelines import Request
from ..pipelines.batch import BatchJob, check_take, checked_outputs, run_jobs
from ..pipelines.outputs.destination import Outputs, output_or_default
from ..pipelines.takes import Take
from . import flags
from .batch import BatchReporter
from .console import summarise
from .flags import SeedListFlags
from .ranks import is_first_rank, share_of_rank, sharing_clip, total
from .takes_page import page_of_takes


@flags.grouped
def generate(
    clip: SeedListFlags,
    loading: flags.Loading,
    output: flags.Output = None,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
    report: flags.TakesReport = None,
) -> None:
    """Make one clip, or one for each seed, with its run record beside it."""
    with output_or_default(output) as output:
        _make(clip, loading, output, save_latents, preview, report)


@flags.grouped
def upscale(
    draft: Annotated[str, Argument(metavar="FILE", help="A clip, or its latents.")],
    clip: SeedListFlags,
    loading: flags.Loading,
    output: flags.Output = None,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
    report: flags.TakesReport = None,
) -> None:
    """Enlarge a draft with the upsampler, then refine it in a few steps."""
    with output_or_default(output) as output:
        _make(replace(clip, upscale=draft), loading, output, save_latents, preview, report)


def _make(
    clip: SeedListFlags,
    loading: flags.Loading,
    output: str,
    save_latents: str | None,
    preview: str | None,
    report: Path | None,
) -> None:
    """Make one clip, which ranks may share, or a take of each seed, which they divide among themselves."""
    draw = secrets.randbits(32)
    if (clip.count or 1) > 1:  # ranks must divide the same seeds; those that share one clip agree on its seed later
        (draw,) = total([draw])
    takes = clip.takes(output, save_latents, preview, draw)
    for take in takes:
        Outputs.checked(take.output, take.save_latents, take.preview, inputs=clip.settings_files)
    with page_of_takes(report, takes, clip.settings_files):
        if len(takes) == 1:
            _make_one(takes[0], loading)
        else:
            _make_several(takes, loading)


def _make_one(take: Take, loading: flags.Loading) -> None:
    with sharing_clip() as (distributed, progress):
        runner = loading.open(distributed=distributed)
        finish = runner.start(
            take.request, take.output, take.save_latents, take.preview, keep_frames=False, progress=progress
        )
    if is_first_rank():
        summarise(finish().record, os.fspath(take.output))


def _make_several(takes: list[Take], loading: flags.Loading) -> None:
    runner = loading.open()
    for take in takes:
        checked_outputs(runner, take)
    check_take(runner, takes[0])  # they differ only in their seeds
    reporter, jobs = BatchReporter(), [BatchJob(f"seed {take.request.seed}", take) for take in share_of_rank(takes)]
    run_jobs(runner, jobs, len(jobs), reporter, reporter.made)
    reporter.finish()


@flags.grouped
def decode(
    latents: flags.LatentsFile,
    loading: flags.Decoding,
    output: flags.Output = None,
    decoder: flags.Decoder = Request.decoder,
    min_psnr_full: flags.MinPsnrFull = Request.min_psnr_full,
    crf: flags.Crf = None,
) -> None:
    """Turn saved latents into a clip."""
    with output_or_default(output) as output, sharing_clip() as (distributed, progress):
        Outputs.checked(output)
        result = loading.open(distributed=distributed).decode_saved(
            latents,
            decoder=decoder,
            min_psnr_full=min_psnr_full,
            output=output,
            keep_frames=False,
            progress=progress,
            crf=crf,
        )
    if is_first_rank():
        summarise(result.record, output)
