"""The files of `--json`, `--report` and `--trace`, checked before any work is done."""

from collections.abc import Iterable
from pathlib import Path

from ..engine.errors import InputError
from ..engine.files import PathLike, user_path
from ..pipelines.outputs.destination import require_writable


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
    if str(path) == "-":
        raise InputError(f"{flag} writes a file, and not to stdout; give it a name")
    path = user_path(path)
    require_writable(path)
    if path.resolve() in {user_path(other).resolve() for other in taken}:
        raise InputError(f"{flag} would overwrite {path}, which this command also uses; give it another name")
    return path
