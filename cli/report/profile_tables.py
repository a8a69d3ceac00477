"""A profile's results as tables."""

import statistics
from typing import Any

from ..console import counts
from .tables import Results, Table, figure

Row = dict[str, Any]

NAMED_KERNELS = 3
_RATES = {"tflops": "TFLOP/s", "gbps": "GB/s"}


def profile_tables(results: Results) -> list[Table]:
    rows = [row for row in results["rows"] if "stages" in row]
    if not rows:
        return []
    tables = [_seconds(rows), _parts(rows), _speeds(rows), _distances(rows), _calls(rows)]
    denoisings: dict[object, Row] = {}  # the first of the rows that differ only in their decoder
    for row in rows:
        denoisings.setdefault((row["attention"], row["tau"], row["step_cache"], row["precision"]), row)
    for row in denoisings.values():
        if "kernels" in row:
            tables.append(_kernels(row))
        if "layers" in row:
            tables += [_layers(row, "block", "step"), _layers(row, "step", "block")]
    return [table for table in tables if table.rows]


def _seconds(rows: list[Row]) -> Table:
    def cell(stage: dict[str, Any]) -> str:
        return f"{stage['seconds']:.2f}" + (f" ({stage['spread']:.2f})" if len(stage["runs"]) > 1 else "")

    head = ["seconds (spread)", *rows[0]["stages"]]
    return Table(head, [[row["name"], *map(cell, row["stages"].values())] for row in rows])


def _parts(rows: list[Row]) -> Table:
    parts = {row["name"]: row["stages"]["denoise"].get("parts", {}) for row in rows}
    lines = [[name, *(f"{part['seconds']:.2f}" for part in own.values())] for name, own in parts.items() if own]
    return Table(["seconds of denoise", *(part.replace("_", " ") for part in parts[rows[0]["name"]])], lines)


def _speeds(rows: list[Row]) -> Table:
    stages = {"total": "speed-up", "denoise": "of denoise", "decode": "of decode"}
    stages = {name: title for name, title in stages.items() if name in rows[0]["stages"]}
    cached = any(row["step_cache"] for row in rows)

    def cells(row: Row) -> list[str]:
        speedups = [f"{row['stages'][name]['speedup']:.2f}x" for name in stages]
        figures = f"{row['forward_seconds']:.3f}", f"{row['peak_bytes'] / 2**30:.1f}", figure(row["density"], ".1%")
        return [row["name"], *speedups, *figures, *[str(row["hits"])] * cached]

    head = ["speed", *stages.values(), "s a forward", "peak GiB", "density", *["cache hits"] * cached]
    return Table(head, [cells(row) for row in rows])


def _distances(rows: list[Row]) -> Table:
    def cells(distance: dict[str, Any]) -> dict[str, str]:
        latents, picture, sound = distance["latents"], distance["picture"], distance["sound"]
        found = {f"{name} latent": figure(x["relative_error"], ".4f") for name, x in latents.items() if x}
        if picture:
            overall, worst = picture["overall"], picture["worst_frame"]
            found |= {"PSNR dB": f"{overall['psnr']:.2f}", "worst frame": f"{worst['psnr']:.2f}"}
            found["SSIM"] = figure(overall["ssim"], ".4f")
        if sound:
            found["sound corr."] = figure(sound["correlation"], ".4f")
            found["spectral dB"] = figure(sound["spectral_distance"], ".2f")
        return found

    measured = {row["name"]: cells(row["distance"]) for row in rows if row["distance"]}
    head = [f"against {rows[0]['name']}", *next(iter(measured.values()), ())]
    return Table(head, [[name, *found.values()] for name, found in measured.items()])


def _calls(rows: list[Row]) -> Table:
    def cells(record: dict[str, Any]) -> list[str]:
        decoder = "{name}, {precision}".format(**record["decoder"]) if record["decoder"] else "-"
        return [counts(record["attention"]["calls"]), counts(record["linears"]), decoder]

    lines = [[row["name"], *cells(row["record"])] for row in rows]
    return Table(["what ran", "attention", "linears", "decoder"], lines, numeric=False)


def _kernels(row: Row) -> Table:
    def line(name: str, seconds: float, rate: str = "") -> list[str]:
        return [name, f"{1000 * seconds:.1f}", f"{seconds / row['kernels']['seconds']:.1%}", rate]

    lines = []
    for kind, group in row["kernels"]["groups"].items():
        rate = "".join(f"{group[key]:.4g} {unit}" for key, unit in _RATES.items() if key in group)
        lines.append(line(kind, group["seconds"], rate))
        lines += [line(f"- {name[:60]}", seconds) for name, seconds in group["kernels"].items()][:NAMED_KERNELS]
    return Table([f"one forward of {row['name']}", "ms", "share", "rate"], lines)


def _layers(row: Row, axis: str, other: str) -> Table:
    lines = []
    for number in sorted({cell[axis] for cell in row["layers"]}):
        own = [cell for cell in row["layers"] if cell[axis] == number]
        density, error = (statistics.mean(cell[key] for cell in own) for key in ("density", "error"))
        worst, ran = max(own, key=lambda cell: cell["error"]), ", ".join(sorted({cell["ran"] for cell in own}))
        lines.append([str(number), ran, f"{density:.1%}", f"{error:.4f}", f"{worst['error']:.4f}", str(worst[other])])
    return Table([f"{axis} of {row['name']}", "ran", "density", "mean error", "worst error", f"at {other}"], lines)
