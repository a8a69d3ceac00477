"""`h3gen doctor`."""

from typing import Any

from typer import Exit

from ..engine.files import write_json
from . import flags
from .console import say
from .report.tables import Table, show
from .result_files import checked_output


def doctor(device: flags.Device = "auto", json: flags.Json = None) -> None:
    """Show which attention providers and precisions work here, with proof."""
    json = checked_output("--json", json)
    from ..engine.device import find_device
    from ..pipelines.measuring.doctor import calibrate, examine

    find_device(device)  # a wrong one gets its line alone
    say("testing every provider and precision; on a GPU the first run compiles them all, which can take minutes")
    report = examine(device)
    print(", ".join(f"{name} {value}" for name, value in report["environment"].items() if value))
    show(_table("attention", report["attention"]), _table("precision", report["precisions"]))
    say("timing them for `h3gen plan`")
    calibrate(report, device)
    for line in report["advice"]:
        print(line)
    if json:
        write_json(json, report)
    if any(row["status"] == "wrong result" for row in report["attention"] + report["precisions"]):
        raise Exit(1)


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    lines = []
    for row in rows:
        if row["status"] == "works":
            proof = f"{row['error']:.1e}", f"{1000 * row['seconds']:.2f}", (row["kernel"] or "")[:60]
        else:
            proof = "", "", row["reason"]
        lines.append([row["name"], row["status"], *proof])
    return Table([title, "status", "error", "ms", "longest kernel, or why not"], lines, numeric=False)
