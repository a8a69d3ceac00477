"""`h3gen compare`."""

from typing import Annotated

from typer import Argument, Exit, Option

from ..engine.files import user_path, write_json
from ..vae.limits import require_limit
from . import flags
from .console import print_name, say
from .report import tables
from .result_files import checked_outputs

MAX_CELL = 300  # characters of a prompt


def compare(
    a: Annotated[str, Argument(metavar="A", help="The reference: a clip in any format that -o writes, or latents.")],
    b: Annotated[str, Argument(metavar="B", help="What is measured against it.")],
    min_psnr: Annotated[
        float | None, Option(help="Exit 1 if picture or sound is under this many dB, or the sound's level changes.")
    ] = None,
    json: flags.Json = None,
    report: flags.Report = None,
) -> None:
    """Measure how two clips or two latent files differ, in picture and sound."""
    from ..pipelines.measuring.comparing import Comparison, files_of, shareable

    if min_psnr is not None:
        require_limit("--min-psnr", min_psnr)
    paths = user_path(a), user_path(b)
    json, report = checked_outputs(json, report, inputs=[file for path in paths for file in files_of(path)])
    comparison = Comparison(*paths)
    results = comparison.results(min_psnr)
    for warning in results["warnings"]:
        say(f"note: {warning}")
    print_name(f"A: {a}")
    print_name(f"B: {b}")
    tables.show(*tables.comparison(results), *tables.record_differences(results, MAX_CELL))
    for line in tables.verdict(results):
        print_name(line)
    if json:
        write_json(json, results)
    if report:
        from .report.pages import comparison_page

        comparison_page(report, shareable(results), comparison.clips)
    if not results["passed"]:
        raise Exit(1)
