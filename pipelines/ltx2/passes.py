"""The predictions that guidance combines, and the rows that they share until they differ."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...engine.stream import ResidualStream


class Text(NamedTuple):
    """What the connectors make of a prompt."""

    video: Tensor
    audio: Tensor


@dataclass(frozen=True)
class Pass:
    text: Text
    perturbed: tuple[int, ...] = ()  # the blocks whose self-attention is left out
    isolated: bool = False  # picture and sound do not meet

    def until(self, layer: int) -> Hashable:
        """Passes for which this is equal have had the same rows so far."""
        return id(self.text.video), self.isolated, frozenset(block for block in self.perturbed if block <= layer)


class Branches:
    """Each pass's video and audio stream. Passes hold the same ones for as long as they agree."""

    def __init__(self, passes: Sequence[Pass], start: Callable[[], list[ResidualStream]]) -> None:
        first = {history: start() for history in dict.fromkeys(one.until(-1) for one in passes)}
        self._passes, self.streams = passes, [first[one.until(-1)] for one in passes]

    def at(self, layer: int) -> list[tuple[Pass, list[ResidualStream]]]:
        """What that block must run."""
        distinct: dict[Hashable, tuple[Pass, list[ResidualStream]]] = {}
        for one, streams in zip(self._passes, self.streams, strict=True):
            if one.until(layer) not in distinct:
                distinct[one.until(layer)] = one, [x.copy() for x in streams] if layer in one.perturbed else streams
        self.streams = [distinct[one.until(layer)][1] for one in self._passes]
        return list(distinct.values())

    def rows(self) -> list[Tensor]:
        return [stream.settle() for streams in self.streams for stream in streams]

    def unshared_rows(self) -> list[Tensor]:
        """The same, after giving each pass its own."""
        self.streams = [[stream.copy() for stream in streams] for streams in self.streams]
        return self.rows()
