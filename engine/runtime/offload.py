"""Offloading: blocks that wait in host memory, pinned where possible, and pass through two slots on the device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from ..errors import RunError, brief
from ..measure.record import log
from ..ops.linear import Linear
from .device import Device
from .host import PINNED, pinned_bytes, pinning_budget

PAGE_BYTES = 2**25  # of an offloaded block, that are pinned or pageable together
STAGING_PAGES = 2  # one is filled while the other is sent
SLOTS = 2  # on the device: one block runs while the next arrives
ALIGNMENT = 512  # as torch allocates, so that a library picks the same kernel wherever a weight lies

Linears = tuple[Linear, ...]  # one block's


class HostPages:
    """Buffers in host memory, which are copied back to the device on a CUDA stream of their own.

    Pageable pages go by way of a small pinned buffer. A thread fills it, so the caller can queue kernels meanwhile.
    """

    def __init__(self, device: Device) -> None:
        self._torch_device = device.torch_device
        self._copier = torch.cuda.Stream(device.torch_device) if device.torch_device.type == "cuda" else None
        self._buffers: list[list[Tensor]] = []
        self._room = pinning_budget() - sum(PINNED.values())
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
        free = torch.cuda.current_stream(self._torch_device).record_event()

        def queue() -> torch.cuda.Event:
            copier.wait_event(free)
            self._copy(pages, target)
            return copier.record_event()

        if self._filler is None:
            arrival = queue()
            return lambda: torch.cuda.current_stream(self._torch_device).wait_event(arrival)
        queued = self._filler.submit(queue)
        return lambda: torch.cuda.current_stream(self._torch_device).wait_event(queued.result())

    def copying(self) -> AbstractContextManager[object]:
        """A context in which the CUDA stream of the copies is the current one."""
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
        self._staging[0] = staging, torch.cuda.current_stream(self._torch_device).record_event()
        self._staging.rotate(-1)

    def _page(self, size: int) -> Tensor:
        if (pinned := self._pinned(size)) is not None:
            return pinned
        if self._copier is not None and self._filler is None:
            self._filler = ThreadPoolExecutor(1, "h3gen-copy")
            log.warning(
                "this system pins only %.1f GiB of host memory for us, so the other weights stream more slowly",
                sum(PINNED.values()) / 2**30,
            )
        try:
            return torch.empty(size, dtype=torch.uint8)
        except RuntimeError as error:
            raise RunError(
                f"there is no host memory left to stream weights from ({brief(error)}); "
                "close other programs, or use smaller weights"
            ) from error

    def _pinned(self, size: int) -> Tensor | None:
        """A pinned page, or None past the budget or once the system has refused, as Windows may after 1 to 4 GiB."""
        if self._copier is not None and size <= self._room:
            with suppress(RuntimeError):
                page = pinned_bytes(size, self._copier)
                self._room -= size
                PINNED[self] = PINNED.get(self, 0) + size
                return page
        self._room = 0
        return None


def spread(offloaded: int, count: int) -> list[int]:
    """The numbers of the offloaded blocks: evenly spaced, so that each copy has the most compute to hide behind."""
    return [(k + 1) * count // offloaded - 1 for k in range(offloaded)]


class OffloadedBlocks:
    """A network's `count` blocks, of which `offloaded` wait in host memory.

    Iterating gives each block's linears, ready on the device and valid until the next block is asked for.
    """

    def __init__(self, load: Callable[[int], Linears], count: int, offloaded: int, device: Device) -> None:
        self._device, self._offloaded = device, spread(offloaded, count)
        self._host = HostPages(device)
        device.synchronize()  # an earlier stack's slots may become our buffers
        self._blocks: list[Linears] = []
        for n in range(count):
            self._blocks.append(self._store(load(n), n in self._offloaded))
        largest = max((_block_bytes(self._blocks[n]) for n in self._offloaded), default=0)
        self._slots = [self._lasting(largest) for _ in range(min(SLOTS, offloaded))]
        for turn, n in enumerate(self._offloaded):
            self._blocks[n] = _placed(self._blocks[n], self._slots[turn % SLOTS], copy=False)

    def __iter__(self) -> Iterator[Linears]:
        # Each pass starts from empty slots, so one that was cut short leaves nothing stale.
        arrivals = [self._fetch(turn) for turn in range(len(self._slots))]
        turn = 0
        for n, block in enumerate(self._blocks):
            if n not in self._offloaded:
                yield block
                continue
            arrivals[turn]()
            yield block
            if turn + SLOTS < len(self._offloaded):
                arrivals.append(self._fetch(turn + SLOTS))
            turn += 1

    def _fetch(self, turn: int) -> Callable[[], None]:
        """Queue a block's copy behind all work so far, which ends with its slot's last reader."""
        return self._host.send(turn, self._slots[turn % SLOTS])

    def _store(self, block: Linears, offloaded: bool) -> Linears:
        if not offloaded:
            return _placed(block, self._lasting(_block_bytes(block)), copy=True)
        packed = torch.empty(_block_bytes(block), dtype=torch.uint8, device=self._device.torch_device)
        _placed(block, packed, copy=True)
        self._host.store(packed)
        return tuple(linear.map(lambda x: torch.empty_like(x, device="meta")) for linear in block)

    def _lasting(self, size: int) -> Tensor:
        """A long-lived buffer, from the copy stream's pool. In the compute stream's it would pin a larger segment."""
        with self._host.copying():
            return torch.empty(size, dtype=torch.uint8, device=self._device.torch_device)


def _aligned_bytes(x: Tensor) -> int:
    return x.nbytes + -x.nbytes % ALIGNMENT


def _block_bytes(block: Linears) -> int:
    sizes = []

    def note(x: Tensor) -> Tensor:
        sizes.append(_aligned_bytes(x))
        return x

    for linear in block:
        linear.map(note)
    return sum(sizes)


def _placed(block: Linears, buffer: Tensor, *, copy: bool) -> Linears:
    """The block with its tensors side by side in `buffer`."""
    start = 0

    def place(x: Tensor) -> Tensor:
        nonlocal start
        view = buffer[start : start + x.nbytes].view(x.dtype).view(x.shape)
        start += _aligned_bytes(x)
        return view.copy_(x) if copy else view

    return tuple(linear.map(place) for linear in block)
