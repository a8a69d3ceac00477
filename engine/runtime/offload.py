"""Offloading: blocks that wait in host memory, pinned where possible, and pass through two slots on the device."""

import math
import platform
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress

import psutil
import torch
from torch import Tensor

from ..errors import RunError, brief
from ..measure.record import log
from ..ops.linear import Linear
from .device import Device
from .torchrun import processes_here

PAGE_BYTES = 2**24  # torch rounds pinned allocations up to powers of two: in one piece, 385 MB would take 537
WINDOWS_SHARE = 0.4  # of all RAM, that we pin there. Windows refuses at about half, and needs some for itself.
STAGING_PAGES = 2  # one is filled while the other is sent

_PINNED: weakref.WeakKeyDictionary["HostPages", int] = weakref.WeakKeyDictionary()  # bytes, by their live holder


def pinning_budget() -> float:
    """The bytes that this process may pin. WSL pins through the Windows driver."""
    on_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    return WINDOWS_SHARE * psutil.virtual_memory().total / processes_here() if on_windows else math.inf


class HostPages:
    """Stores buffers in host memory, and copies them back to the device on a stream of its own.

    Pageable pages go by way of a small pinned buffer. A thread fills it, so the caller can queue kernels meanwhile.
    """

    def __init__(self, device: Device) -> None:
        self._where = device.torch_device
        self._copier = torch.cuda.Stream(device.torch_device) if device.torch_device.type == "cuda" else None
        self._buffers: list[list[Tensor]] = []
        self._room = pinning_budget() - sum(_PINNED.values())
        self._staging: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()  # each with its last copy's event
        self._filler: ThreadPoolExecutor | None = None  # there is one once a page is pageable

    def store(self, buffer: Tensor) -> None:
        """Buffers are numbered from 0, in the order in which they are stored."""
        if not self._buffers:  # first, since the system may refuse all pinning later
            pinned = (self._pinned(PAGE_BYTES) for _ in range(STAGING_PAGES))
            self._staging.extend((page, None) for page in pinned if page is not None)
        self._buffers.append([self._page(len(part)).copy_(part) for part in buffer.split(PAGE_BYTES)])

    def send(self, number: int, target: Tensor) -> Callable[[], None]:
        """Queue a buffer's copy behind all work so far. Calling the result makes later work wait for the copy."""
        pages, copier = self._buffers[number], self._copier
        if copier is None:
            self._copy(pages, target)
            return lambda: None
        free = torch.cuda.current_stream(self._where).record_event()

        def queue() -> torch.cuda.Event:
            copier.wait_event(free)
            self._copy(pages, target)
            return copier.record_event()

        if self._filler is None:
            arrival = queue()
            return lambda: torch.cuda.current_stream(self._where).wait_event(arrival)
        queued = self._filler.submit(queue)
        return lambda: torch.cuda.current_stream(self._where).wait_event(queued.result())

    def copying(self) -> AbstractContextManager[object]:
        """Makes the stream of the copies the current one."""
        return nullcontext() if self._copier is None else torch.cuda.stream(self._copier)

    def _copy(self, pages: Sequence[Tensor], target: Tensor) -> None:
        with self.copying(), torch.inference_mode():  # the target may be from that mode, which threads do not inherit
            for place, page in zip(target.split(PAGE_BYTES), pages, strict=False):
                if self._filler and self._staging and not page.is_pinned():
                    self._copy_staged(page, place[: len(page)])
                else:
                    place[: len(page)].copy_(page, non_blocking=True)

    def _copy_staged(self, page: Tensor, place: Tensor) -> None:
        staging, sent = self._staging[0]
        if sent is not None:
            sent.synchronize()
        place.copy_(staging[: len(page)].copy_(page), non_blocking=True)
        self._staging[0] = staging, torch.cuda.current_stream(self._where).record_event()
        self._staging.rotate(-1)

    def _page(self, size: int) -> Tensor:
        if (pinned := self._pinned(size)) is not None:
            return pinned
        if self._copier is not None and self._filler is None:
            self._filler = ThreadPoolExecutor(1, "h3gen-copy")
            log.warning(
                "this system pins only %.1f GiB of host memory for us, so the other weights stream more slowly",
                sum(_PINNED.values()) / 2**30,
            )
        try:
            return torch.empty(size, dtype=torch.uint8)
        except RuntimeError as error:
            raise RunError(
                f"there is no host memory left to stream weights from ({brief(error)}); "
                "close other programs, or use --precision int8 or a smaller quantised file"
            ) from error

    def _pinned(self, size: int) -> Tensor | None:
        """None past the budget, or once the system has refused: some Windows machines do after 1 to 4 GiB."""
        taken = 1 << (size - 1).bit_length()
        if self._copier is not None and taken <= self._room:
            with suppress(RuntimeError):
                page = torch.empty(size, dtype=torch.uint8, pin_memory=True)
                self._room -= taken
                _PINNED[self] = _PINNED.get(self, 0) + taken
                return page
        self._room = 0
        return None


Linears = tuple[Linear, ...]  # one layer's

SLOTS = 2
ALIGNMENT = 512  # as torch allocates, so that a library picks the same kernel wherever a weight lies


def spread(offloaded: int, count: int) -> list[int]:
    """Which layers stream. They are evenly spaced, so that each copy has the most compute to hide behind."""
    return [(k + 1) * count // offloaded - 1 for k in range(offloaded)]


class OffloadedBlocks:
    """Iterating gives each layer's linears, ready on the device and valid until the next layer is asked for."""

    def __init__(self, load: Callable[[int], Linears], count: int, offloaded: int, device: Device) -> None:
        self._device, self._streamed = device, spread(offloaded, count)
        self._host = HostPages(device)
        device.synchronize()  # an earlier stack's slots may become our buffers
        self._layers: list[Linears] = []
        for n in range(count):
            self._layers.append(self._store(load(n), n in self._streamed))
        largest = max((_size(self._layers[n]) for n in self._streamed), default=0)
        self._slots = [self._lasting(largest) for _ in range(min(SLOTS, offloaded))]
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
        packed = torch.empty(_size(layer), dtype=torch.uint8, device=self._device.torch_device)
        _placed(layer, packed, copy=True)
        self._host.store(packed)
        return tuple(linear.map(lambda x: torch.empty_like(x, device="meta")) for linear in layer)

    def _lasting(self, size: int) -> Tensor:
        """Torch pools memory by stream. From the compute stream's pool, this would pin down a larger cached piece."""
        with self._host.copying():
            return torch.empty(size, dtype=torch.uint8, device=self._device.torch_device)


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
