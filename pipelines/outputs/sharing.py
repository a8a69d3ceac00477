"""Records and messages as people on other machines may see them: with files' names, but without their folders."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PROMPTS = ("prompt", "negative_prompt", "rewritten_from")
_SENTENCES = ("message", "warnings", "faults")
_START = r"(?<![^\s'\"(\[=])"  # of a word
_FOLDERS = re.compile(rf"{_START}(?:[A-Za-z]:\\|/)(?:[^\s\\/]+[\\/])*(?=[^\s\\/])")


def without_folders(tree: Any, known: Iterable[Path] = ()) -> Any:
    """Shorten the absolute paths in JSON content. Prompts stay as they are.

    A path in one of the `known` folders becomes relative to it, and any other becomes its last name. In a sentence, a
    folder whose name has a space is found only if it is known.
    """
    longest_first = sorted({f"{folder}{os.sep}" for folder in known if folder.name}, key=len, reverse=True)

    def shortened(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: shortened(item, name.rpartition(".")[2]) for name, item in value.items()}
        if isinstance(value, list):
            return [shortened(item, key) for item in value]
        if not isinstance(value, str) or key in PROMPTS or os.sep not in value:
            return value
        for folder in longest_first:
            if folder in value:
                value = re.sub(_START + re.escape(folder), "", value)
        return Path(value).name if key not in _SENTENCES and Path(value).is_absolute() else _FOLDERS.sub("", value)

    return shortened(tree, "message")
