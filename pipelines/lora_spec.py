"""How a request names a LoRA: FILE[:STRENGTH][:stacked|interleaved]. Imports no torch."""

import os
from pathlib import Path
from typing import NamedTuple

from ..engine.errors import InputError
from ..engine.files import PathLike, user_path

LORA_SYNTAX = "FILE[:STRENGTH][:stacked|interleaved]"
QKV_ORDERS = "stacked", "interleaved"
MAX_STRENGTH = 1000


class LoraSpec(NamedTuple):
    path: Path
    strength: float = 1.0
    qkv_layout: str | None = None  # the order of the rows of a fused q, k and v, if the user states it

    def __str__(self) -> str:
        """The text that `parse_lora` reads as this LoRA."""
        return ":".join(str(part) for part in self if part is not None)


def parse_lora(spec: PathLike) -> LoraSpec:
    """The LoRA that a `--lora` names. A colon is part of the path if a file has that name, or no setting follows."""
    text = name = os.fspath(spec)
    strength: float | None = None
    order: str | None = None
    while ":" in name and not user_path(name).exists():
        before, _, tail = name.rpartition(":")
        if order is None and tail.lower() in QKV_ORDERS:
            order = tail.lower()
        elif strength is None and (number := _number(tail)) is not None:
            strength = number
        elif not before or user_path(before).is_file():
            raise InputError(f"cannot use {tail!r} in --lora {text}; write {LORA_SYNTAX}")
        else:
            break
        name = before
    if not name:  # as an unset shell variable leaves it, and it would mean this folder's file
        raise InputError("a LoRA's name is empty; give its file, or leave the flag out")
    if strength is not None and not abs(strength) <= MAX_STRENGTH:
        raise InputError(f"the strength of --lora {text} must be a number from -{MAX_STRENGTH} to {MAX_STRENGTH}")
    return LoraSpec(user_path(name), 1.0 if strength is None else strength, order)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
