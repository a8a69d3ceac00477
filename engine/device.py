"""Facts about the device a run uses. Everything that depends on hardware is selected from these."""

import functools
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import psutil
import torch

from .errors import InputError, brief
from .ranks import Ranks
from .torchrun import place

ALONE = Ranks()


@dataclass(frozen=True)
class Device:
    where: torch.device
    name: str
    arch: str  # "cpu", NVIDIA's "sm_90" or AMD's "gfx1100"
    memory: int  # bytes
    processors: int = 1
    kernels: bool = False  # our Triton kernels run here; otherwise their torch twins do
    kernel_fault: str | None = None  # why a GPU has no kernels
    ranks: Ranks = ALONE  # the processes, each with a device of its own, that share a clip with this one

    @property
    def is_gpu(self) -> bool:
        return self.arch != "cpu"

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, and 0 for every other device."""
        return int(self.arch.removeprefix("sm_")) if self.arch.startswith("sm_") else 0

    @property
    def has_bf16(self) -> bool:
        return self.is_gpu and not 0 < self.capability < 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_mxfp8(self) -> bool:
        return self.capability >= 100

    def current(self) -> AbstractContextManager[object]:
        """Make this the device that kernels launch on."""
        return torch.cuda.device(self.where) if self.where.type == "cuda" else nullcontext()

    def synchronize(self) -> None:
        if self.where.type == "cuda":
            torch.cuda.synchronize(self.where)


def find_device(name: str | torch.device = "auto") -> Device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. ROCm GPUs are `cuda` too, as they are in torch.

    Under torchrun, a GPU with no number is this process's own.
    """
    name = str(name).lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return Device(torch.device("cpu"), "CPU", "cpu", psutil.virtual_memory().total)
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", name)
    if not match:
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    own = place()
    index, count = int(match[1] or (own.gpu if own else 0)), torch.cuda.device_count()
    if not match[1] and index >= count > 0:
        raise InputError(f"torchrun started more processes than there are GPUs; pass it --nproc-per-node {count}")
    if index >= count:
        raise InputError(
            f"device {name!r} is not available: torch {torch.__version__} sees {count} GPUs; "
            "use --device auto, or install a torch build for your GPU"
        )
    return _gpu(index)


@functools.cache
def _gpu(index: int) -> Device:
    facts = torch.cuda.get_device_properties(index)
    arch = facts.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
    device = Device(torch.device("cuda", index), facts.name, arch, facts.total_memory, facts.multi_processor_count)
    if not device.has_bf16:
        return replace(device, kernel_fault=f"they need sm_80 or newer, and this is {arch}")
    try:
        from .kernels.rows import self_test

        self_test(device.where)
    except Exception as error:  # a missing Triton, C compiler or Python.h each raise their own kind
        return replace(device, kernel_fault=brief(error))
    return replace(device, kernels=True)
