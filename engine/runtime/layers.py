"""Layers that run once a request, such as a text encoder's: read in turn, and kept in memory that is to spare."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.formats import Held, Packed, as_packed
from .device import Device
from .host import PinnedTensor

Layer = dict[str, Held]  # its weights by name, quantised if its file is
PINNED_AHEAD = 3  # layers that may be on their way at once, since a copy takes longer than a short prompt's layer


class Room(NamedTuple):
    """The bytes that kept layers may take in all."""

    device: float = 0
    host: float = 0
    passing: float = 0  # on the device during this phase: what they leave of it can hold layers that arrive early


@dataclass
class _Kept:
    """A layer that has been read, and where it stays, if anywhere. It is never changed, since a pass may hold it."""

    size: int
    on_device: Layer | None = None
    on_host: dict[str, Any] | None = None  # a layer with `PinnedTensor`s for tensors


class LayerStore:
    """Brings layers to the device in turn: from where they were kept, or else from their files.

    Every layer is allocated and filled on a CUDA stream of its own, so that it arrives while the one before it runs,
    and so that a kept one pins no segment of the compute stream's pool.
    A layer is kept only when it is read a second time, so a program with one prompt gives up no memory.
    """

    def __init__(self, device: Device, room: Callable[[], Room] = Room) -> None:
        self._device, self._room = device, room
        self._identities: dict[str, Hashable] = {}  # of each stack's weights
        self._kept: dict[tuple[str, int], _Kept] = {}
        self._lock = threading.RLock()  # another pipeline's thread may take the room back
        self._filling = Room()  # what the pass under way may keep
        self._pins = True  # until the system refuses
        self.bytes_read = 0  # from files, so far

    @property
    def device_bytes(self) -> int:
        with self._lock:
            return sum(kept.size for kept in self._kept.values() if kept.on_device)

    @property
    def host_bytes(self) -> int:
        with self._lock:
            return sum(kept.size for kept in self._kept.values() if kept.on_host)

    def layers(self, stack: str, identity: Hashable, count: int, read: Callable[[int], Layer]) -> Iterator[Layer]:
        """A stack's layers on the device, each valid until the next is asked for. With no `identity`, none is kept."""
        with self._lock:
            if self._identities.setdefault(stack, identity) != identity:
                self._kept = {key: kept for key, kept in self._kept.items() if key[0] != stack}
                self._identities[stack] = identity
            room = self._room()
            self._filling = Room() if identity is None else room
        early: dict[int, tuple[Layer, Any]] = {}  # the layers that are on their way, with their arrivals' events
        try:
            for n in range(count):
                earlier_work = self._mark()
                layer, arrival = early.pop(n) if n in early else self._fetch((stack, n), read, earlier_work)
                if arrival:
                    torch.cuda.current_stream(self._device.torch_device).wait_event(arrival)
                yield layer
                for m in range(n + 1, count):
                    kept = self._kept.get((stack, m), _Kept(0))
                    if m in early or kept.on_device:
                        continue
                    fits = self.device_bytes + (1 + len(early)) * _size(layer) <= room.passing
                    if not fits or len(early) >= (PINNED_AHEAD if kept.on_host else 1):
                        break
                    early[m] = self._fetch((stack, m), read, earlier_work)
                layer.clear()
        finally:
            self._device.synchronize()  # nothing reads a layer now, so its memory may go to anything

    def shrink(self, room: Room) -> None:
        """Drop the layers that were kept last until the rest fit. The next pass reads those again."""
        with self._lock:
            self._filling = Room(*map(min, self._filling, room))
            on_device, on_host = self.device_bytes, self.host_bytes
            before = on_device
            for key in reversed(self._kept):
                if on_device > room.device and self._kept[key].on_device:
                    self._kept[key] = replace(self._kept[key], on_device=None)
                    on_device -= self._kept[key].size
                if on_host > room.host and self._kept[key].on_host:
                    self._kept[key] = replace(self._kept[key], on_host=None)
                    on_host -= self._kept[key].size
        if on_device < before:
            torch.cuda.empty_cache()

    def _fetch(self, key: tuple[str, int], read: Callable[[int], Layer], after: Any) -> tuple[Layer, Any]:
        """A layer and the event of its arrival. It may take the memory of one that the work up to `after` reads."""
        kept = self._kept.get(key, _Kept(0))
        if kept.on_device:
            return dict(kept.on_device), None
        with self._copying(after):
            if kept.on_host:
                layer = _mapped(kept.on_host, lambda x: x.sent(self._device.torch_device))
            else:
                layer = read(key[1])
                self.bytes_read += _size(layer)
            self._keep(key, layer)
            return layer, self._mark()

    def _keep(self, key: tuple[str, int], layer: Layer) -> None:
        with self._lock:
            room, kept = self._filling, self._kept.get(key)
            if kept is None:
                self._kept[key] = _Kept(_size(layer))
            elif self.device_bytes + kept.size <= room.device:
                self._kept[key] = replace(kept, on_device=dict(layer))
            elif self._pins and not kept.on_host and self.host_bytes + kept.size <= room.host:
                try:
                    self._kept[key] = replace(kept, on_host=_mapped(layer, PinnedTensor))
                except RuntimeError:  # the system pins little, and offloaded blocks need that at every step
                    self._pins = False
                    self.shrink(Room(device=math.inf))

    def _copying(self, after: Any) -> AbstractContextManager[object]:
        if after is None:
            return nullcontext()
        self._copier.wait_event(after)
        return torch.cuda.stream(self._copier)

    def _mark(self) -> Any:
        """An event behind all work so far on the current CUDA stream, or None on a CPU."""
        device = self._device.torch_device
        return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    @cached_property
    def _copier(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device.torch_device)


def _size(layer: Layer) -> int:
    return sum(x.nbytes for weight in layer.values() for x in as_packed(weight).tensors)


def _mapped(layer: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    def mapped(weight: Any) -> Any:
        if isinstance(weight, Tensor | PinnedTensor):
            return change(weight)
        packed: Packed = as_packed(weight)
        return replace(packed, tensors=tuple(map(change, packed.tensors)))

    return {name: mapped(weight) for name, weight in layer.items()}
