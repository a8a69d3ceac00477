"""A stack of layers that need not fit on the device: some stay there, and the rest pass through two slots."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .device import Device
from .host_pages import HostPages
from .linear import Linear

Linears = tuple[Linear, ...]  # one layer's

SLOTS = 2
ALIGNMENT = 512  # as torch allocates, so that a library picks the same kernel wherever a weight lies


def spread(streamed: int, count: int) -> list[int]:
    """Which layers stream. They are evenly spaced, so that each copy has the most compute to hide behind."""
    return [(k + 1) * count // streamed - 1 for k in range(streamed)]


class OffloadedBlocks:
    """Iterating gives each layer's linears, ready on the device and valid until the next layer is asked for."""

    def __init__(self, load: Callable[[int], Linears], count: int, streamed: int, device: Device) -> None:
        self._device, self._streamed = device, spread(streamed, count)
        self._host = HostPages(device)
        device.synchronize()  # an earlier stack's slots may become our buffers
        self._layers: list[Linears] = []
        for n in range(count):
            self._layers.append(self._store(load(n), n in self._streamed))
        largest = max((_size(self._layers[n]) for n in self._streamed), default=0)
        self._slots = [self._lasting(largest) for _ in range(min(SLOTS, streamed))]
        for turn, n in enumerate(self._streamed):
            self._layers[n] = _placed(self._layers[n], self._slots[turn % SLOTS], copy=False)

    def __iter__(self) -> Iterator[Linears]:
        # Each pass starts from empty slots, so one that was cut short leaves nothing stale.
        arrivals = [self._fetch(turn) for turn in range(len(self._slots))]
        turn = 0
        for n, layer in enumerate(self._layers):
            if n not in self._streamed:
                yield layer
                continue
            arrivals[turn]()
            yield layer
            if turn + SLOTS < len(self._streamed):
                arrivals.append(self._fetch(turn + SLOTS))
            turn += 1

    def _fetch(self, turn: int) -> Callable[[], None]:
        """Queue a layer's copy behind all work so far, which ends with its slot's last reader."""
        return self._host.send(turn, self._slots[turn % SLOTS])

    def _store(self, layer: Linears, streams: bool) -> Linears:
        if not streams:
            return _placed(layer, self._lasting(_size(layer)), copy=True)
        packed = torch.empty(_size(layer), dtype=torch.uint8, device=self._device.where)
        _placed(layer, packed, copy=True)
        self._host.store(packed)
        return tuple(linear.map(lambda x: torch.empty_like(x, device="meta")) for linear in layer)

    def _lasting(self, size: int) -> Tensor:
        """Torch pools memory by stream. From the compute stream's pool, this would pin down a larger cached piece."""
        with self._host.copying():
            return torch.empty(size, dtype=torch.uint8, device=self._device.where)


def _room(x: Tensor) -> int:
    return x.nbytes + -x.nbytes % ALIGNMENT


def _size(layer: Linears) -> int:
    sizes = []

    def note(x: Tensor) -> Tensor:
        sizes.append(_room(x))
        return x

    for linear in layer:
        linear.map(note)
    return sum(sizes)


def _placed(layer: Linears, buffer: Tensor, *, copy: bool) -> Linears:
    """The layer with its tensors side by side in `buffer`."""
    start = 0

    def place(x: Tensor) -> Tensor:
        nonlocal start
        view = buffer[start : start + x.nbytes].view(x.dtype).view(x.shape)
        start += _room(x)
        return view.copy_(x) if copy else view

    return tuple(linear.map(place) for linear in layer)
