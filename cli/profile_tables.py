"""A profile's results as tables."""

import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from .console import counts, printable

Row = dict[str, Any]

WIDTH = 160  # a narrow terminal or a pipe would otherwise cut figures short
NAMED_KERNELS = 3


def show(results: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=WIDTH)
    ran, request = [row for row in results["rows"] if "stages" in row], results["request"]
    if ran:
        clip = "{size}, {frames} frames, {steps} steps, seed {seed}".format(**request)
        print(f"{clip}, on {results['environment']['device']}. Seconds are medians, with the spread in brackets.")
        console.print(_times(ran))
        if len(ran) > 1:
            console.print(_distances(ran))
    for row in ran:
        record, decoder = row["record"], row["record"]["decoder"]
        decoded = f"; decoder {decoder['name']}, {decoder['precision']}" if decoder else ""
        print(
            f"{row['name']}: attention {counts(record['attention']['calls'])}; linears {counts(record['linears'])}"
            + decoded
        )
    for row in _denoisings(ran):
        if "kernels" in row:
            print(f"\n{row['name']}: one forward, by kind of kernel")
            console.print(_kernels(row["kernels"]))
        for axis, other in (("block", "step"), ("step", "block")) if "layers" in row else ():
            print(f"\n{row['name']}: attention against exact, by {axis}")
            console.print(_layers(row["layers"], axis, other))
    for row in results["rows"]:
        if row["error"]:
            print(printable(f"FAILED {row['name']}: {row['error']}"))


def _times(rows: list[Row]) -> Table:
    def seconds(stage: dict[str, Any]) -> str:
        return f"{stage['seconds']:.2f}" + (f" ({stage['spread']:.2f})" if len(stage["runs"]) > 1 else "")

    table = _table("configuration", *rows[0]["stages"], "s/forward", "speed-up", "peak GiB", "density")
    for row in rows:
        figures = f"{row['forward_seconds']:.3f}", f"{row['speedup']:.2f}x", f"{row['peak_bytes'] / 2**30:.1f}"
        density = "" if row["density"] is None else f"{row['density']:.1%}"
        table.add_row(row["name"], *map(seconds, row["stages"].values()), *figures, density)
    return table


def _distances(rows: list[Row]) -> Table:
    def cells(distance: dict[str, Any]) -> dict[str, str]:
        latents, picture, sound = distance["latents"], distance["picture"], distance["sound"]
        figures = {f"{name} latent error": part["relative_error"] for name, part in latents.items() if part}
        if picture:
            figures |= {"PSNR dB": picture["overall"]["psnr"], "SSIM": picture["overall"]["ssim"]}
            figures["worst frame dB"] = picture["worst_frame"]["psnr"]
        if sound:
            figures |= {"sound correlation": sound["correlation"], "spectral dB": sound["spectral_distance"]}
        return {name: "" if figure is None else f"{figure:.4g}" for name, figure in figures.items()}

    measured = {row["name"]: cells(row["distance"]) for row in rows if row["distance"]}
    table = _table(f"against {rows[0]['name']}", *next(iter(measured.values()), ()))
    for name, figures in measured.items():
        table.add_row(name, *figures.values())
    return table


def _kernels(kernels: dict[str, Any]) -> Table:
    table = _table("kind", "ms", "share", "rate")
    for kind, group in kernels["groups"].items():
        rate = "".join(
            f"{group[key]:,.4g} {unit}" for key, unit in (("tflops", "TFLOP/s"), ("gbps", "GB/s")) if key in group
        )
        named = [(f"  {name[:60]}", seconds, "") for name, seconds in group["kernels"].items()][:NAMED_KERNELS]
        for name, seconds, said in [(kind, group["seconds"], rate), *named]:
            table.add_row(name, f"{1000 * seconds:.1f}", f"{seconds / kernels['seconds']:.1%}", said)
    return table


def _layers(cells: list[dict[str, Any]], axis: str, other: str) -> Table:
    table = _table(axis, "ran", "density", "mean error", "worst error", f"at {other}")
    for number in sorted({cell[axis] for cell in cells}):
        own = [cell for cell in cells if cell[axis] == number]
        density, error = (statistics.mean(cell[key] for cell in own) for key in ("density", "error"))
        worst, ran = max(own, key=lambda cell: cell["error"]), ", ".join(sorted({cell["ran"] for cell in own}))
        table.add_row(str(number), ran, f"{density:.1%}", f"{error:.4f}", f"{worst['error']:.4f}", str(worst[other]))
    return table


def _denoisings(rows: Iterable[Row]) -> Iterator[Row]:
    """One of each set of rows that differ only in their decoder."""
    return iter({(row["attention"], row["tau"], row["precision"]): row for row in rows}.values())


def _table(first: str, *figures: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in figures), box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
