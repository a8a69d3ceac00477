"""`h3gen compare`, `h3gen doctor` and `h3gen validate-vae`."""

from typing import Annotated, Any

from typer import Argument, Exit, Option

from ..attention.methods import PROVIDERS
from ..engine.errors import shell_line
from ..engine.files import user_path, write_json
from ..vae.options import MIN_PSNR, MIN_PSNR_CONV, MIN_PSNR_FULL, require_limit
from . import flags
from .console import print_name, progress_bars, say
from .report import tables
from .report.tables import Table, show
from .result_files import checked_output, checked_outputs

MAX_CELL = 300  # characters of a prompt


def compare(
    a: Annotated[str, Argument(metavar="A", help="The reference: a clip in any format that -o writes, or latents.")],
    b: Annotated[str, Argument(metavar="B", help="What is measured against it.")],
    min_psnr: Annotated[
        float | None, Option(help="Exit 1 if video or audio is under this many dB, or the audio's level changes.")
    ] = None,
    json: flags.Json = None,
    report: flags.Report = None,
) -> None:
    """Measure how two clips or two latent files differ, in video and audio."""
    from ..pipelines.measuring.compare import Comparison, files_of, shareable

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


def doctor(device: flags.Device = "auto", json: flags.Json = None) -> None:
    """Show which attention providers and precisions work here, with proof."""
    json = checked_output("--json", json)
    from ..engine.runtime.device import find_device
    from ..pipelines.measuring.doctor import examine, measure

    find_device(device)  # a wrong one gets its line alone
    say("testing every provider and precision; on a GPU the first run compiles them all, which can take minutes")
    report = examine(device)
    print(", ".join(f"{name} {value}" for name, value in report["environment"].items() if value))
    say("timing those that work at a video's length")
    measure(report, device)
    show(_table("attention", report["attention"]), _table("precision", report["precisions"]))
    choices = report["choices"]
    methods = (f"{method} runs {choices[method]}" for method in PROVIDERS if choices[method])
    print(", ".join([f"--precision auto runs {choices['precision']}", *methods]))
    for line in report["advice"]:
        print(line)
    _print_flags(**report["recommended"])
    if json:
        write_json(json, report)
    if any(row["status"] == "wrong result" for row in report["attention"] + report["precisions"]):
        raise Exit(1)


def _print_flags(flags: list[str] | None, faster_flags: list[str] | None) -> None:
    print("\n`h3gen profile` shows how much these flags change the clips of your weights.")
    if faster_flags:
        print(f"faster, and further from exact: {shell_line(faster_flags)}")
    print(f"use here: {shell_line(flags)}" if flags else "no attention could be timed here; the table says why")


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    """Tabulate `doctor`'s tests of attention providers, or of precisions."""
    lines = []
    for row in rows:
        video = row.get("video", {})
        figures = [f"{video['error']:.1e}", f"{1000 * video['seconds']:.2f}"] if "seconds" in video else ["", ""]
        shape = "x".join(map(str, video.get("shape", [])))
        last = row.get("reason") or video.get("reason") or (row["kernel"] or "")[:60]
        lines.append([row["name"], row["status"], shape, *figures, last])
    return Table([title, "status", "shape", "error", "ms", "longest kernel, or why not"], lines, numeric=False)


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
