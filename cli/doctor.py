"""`h3gen doctor`."""

from typing import Any

from typer import Exit

from ..attention.methods import PROVIDERS
from ..engine.files import write_json
from . import flags
from .console import say
from .report.tables import Table, show
from .result_files import checked_output


def doctor(device: flags.Device = "auto", json: flags.Json = None) -> None:
    """Show which attention providers and precisions work here, with proof."""
    json = checked_output("--json", json)
    from ..engine.device import find_device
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
    if json:
        write_json(json, report)
    if any(row["status"] == "wrong result" for row in report["attention"] + report["precisions"]):
        raise Exit(1)


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    lines = []
    for row in rows:
        video = row.get("video", {})
        figures = [f"{video['error']:.1e}", f"{1000 * video['seconds']:.2f}"] if "seconds" in video else ["", ""]
        shape = "x".join(map(str, video.get("shape", [])))
        last = row.get("reason") or video.get("reason") or (row["kernel"] or "")[:60]
        lines.append([row["name"], row["status"], shape, *figures, last])
    return Table([title, "status", "shape", "error", "ms", "longest kernel, or why not"], lines, numeric=False)
