"""The processes that share one clip under torchrun. torch.distributed is touched only once they have joined."""

import atexit
import math
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor

from ..errors import InputError, RunError, brief
from .torchrun import place

PATIENCE = timedelta(days=7)  # a rank may wait out another's download or jobs; torchrun ends them all if one fails
T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that share a clip. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    joined: bool = False

    def counts(self, total: int) -> list[int]:
        """Each rank's share of `total` tokens. The first ranks take what is left over."""
        return [total // self.size + (rank < total % self.size) for rank in range(self.size)]

    def span(self, total: int) -> slice:
        """Where this rank's share lies among `total` tokens."""
        counts = self.counts(total)
        return slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))

    def require_tokens(self, tokens: int) -> None:
        if tokens < self.size:
            raise InputError(f"{self.size} processes cannot share {tokens} rows; start fewer, or raise --size")

    def share(self, x: Tensor) -> Tensor:
        """This rank's tokens of the sequence `x`."""
        self.require_tokens(len(x))
        return x[self.span(len(x))].clone() if self.joined else x

    def gather(self, x: Tensor, total: int) -> Tensor:
        """The whole sequence of `total` tokens, on every rank, from each rank's share `x`."""
        if not self.joined:
            return x
        received = [count * math.prod(x.shape[1:]) for count in self.counts(total)]
        whole = self.exchange(x.flatten().repeat(self.size), [x.numel()] * self.size, received)
        return whole.view(total, *x.shape[1:])

    def exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all: send a run of a flat tensor to each rank, and join the runs that arrive."""
        arrived = values.new_empty(sum(received))
        torch.distributed.all_to_all_single(arrived, values, received, sent)
        return arrived

    def total(self, x: Tensor) -> Tensor:
        """The sum over ranks, in place."""
        if self.joined:
            torch.distributed.all_reduce(x)
        return x

    def agree(self, value: T) -> T:
        """The first rank's `value`. It must be a plain one that h3gen made itself, since torch pickles it."""
        box = [value]
        if self.joined:
            torch.distributed.broadcast_object_list(box)
        return box[0]


def join(device: torch.device) -> Ranks:
    """Join the program's own process group if it has one, else the one that torchrun describes."""
    distributed = torch.distributed
    if not distributed.is_available():
        raise InputError(f"torch {torch.__version__} was built without torch.distributed; run h3gen without torchrun")
    if not distributed.is_initialized():
        if place() is None:
            raise InputError("several processes share a clip only under torchrun; start the program with it")
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                distributed.init_process_group("nccl", device_id=device, timeout=PATIENCE)
            else:
                distributed.init_process_group("gloo", timeout=PATIENCE)
        except RuntimeError as error:
            raise RunError(
                f"the processes cannot join ({brief(error)}); GPUs need NCCL, and a --device each, as auto gives"
            ) from error
        atexit.register(_leave)
    return Ranks(distributed.get_rank(), distributed.get_world_size(), joined=True)


def desert() -> None:
    """After a failure, exit without leaving the group. NCCL would wait for ranks that are waiting for this one."""
    atexit.unregister(_leave)


def _leave() -> None:
    if torch.distributed.is_initialized() and not hasattr(sys, "last_value"):  # an uncaught error deserts too
        torch.distributed.destroy_process_group()


def summed(counts: list[int]) -> list[int]:
    """Each count's sum over torchrun's processes, for those that share nothing else."""
    return join(torch.device("cpu")).total(torch.tensor(counts)).tolist()
