"""What no weight file states: a model's usual clip and its trained range. `h3gen.json` may override them."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ..engine.errors import InputError, brief
from .request import MAX_FRAMES, MAX_SIDE, MAX_STEPS, parse_size

_LIMITS = {
    "size": (1, MAX_SIDE),
    "frames": (1, MAX_FRAMES),
    "steps": (1, MAX_STEPS),
    "trained_frames": (0, math.inf),
    "trained_pixels": (0, math.inf),
    "reference_edge": (32, MAX_SIDE),
    "text_length": (1, 8192),
}


@dataclass(frozen=True, kw_only=True)
class Defaults:
    size: tuple[int, int]
    frames: int
    steps: int
    trained_frames: tuple[int, int]  # least and most
    trained_pixels: tuple[int, int]  # of one frame
    reference_edge: int = 2048  # the short side that a reference image is scaled to
    text_length: int = 1024  # the tokens that LTX-2's connectors give
    notice: str = ""  # shown on every run
    vocabulary: tuple[str, ...] = ()  # for a model that knows only a few words

    def vocabulary_notices(self, prompt: str) -> list[str]:
        words = re.findall(r"\w+", prompt.lower()) or [prompt.strip()]
        if self.vocabulary and (unknown := [word for word in words if word not in self.vocabulary]):
            return [f"this model does not know {unknown[0][:40]!r}; its only words are {', '.join(self.vocabulary)}"]
        return []

    def overridden_by(self, path: Path) -> "Defaults":
        """Apply an `h3gen.json`. People write that file by hand, so each message names the mistake."""
        try:
            stated = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
            if not isinstance(stated, dict):
                raise ValueError('it must hold one object, such as {"steps": 8}')
            known = [field.name for field in fields(self)]
            if unknown := sorted(stated.keys() - known):
                raise ValueError(f"unknown key {unknown[0][:80]!r}; use {', '.join(known)}")
            return replace(self, **{key: _converted(key, value) for key, value in stated.items() if value is not None})
        except OSError as error:
            raise InputError(f"cannot read {path} ({brief(error)}); check its permissions") from error
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except json.JSONDecodeError as error:
            raise InputError(
                f"correct {path} at line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}; "
                "JSON has straight double quotes, no comments, and no comma after a last item"
            ) from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"correct {path}: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key[:80]!r} is given twice; give it once")
    return dict(pairs)


def _converted(key: str, value: Any) -> Any:
    if key == "notice":
        return str(value or "")
    if key == "vocabulary":
        if not isinstance(value, list):
            raise ValueError("vocabulary must be a list of words")
        return tuple(str(word).lower() for word in value)
    if key == "size":
        if isinstance(value, str):
            with suppress(InputError):
                value = parse_size(value)
        return _pair(key, value, '"WIDTHxHEIGHT", such as "1344x768"')
    if key.startswith("trained_"):
        least, most = _pair(key, value, "[least, most]")
        if least > most:
            raise ValueError(f"{key} must be [least, most], in that order")
        return least, most
    return _whole(key, value)


def _pair(key: str, value: Any, form: str) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"{key} must be {form}, not {json.dumps(value)[:80]}")
    return _whole(key, value[0]), _whole(key, value[1])


def _whole(key: str, value: Any) -> int:
    """Take 8, 8.0 or "8"."""
    least, most = _LIMITS[key]
    with suppress(ValueError):
        if (number := float(str(value))).is_integer() and least <= number <= most:
            return int(number)
    span = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
    raise ValueError(f"{key} takes whole numbers {span}, not {json.dumps(value)[:80]}")
