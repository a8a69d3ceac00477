"""The one owner of CUDA Graphs."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from .device import Device

Output = TypeVar("Output")
Output_co = TypeVar("Output_co", covariant=True)
NO_CAPTURE = threading.Lock()  # another thread holds it to use the device: a wait for the device would void a capture


class Program(Protocol[Output_co]):
    def __call__(self, x: Tensor, rehearsal: bool) -> Output_co:
        """A rehearsal may be cut short, but must use each kernel once: nothing can compile during a capture."""


@dataclass
class _Entry(Generic[Output]):
    program: Program[Output]  # keeps alive the tables that the graph reads
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Output
    counts: list[Counter[str]]


class GraphCache(Generic[Output]):
    """A graph for each of a few input shapes. Off a GPU, programs just run.

    The graphs share a memory pool and a capture stream. Destroying one frees that stream's cuBLAS workspace under the
    others, so the stream is this cache's own, and a full cache is emptied as a whole.
    """

    def __init__(self, device: Device, counters: Sequence[Counter[str]], *, enabled: bool = True, limit: int = 4):
        """A replay adds to `counters` what the captured call added."""
        self.enabled = enabled and device.where.type == "cuda"
        self.events: Counter[str] = Counter()
        self._counters, self._limit = counters, limit
        self._entries: dict[torch.Size, _Entry[Output]] = {}
        self._stream = torch.cuda.Stream(device.where) if self.enabled else None

    def run(self, x: Tensor, build: Callable[[], Program[Output]]) -> Output:
        """`build()(x)`. The output is valid until the next `run`, so copy what must outlive that."""
        if not self.enabled:
            return build()(x, False)
        if x.shape not in self._entries:
            if len(self._entries) == self._limit:
                self._entries.clear()
            self._entries[x.shape] = self._capture(build(), x.clone())
        entry = self._entries[x.shape]
        entry.input.copy_(x)
        entry.graph.replay()
        self.events["replayed"] += 1
        for counter, counts in zip(self._counters, entry.counts, strict=True):
            counter.update(counts)
        return entry.output

    def _capture(self, program: Program[Output], x: Tensor) -> _Entry[Output]:
        before = [counter.copy() for counter in self._counters]
        program(x, True)
        for counter in self._counters:
            counter.clear()
        graph = torch.cuda.CUDAGraph()
        pool: Any = next((entry.graph.pool() for entry in self._entries.values()), None)
        with NO_CAPTURE, torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            output = program(x, False)
        counts = [counter.copy() for counter in self._counters]
        for counter, earlier in zip(self._counters, before, strict=True):
            counter.clear()
            counter.update(earlier)
        self.events["captured"] += 1
        return _Entry(program, graph, x, output, counts)
