"""`--report`: one self-contained page. The flag is here; `pages` imports the heavy libraries."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from ...engine.errors import InputError
from ...engine.files import user_path
from ...pipelines.outputs.destination import PathLike, require_writable

Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with charts, frames and clips.")]


def checked_outputs(
    json: Path | None, report: Path | None, *, inputs: Iterable[PathLike] = ()
) -> tuple[Path | None, Path | None]:
    """The files of --json and --report, once each is known to be writable and to replace no other."""
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report} must name an .html file")
    taken = list(inputs)
    json = checked_output("--json", json, taken)
    return json, checked_output("--report", report, [*taken, json] if json else taken)


def checked_output(flag: str, path: Path | None, taken: Iterable[PathLike] = ()) -> Path | None:
    if path is None:
        return None
    path = user_path(path)
    require_writable(path)
    if path.resolve() in {user_path(other).resolve() for other in taken}:
        raise InputError(f"{flag} would overwrite {path}, which this command also uses; give it another name")
    return path
