"""The files of `--json`, `--report` and `--trace`, checked before any work is done."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..engine.errors import InputError
from ..engine.files import PathLike, read_json, user_path
from ..pipelines.outputs.destination import has_content, is_record, require_writable

MAX_JSON_BYTES = 2**28  # a larger file is not read to see what it is
_MODEL_SETTINGS = r"(h3gen|tokenizer|vocab|(.*[._])?(config|index))\.json"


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
    """The file of one flag, once it is known to be writable and to be none of `taken`, nor a file of another kind."""
    if path is None:
        return None
    if str(path) == "-":
        raise InputError(f"{flag} writes a file, and not to stdout; give it a name")
    path = user_path(path)
    require_writable(path)
    if path.resolve() in {user_path(other).resolve() for other in taken}:
        raise InputError(f"{flag} would overwrite {path}, which this command also uses; give it another name")
    if has_content(path) and (kind := _other_kind(path, flag)):
        raise InputError(f"{flag} would overwrite {path}, which is {kind}; give it another name")
    return path


def _other_kind(path: Path, flag: str) -> str | None:
    """Say what an existing file is, unless it is of the kind that the flag writes."""
    if flag == "--report":  # its name was checked
        return None
    if re.fullmatch(_MODEL_SETTINGS, path.name):
        return "named like a part of a model"
    if path.suffix.lower() == ".json":
        return "a clip's run record" if path.with_suffix("").exists() and is_record(path) else None
    with suppress(InputError):
        if path.stat().st_size < MAX_JSON_BYTES and read_json(path):
            return None
    return "not JSON"
