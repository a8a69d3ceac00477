"""Memory that several configurations share, with a count of whose bytes are whose."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from .device import Device
from .memory import Footprint, Kept, Memory


class SharedMemory(Memory):
    """What is kept but was not asked for in this turn is foreign. A stage's peak, less that, is its own."""

    def __init__(self, device: Device, max_vram: float | None = None) -> None:
        super().__init__(device, max_vram)
        self.held: dict[Hashable, int] = {}  # measured bytes
        self.built: dict[Hashable, float] = {}  # what the last turn had to load, and the seconds that took
        self._own: list[Hashable] = []

    @contextmanager
    def turn(self) -> Iterator[list[Hashable]]:
        """Gives the names asked for. Whatever else stays allocated, such as a graph's output, is the last one's."""
        own = self._own = []
        self.built = {}
        before = self._unowned()
        yield own
        if own and own[-1] in self.held:
            self.held[own[-1]] += self._unowned() - before

    def foreign_bytes(self) -> int:
        return sum(size for name, size in self.held.items() if name not in self._own)

    def keep(self, name: Hashable, footprint: Footprint, build: Callable[[], Kept]) -> Kept:
        def measured() -> Kept:
            before, start = self._allocated(), time.perf_counter()
            thing = build()
            self.held[name], self.built[name] = self._allocated() - before, time.perf_counter() - start
            return thing

        self._own.append(name)
        return super().keep(name, footprint, measured)

    def drop(self, name: Hashable) -> None:
        super().drop(name)
        if self.held.pop(name, 0) and name not in self._own and self._device.where.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device.where)  # the peak so far has those bytes in it

    def _unowned(self) -> int:
        return self._allocated() - sum(self.held.values())

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self._device.where) if self._device.where.type == "cuda" else 0
