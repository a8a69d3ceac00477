"""The one owner of CUDA Graphs."""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from .device import Device

Output = TypeVar("Output")
Output_co = TypeVar("Output_co", covariant=True)
NO_CAPTURE = threading.Lock()  # another thread holds it to use the device: a wait for the device would void a capture


class Program(Protocol[Output_co]):
    """What a graph captures."""

    def __call__(self, x: Tensor, rehearsal: bool) -> Output_co:
        """A rehearsal may be cut short, but must use each kernel once: nothing can compile during a capture."""


Stages = Callable[[Tensor, bool], Iterator[Output]]  # a program with several outputs; a rehearsal gives as many


@dataclass
class _Entry(Generic[Output]):
    program: Stages[Output]  # keeps alive the tables that the graphs read
    input: Tensor
    graphs: list[tuple[torch.cuda.CUDAGraph, Output]]
    counts: list[Counter[str]]


class GraphCache(Generic[Output]):
    """A graph for each of a few input shapes. Off a GPU, programs just run.

    The graphs share a memory pool and a capture stream. Destroying one frees that stream's cuBLAS workspace under the
    others, so the stream is this cache's own, and a full cache is emptied as a whole. A program must not refer to the
    cache's owner: the cycle would keep the graphs' memory until the collector ran.
    """

    def __init__(self, device: Device, counters: Sequence[Counter[str]], *, enabled: bool = True, limit: int = 4):
        """A replay adds to `counters` what the captured call added."""
        self.enabled = enabled and device.torch_device.type == "cuda"
        self.events: Counter[str] = Counter()
        self._counters, self._limit = counters, limit
        self._entries: dict[torch.Size, _Entry[Output]] = {}
        self._stream = torch.cuda.Stream(device.torch_device) if self.enabled else None

    def run(self, x: Tensor, build: Callable[[], Program[Output]]) -> Output:
        """The output of the program `build()` for `x`. It is valid until the next `run`, so copy what must last."""

        def staged() -> Stages[Output]:
            program = build()
            return lambda y, rehearsal: map(program, [y], [rehearsal])

        return next(self.stream(x, staged))

    def stream(self, x: Tensor, build: Callable[[], Stages[Output]]) -> Iterator[Output]:
        """A program's outputs, with a graph for each, so that the caller can act on one before the next is queued."""
        if not self.enabled:
            yield from build()(x, False)
            return
        if x.shape not in self._entries:
            if len(self._entries) == self._limit:
                self._entries.clear()
            self._entries[x.shape] = self._capture(build(), x.clone())
        entry = self._entries[x.shape]
        entry.input.copy_(x)
        self.events["replayed"] += 1
        for counter, counts in zip(self._counters, entry.counts, strict=True):
            counter.update(counts)
        for graph, output in entry.graphs:
            graph.replay()
            yield output

    def _capture(self, program: Stages[Output], x: Tensor) -> _Entry[Output]:
        before = [counter.copy() for counter in self._counters]
        graphs = [torch.cuda.CUDAGraph() for _ in program(x, True)]
        for counter in self._counters:
            counter.clear()
        pool: Any = next((entry.graphs[0][0].pool() for entry in self._entries.values()), None)
        outputs, captured = program(x, False), []
        for graph in graphs:
            capture = torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local")
            with NO_CAPTURE, _collector_paused(), capture:
                captured.append((graph, next(outputs)))
            pool = graph.pool()
        counts = [counter.copy() for counter in self._counters]
        for counter, earlier in zip(self._counters, before, strict=True):
            counter.clear()
            counter.update(earlier)
        self.events["captured"] += 1
        return _Entry(program, x, captured, counts)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The collector may find anyone's old graph, and destroying one on the capturing thread voids the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
