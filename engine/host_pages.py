"""Weights that wait in host memory: pinned as far as the system allows, and pageable beyond that."""

import math
import platform
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress

import psutil
import torch
from torch import Tensor

from .device import Device
from .errors import RunError, brief
from .record import log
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
        self._where = device.where
        self._copier = torch.cuda.Stream(device.where) if device.where.type == "cuda" else None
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
