"""Whether the server can still run jobs."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..engine.errors import brief
from ..engine.files import fingerprint
from ..pipelines.family import Model
from ..pipelines.models.folders import WEIGHT_SUFFIXES
from ..pipelines.takes import Turn
from .jobs import Jobs

SUSPICIOUS_FAILURES = 3


class Health:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._opened: dict[Path, str] = {}  # the model's weight files, with their fingerprints when they were opened

    def report(self) -> dict[str, Any]:
        """The body of /health. It needs no key, so it names no file."""
        state = {"status": "ok"}
        if fault := self.fault():
            state = {"status": "failing", "error": fault}
        elif (failed := self._jobs.failed_in_a_row) >= SUSPICIOUS_FAILURES:
            state = {"status": "degraded", "error": f"the last {failed} jobs failed; see the server's log"}
        return state | self._jobs.counts()

    def fault(self) -> str | None:
        """What will fail jobs until the operator mends it."""
        return self._folder_fault() or self._model_fault()

    def watching(self, model: Model, turns: Iterable[Turn]) -> Iterator[Turn]:
        """The same turns. Each notes the files that its plan has opened, when it first reports progress."""

        def watched(turn: Turn) -> Turn:
            note_once = cache(partial(self._note_files, model))

            def progress(stage: str, done: int, total: int) -> None:
                note_once()
                turn.progress(stage, done, total)

            return turn._replace(progress=progress)

        return map(watched, turns)

    def _note_files(self, model: Model) -> None:
        with suppress(OSError):
            weights = [file for file in model.sources().files if file.name.endswith(WEIGHT_SUFFIXES)]
            self._opened = {file: fingerprint([file]) for file in weights} | self._opened

    def _folder_fault(self) -> str | None:
        try:
            with tempfile.TemporaryFile(dir=self._jobs.folder, buffering=0) as file:
                file.write(bytes(4096))
        except OSError as error:
            return f"the server cannot write in its --folder ({brief(error)}); restore that, or free some space"
        return None

    def _model_fault(self) -> str | None:
        with suppress(OSError):
            if all(fingerprint([file]) == then for file, then in self._opened.items()):
                return None
        return "a file of the model has changed or gone since the server opened it; restart the server"
