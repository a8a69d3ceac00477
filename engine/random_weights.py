"""Seeded random weights of any size, drawn when they are read."""

import math
import re
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from .checkpoint import Checkpoint, Shapes


class RandomWeights(Checkpoint):
    """Matrices keep unit variance, gains lie near 1, and no vector is zero, so every layer affects the result."""

    def __init__(
        self,
        name: str,
        shapes: Shapes,
        dtype: torch.dtype,
        *,
        portable: bool = False,
        spreads: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        """`portable` weights are drawn on the CPU, and so equal on every device; others where they are needed.

        `spreads` gives another mean and deviation to the tensors whose names match a pattern.
        """
        self.name, self.shapes = name, shapes
        self.identity = f"{name} {torch.__version__} {sorted(shapes.items())}"
        self._dtype, self._portable, self._spreads = dtype, portable, spreads or {}

    def read(self, key: str, where: torch.device) -> Tensor:
        shape, origin = self.shapes[key], torch.device("cpu") if self._portable else where
        if stated := [spread for pattern, spread in self._spreads.items() if re.search(pattern, key)]:
            mean, deviation = stated[0]
        elif len(shape) == 1 or math.prod(shape[1:]) == 1:
            mean, deviation = 1.0 if "weight" in key else 0.3 if "scale" in key else 0.0, 0.1
        else:
            mean, deviation = 0.0, math.prod(shape[1:]) ** -0.5
        generator = torch.Generator(origin).manual_seed(zlib.crc32(key.encode()))
        return (
            torch.empty(shape, dtype=self._dtype, device=origin).normal_(mean, deviation, generator=generator).to(where)
        )
