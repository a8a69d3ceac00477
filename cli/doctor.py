"""`h3gen doctor`."""

import os
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Exit

from ..engine.files import user_path, write_json
from ..pipelines.destination import require_writable
from . import flags
from .console import say


def doctor(device: flags.Device = "auto", json: flags.Json = None) -> None:
    """Show which attention providers and precisions work here, with proof."""
    if json:
        require_writable(user_path(json))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler logs each start and stop
    from ..pipelines.doctor import calibrate, examine

    say("testing every provider and precision; on a GPU the first run compiles them all, which can take minutes")
    report = examine(device)
    print(", ".join(f"{name} {value}" for name, value in report["environment"].items() if value))
    Console(markup=False, width=120).print(
        _table("attention", report["attention"]), _table("precision", report["precisions"])
    )
    say("timing them for `h3gen plan`")
    calibrate(report, device)
    for line in report["advice"]:
        print(line)
    if json:
        write_json(user_path(json), report)
    if any(row["status"] == "wrong result" for row in report["attention"] + report["precisions"]):
        raise Exit(1)


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    table = Table(title, "status", "error", "ms", "longest kernel, or why not", box=box.SIMPLE_HEAD)
    for row in rows:
        if row["status"] == "works":
            proof = f"{row['error']:.1e}", f"{1000 * row['seconds']:.2f}", (row["kernel"] or "")[:60]
        else:
            proof = "", "", row["reason"]
        table.add_row(row["name"], row["status"], *proof)
    return table
