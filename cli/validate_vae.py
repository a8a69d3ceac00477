"""`h3gen validate-vae`."""

from typing import Annotated

from typer import Exit, Option

from ..engine.files import write_json
from ..vae.limits import MIN_PSNR, MIN_PSNR_CONV, MIN_PSNR_FULL
from . import flags
from .console import progress_bars
from .report import tables
from .result_files import checked_outputs


@flags.grouped
def validate_vae(
    latents: flags.LatentsFile,
    loading: flags.Decoding,
    repeat: Annotated[int, Option(help="Warm decodes to take the median of.")] = 3,
    min_psnr: Annotated[
        float | None,
        Option(
            help=f"The least dB of H3's fast against fast-ref ({MIN_PSNR:g}), "
            f"or of LTX-2's full against itself in fp32 ({MIN_PSNR_CONV:g})."
        ),
    ] = None,
    min_psnr_full: flags.MinPsnrFull = MIN_PSNR_FULL,
    json: flags.Json = None,
    report: flags.Report = None,
) -> None:
    """Time every decoder on one latent, and check the fastest against its references."""
    json, report = checked_outputs(json, report, inputs=[latents])
    from ..pipelines.measuring.validation import validate

    runner = loading.open()
    checked_outputs(json, report, inputs=runner.input_files())
    with progress_bars() as progress:
        results, clips = validate(runner, latents, repeat, min_psnr, min_psnr_full, progress)
    tables.show(*tables.decoders(results))
    for line in tables.decoder_faults(results) or ["passed"]:
        print(line)
    if json:
        write_json(json, results)
    if report:
        from .report.pages import validation_page

        validation_page(report, results, clips)
    if not results["passed"]:
        raise Exit(1)
