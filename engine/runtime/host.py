"""The host's memory: how much there is, and pinning it for copies to a GPU."""

import math
import mmap
import platform
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from .torchrun import processes_here

WINDOWS_SHARE = 0.4  # of all RAM, that we pin there. Windows refuses at about half, and needs some for itself.
PORTABLE = 1  # CUDA's flag for memory that counts as pinned on every device
_GROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"  # a container's

PINNED: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # bytes, by their live holder


def host_total() -> int:
    """The host's memory, or a container's limit, which psutil does not see."""
    limits = [psutil.virtual_memory().total]
    for file in _GROUP_LIMITS:
        with suppress(OSError, ValueError):  # there is none, or it is "max"
            limits.append(int(Path(file).read_text()))
    return min(limits)


def pinning_budget() -> float:
    """The bytes that this process may pin. WSL pins through the Windows driver."""
    on_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    return WINDOWS_SHARE * psutil.virtual_memory().total / processes_here() if on_windows else math.inf


def pinned_bytes(size: int, copier: torch.cuda.Stream) -> Tensor:
    """Pinned host memory for copies on `copier`, which goes back to the system when it is dropped.

    torch's own is touched by one thread, which takes several times as long. A refusal raises a RuntimeError.
    """
    try:
        memory = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)  # so that no page is shared with another's
    except MemoryError as error:
        raise RuntimeError(error) from error
    pages = memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]  # cut here, since `is_pinned` tests a storage's start
    out = torch.from_numpy(pages).zero_()
    runtime, address = torch.cuda.cudart(), out.data_ptr()
    with torch.cuda.device(copier.device):  # or the call would make a context on this thread's own GPU
        if int(runtime.cudaHostRegister(address, size, PORTABLE)):
            with suppress(RuntimeError):  # the next launch would report this error as its own
                torch.ones(1, device=copier.device)
            raise RuntimeError("the system pins no more host memory")

    def unpin(held: object) -> None:
        """NumPy may release a view's memory before it calls back, unless that is `held` here."""
        with torch.cuda.device(copier.device):
            copier.synchronize()
            runtime.cudaHostUnregister(address)

    weakref.finalize(pages, unpin, memory).atexit = False
    return out


class PinnedTensor:
    """A copy of a GPU's tensor in pinned memory, for the current stream. A refusal raises a RuntimeError."""

    def __init__(self, x: Tensor) -> None:
        if x.is_cuda and x.nbytes:
            self._copy = pinned_bytes(x.nbytes, torch.cuda.current_stream(x.device)).view(x.dtype).view(x.shape)
        else:
            self._copy = torch.empty_like(x)
        self._copy.copy_(x)
        PINNED[self] = x.nbytes

    def sent(self, device: torch.device) -> Tensor:
        """A new tensor on the device, whose copy is queued on the current stream."""
        return self._copy.to(device, non_blocking=True, copy=True)
