"""`h3gen validate-vae`."""

from typing import Annotated, Any

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Exit, Option

from ..engine.errors import InputError
from ..engine.files import user_path, write_json
from ..pipelines.destination import require_writable
from ..vae.limits import MIN_PSNR, MIN_PSNR_FULL
from . import flags
from .console import progress_bars


@flags.grouped
def validate_vae(
    latents: flags.LatentsFile,
    loading: flags.Decoding,
    repeat: Annotated[int, Option(help="Warm decodes to take the median of.")] = 3,
    min_psnr: Annotated[float, Option(help="The least dB of fast against fast-ref.")] = MIN_PSNR,
    min_psnr_full: flags.MinPsnrFull = MIN_PSNR_FULL,
    json: flags.Json = None,
) -> None:
    """Time every decoder on one latent, and check the fast one against the others."""
    if json:
        json = user_path(json)
        require_writable(json)
        if json.resolve() == user_path(latents).resolve():
            raise InputError("--json would overwrite the latents; give it another name")
    pipeline = loading.open()
    with progress_bars() as progress:
        report = pipeline.validate_vae(
            latents, repeat=repeat, min_psnr=min_psnr, min_psnr_full=min_psnr_full, progress=progress
        )
    _show(report)
    if json:
        write_json(json, report)
    if not report["passed"]:
        raise Exit(1)


def _show(report: dict[str, Any]) -> None:
    times = Table("decoder", "precision", "warm s", "first call s", "peak GiB", box=box.SIMPLE_HEAD)
    for label, row in report["decoders"].items():
        figures = (row["seconds"], row["first_seconds"], row["peak_bytes"] / 2**30) if "seconds" in row else ()
        times.add_row(label, row["precision"], *(f"{figure:.2f}" for figure in figures))

    scores = Table("dB (SSIM)", "overall", "worst frame", "worst region", "tint", "limit", box=box.SIMPLE_HEAD)
    for row in report["comparisons"]:
        if "overall" in row:
            cells = ["{psnr:.1f} ({ssim:.3f})".format(**row[key]) for key in ("overall", "worst_frame", "worst_region")]
            limit = "none" if row["min_psnr"] is None else f"{row['min_psnr']:g}"
            scores.add_row("{decoder} / {against}".format(**row), *cells, f"{row['colour_offset']:.2f}", limit)

    Console(markup=False, width=100).print(times, scores)
    for row in report["comparisons"]:
        for fault in row["faults"]:
            print(f"FAILED {row['decoder']} against {row['against']}: {fault}")
    if report["passed"]:
        print("passed")
