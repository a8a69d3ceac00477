"""The device's memory: what a run may use, how much of a model is offloaded to fit, and what is kept between uses."""

import gc
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from ..errors import InputError
from ..ops.precision import LinearScheme
from .device import Device, why_no_gpu
from .host import host_total, pinning_budget
from .layers import LayerStore, Room
from .offload import SLOTS, spread
from .torchrun import processes_here

GIB = 2**30
CONTEXT_BYTES = GIB  # what a process holds on a GPU outside torch's allocator: the context, and kernels' code
SMALL_BYTES = GIB // 4  # inside it, and in no footprint: small layers, tables and libraries' workspaces
HEADROOM = 1.5  # the allocator reserves more than is in use, and is slow if it must keep freeing its cache
LEAST_HEADROOM = 1.3
HOST_SHARE = 0.9  # of the available host memory, that weights may take
DESKTOP_BYTES = 2 * GIB  # left free on an AMD GPU, whose driver counts what other programs hold as free

# What a text encoder's kept layers leave free. They give way only once half of it is gone, so as not to come and go.
SPARED_SHARE = 0.04  # of the device's budget, beside every footprint's headroom
SPARED_HOST_BYTES = 12 * GIB
KEPT_HOST_SHARE = 0.5  # of all host memory, which they share with offloaded blocks

_MEMORIES: "weakref.WeakSet[Memory]" = weakref.WeakSet()
_CAPS: dict[torch.device, list[float]] = {}  # the program's own share of each GPU, then those of the runs under way
_CAPS_LOCK = threading.Lock()

Kept = TypeVar("Kept")


class DoesNotFit(InputError):
    """A phase of a request needs more memory than there is."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The bytes that one phase of a request, such as denoising, takes on the device."""

    working: int  # activations and other temporaries, at their peak
    fixed: int = 0  # weights that cannot be offloaded
    layers: tuple[int, ...] = ()  # the weights of each layer that can
    offloaded: int = 0  # how many of those layers are
    graphs: bool = False  # CUDA Graphs hold on to the working memory between runs
    beside: int = 0  # the room that its weights leave for the other phases, if it is to stay loaded through them

    @property
    def host(self) -> int:
        """The bytes of the offloaded layers, which wait in host memory."""
        return sum(self._offloaded_layers)

    @property
    def weights(self) -> int:
        """The bytes of weights on the device, with the slots that offloaded layers pass through."""
        slots = min(SLOTS, self.offloaded) * max(self._offloaded_layers, default=0)
        return self.fixed + sum(self.layers) - self.host + slots

    @property
    def peak(self) -> int:
        return self.weights + self.working

    @property
    def idle(self) -> int:
        """The bytes that stay on the device between uses."""
        return self.reserved() if self.graphs else self.weights

    def reserved(self, headroom: float = HEADROOM) -> int:
        """About what torch's allocator reserves at the peak."""
        return self.weights + int(headroom * self.working)

    def within(self, budget: float) -> "Footprint":
        """This footprint with the fewest layers offloaded that leave headroom, or else as small as it gets."""
        options = [replace(self, offloaded=count) for count in range(len(self.layers) + 1)]
        return min(options, key=lambda option: max(option.reserved(), option.weights + option.beside, budget))

    @property
    def _offloaded_layers(self) -> list[int]:
        return [self.layers[n] for n in spread(self.offloaded, len(self.layers))]


class Demand(NamedTuple):
    """A footprint, and the words for refusing it."""

    footprint: Footprint
    what: str  # needs the memory
    advice: str  # how to shrink it
    can_round: bool = False  # whether --precision int8 would shrink its weights


class _Tenant(NamedTuple):
    """A model that is kept on the device."""

    model: Any
    footprint: Footprint


class Memory:
    """A device's memory budget, and the models that are kept within it. The least recently used one goes first.

    `budget` is what torch may reserve for us: `max_vram` GiB less the context, and no more than is free now.
    With `keeps_layers`, the text encoder's layers stay in `layers`, in whatever room the models leave. They give way
    to every footprint, and none is kept while another `Memory` on the device is in use.
    """

    def __init__(self, device: Device, max_vram: float | None = None) -> None:
        self._device, self._max_vram = device, math.inf if max_vram is None else max_vram
        self._tenants: dict[Hashable, _Tenant] = {}
        self._last_model: object = None  # the last request's transformer
        self._last_room = 0  # what it should have left free in order to stay loaded, or 0 if it could stay as it was
        self.keeps_layers = False
        self._expected: Sequence[Footprint] = ()  # the phases of the request under way
        self._running = Footprint(working=0)  # what room was last made for
        own = weakref.proxy(self)  # without a cycle, a pipeline's memory is free as soon as it is dropped
        self.layers = LayerStore(device, lambda: own._room_to_fill())
        with _CAPS_LOCK:
            earlier = list(_MEMORIES)
            _MEMORIES.add(self)
        for other in earlier:  # those on other devices still share the host
            other.layers.shrink(Room() if other in self._others() else Room(device=math.inf))
        available = psutil.virtual_memory().available  # now, before any of it holds our weights
        self._host = HOST_SHARE * available / processes_here()
        self._allowed, self._free, self._cap = self._max_vram * GIB, math.inf, math.inf
        if device.torch_device.type == "cuda":
            torch.cuda.empty_cache()
            x = torch.ones(8, 8, device=device.torch_device)
            torch.addmm(x[0], x, x @ x)  # cuBLAS keeps its workspaces for good, so it takes them from an empty cache
            reserved = torch.cuda.memory_reserved(device.torch_device)
            self._allowed -= CONTEXT_BYTES + SMALL_BYTES + reserved
            self._free = _free_bytes(device) - SMALL_BYTES
            self._cap = reserved + self._free + SMALL_BYTES
        self.budget = min(self._allowed, self._free)
        self._room = min(self.budget, device.memory if device.is_gpu else self._host)

    def arranged(self, footprint: Footprint) -> Footprint:
        """The footprint with as many layers offloaded as the budget needs. Unified memory cannot offload."""
        return replace(footprint, offloaded=0) if self._device.unified else footprint.within(self.budget)

    def fit(self, *demands: Demand) -> list[Footprint]:
        """Each demand's footprint as it will run, alone on the device. If the largest cannot run, it is refused."""
        fitted = [self.arranged(demand.footprint) for demand in demands]
        sizes = [footprint.reserved(LEAST_HEADROOM) for footprint in fitted]
        needed, (_, what, advice, _) = max(sizes), demands[sizes.index(max(sizes))]
        self._require_host(fitted, demands)
        if needed > self._free:
            raise DoesNotFit(
                f"{what} needs {(needed - self._free) / GIB:.1f} GiB more than is free on {self._device.name}; "
                f"close other programs that use it, or {advice}"
            )
        if needed > self._allowed:
            least = math.ceil(100 * (self._max_vram + (needed - self._allowed) / GIB)) / 100
            raise DoesNotFit(
                f"{what} does not fit in --max-vram {self._max_vram:g}; raise it to {least:g}, or {advice}"
            )
        return fitted

    def outlasting(self, model: object, footprint: Footprint, others: Sequence[Footprint]) -> Footprint:
        """A model's fitted footprint, such that it stays loaded through the `others` if that is safe.

        Offloading more means loading again, which pays only among like requests. So the last one must have run this
        model and lacked room too, and the room that is left suits both.
        """
        if model is None:
            return footprint
        room = max(other.reserved() for other in others)
        if footprint.weights + room <= self._room:
            return replace(footprint, beside=room)
        if model is not self._last_model or not self._last_room:
            return footprint
        spare = min(self._host - SPARED_HOST_BYTES, _most_kept_on_host(), pinning_budget())
        for beside in max(room, self._last_room), room:
            staying = self.arranged(replace(footprint, beside=beside))
            if staying.weights + beside <= self._room and staying.host <= spare:
                return staying
        return footprint

    def remember(self, model: object, footprint: Footprint, others: Sequence[Footprint]) -> None:
        """Note the request that runs now, for the next one's `outlasting`."""
        room = max(other.reserved() for other in others)
        crowded = self.arranged(replace(footprint, beside=0)).weights + room > self._room
        self._last_model = model
        self._last_room = max(room, footprint.reserved() - footprint.weights) if crowded else 0

    def forget(self) -> None:
        """Plan the next request as a first one, since its transformer must be loaded whatever room it leaves."""
        self._last_model = None

    def _require_host(self, fitted: Sequence[Footprint], demands: Sequence[Demand]) -> None:
        """The host holds the offloaded layers. On a CPU it also holds the others, and the working memory."""
        on_cpu = not self._device.is_gpu
        spared = f"of host memory, and {self._host / GIB:.1f} can be spared"
        if on_cpu and (reason := why_no_gpu()):
            spared += f"; {reason}"
        weights = [footprint.host + (footprint.weights if on_cpu else 0) for footprint in fitted]
        if max(weights) > self._host:
            rounding = "--precision int8 or " if demands[weights.index(max(weights))].can_round else ""
            raise DoesNotFit(
                f"the weights need {max(weights) / GIB:.1f} GiB {spared}; "
                f"close other programs, or use {rounding}a smaller quantised file"
            )
        sizes = [footprint.host + footprint.peak for footprint in fitted]
        if on_cpu and max(sizes) > self._host:
            _, what, advice, _ = demands[sizes.index(max(sizes))]
            raise DoesNotFit(f"{what} needs {max(sizes) / GIB:.1f} GiB {spared}; close other programs, or {advice}")

    def enforced(self) -> AbstractContextManager[None]:
        """A cap on torch's allocator for a run. At the cap, torch frees its cache, and fails if that is not enough.

        Without a cap it would do so only when the driver refused, and Windows never does: it spills into RAM.
        """
        device = self._device
        if device.torch_device.type != "cuda":
            return nullcontext()
        available_now = torch.cuda.memory_reserved(device.torch_device) + _free_bytes(device)
        cap = max(self._cap, available_now)
        if (asked := self._max_vram * GIB - CONTEXT_BYTES) > 0:  # a smaller one is left for `fit` to refuse
            cap = min(cap, asked)
        return _capped(device.torch_device, cap / device.memory) if self._free > 0 else nullcontext()

    def keep(self, name: Hashable, footprint: Footprint, build: Callable[[], Kept]) -> Kept:
        """The model that is kept under `name`, or else a newly built one, with room to run it."""
        if name in self._tenants and self._tenants[name].footprint.offloaded != footprint.offloaded:
            self.drop(name)
        tenant = self._tenants.pop(name, None)
        self.make_room(footprint, tenant and tenant.footprint)
        if tenant is None:
            torch.cuda.empty_cache()  # whatever lasts, if cut from a large cached segment, would pin all of it
            tenant = _Tenant(build(), footprint)
            torch.cuda.empty_cache()
        self._tenants[name] = _Tenant(tenant.model, footprint)
        return tenant.model

    def drop(self, name: Hashable) -> None:
        if name in self._tenants:
            del self._tenants[name]
            gc.collect()
            torch.cuda.empty_cache()

    def clear(self) -> None:
        """Free every model and layer."""
        self.forget()
        self._running = Footprint(working=0)
        self.layers.shrink(Room())
        for name in list(self._tenants):
            self.drop(name)

    def expect(self, footprints: Sequence[Footprint]) -> None:
        """Announce a request's phases, so that no layer is kept only to give way before the request ends."""
        self._expected = footprints

    def spares(self, footprint: Footprint, extra: int) -> bool:
        """Whether a model can keep `extra` bytes, and still stay beside each announced phase that it would without."""
        margins = (self._room - phase.reserved() - footprint.idle for phase in self._expected)
        return footprint.reserved() + extra <= self.budget and not any(0 <= margin < extra for margin in margins)

    def make_room(self, footprint: Footprint, loaded: Footprint | None = None) -> None:
        """Drop models until `footprint` fits beside the rest. Its own may be `loaded` already."""
        names = list(self._tenants)
        for n in self._surplus([self._tenants[name].footprint for name in names], footprint):
            self.drop(names[n])
        self._running = footprint
        for other in self._others():  # this budget does not know of their layers
            other.layers.shrink(Room())
        if self.layers.device_bytes or self.layers.host_bytes:
            kept = [tenant.footprint for tenant in self._tenants.values()]
            needed = footprint.reserved() + sum(model.idle for model in kept)
            offloaded = sum(model.host for model in (footprint, *kept))
            self.layers.shrink(self._room_beside(needed, offloaded, [*kept, loaded] if loaded else kept, spared=0.5))

    def _room_to_fill(self) -> Room:
        """The room for layers beside the models that are kept, and beside those that this request will load."""
        kept = [tenant.footprint for tenant in self._tenants.values()]
        passing = self._budget_now(kept) - self._running.reserved() - sum(model.idle for model in kept)
        if not self.keeps_layers or any(other._running.peak for other in self._others()):
            return Room(passing=passing)
        groups = [*kept, self._running], self._expected
        needed = max(sum(x.idle for x in xs) + max((x.reserved() - x.idle for x in xs), default=0) for xs in groups)
        offloaded = max(sum(x.host for x in xs) for xs in groups)
        return self._room_beside(needed, offloaded, kept, spared=1)._replace(passing=passing)

    def _room_beside(self, needed: int, offloaded: int, loaded: Sequence[Footprint], spared: float) -> Room:
        """The room for layers beside so many bytes on the device and on the host, some of which are `loaded`."""
        shared = self._device.unified or not self._device.is_gpu  # the device's memory is then the host's
        device = self._budget_now(loaded) - needed - spared * SPARED_SHARE * self._room
        held = self.layers.host_bytes + sum(model.host for model in loaded)
        if shared:
            held += self.layers.device_bytes + sum(model.weights for model in loaded)
        available = (psutil.virtual_memory().available - spared * SPARED_HOST_BYTES) / processes_here()
        host = min(_most_kept_on_host(), held + available) - offloaded - (needed if shared else 0)
        if shared:
            device = min(device, host)
            host = 0 if self._device.unified else host - max(device, 0)
        return Room(device, min(host, HOST_SHARE * pinning_budget() - offloaded))

    def _budget_now(self, loaded: Sequence[Footprint]) -> float:
        """The budget, less what other programs and other parts of this one have taken since."""
        device = self._device.torch_device
        if device.type != "cuda":
            return self._room
        cap = torch.cuda.get_per_process_memory_fraction(device) * self._device.memory  # ours, or the program's own
        most = min(cap, _free_bytes(self._device) + torch.cuda.memory_reserved(device))
        free = most - torch.cuda.memory_allocated(device)
        return min(self._room, free + self.layers.device_bytes + sum(model.weights for model in loaded))

    def _others(self) -> list["Memory"]:
        with _CAPS_LOCK:
            return [x for x in _MEMORIES if x is not self and x._device.torch_device == self._device.torch_device]

    def left_beside(self, footprints: Sequence[Footprint]) -> list[int]:
        """The bytes of earlier models' weights that would remain beside each, if they were kept in this order."""
        kept: list[Footprint] = []
        left = []
        for footprint in footprints:
            surplus = self._surplus(kept, footprint)
            kept = [earlier for n, earlier in enumerate(kept) if n not in surplus]
            left.append(sum(earlier.weights for earlier in kept))
            kept.append(footprint)
        return left

    def _surplus(self, kept: list[Footprint], footprint: Footprint) -> list[int]:
        """Which of the `kept` models must go for `footprint` to fit: oldest first, but any `outlasting` one last."""
        order = sorted(range(len(kept)), key=lambda n: bool(kept[n].beside))
        idle = [kept[n].idle for n in order]
        return [n for turn, n in enumerate(order) if footprint.reserved() + sum(idle[turn:]) > self._room]


def _most_kept_on_host() -> float:
    """The bytes that this process's kept layers and offloaded blocks may take together."""
    return KEPT_HOST_SHARE * host_total() / processes_here()


def _free_bytes(device: Device) -> float:
    """What torch could still reserve on a GPU."""
    if device.unified:  # the driver's figure leaves out the page cache, which a download or an earlier run has filled
        free = HOST_SHARE * psutil.virtual_memory().available
    else:
        free = torch.cuda.mem_get_info(device.torch_device)[0] - (DESKTOP_BYTES if device.is_amd else 0)
    return free - CONTEXT_BYTES // 4  # for kernels that are not loaded yet


@contextmanager
def _capped(device: torch.device, share: float) -> Iterator[None]:
    """The cap is the whole process's, so it never exceeds the program's own, which returns when the last run ends."""
    with _CAPS_LOCK:
        shares = _CAPS.setdefault(device, [torch.cuda.get_per_process_memory_fraction(device)])
        shares.append(share := min(share, shares[0]))
        torch.cuda.set_per_process_memory_fraction(share, device)
    try:
        yield
    finally:
        with _CAPS_LOCK:
            del shares[shares.index(share, 1)]
            torch.cuda.set_per_process_memory_fraction(shares[-1], device)
            if len(shares) == 1:
                del _CAPS[device]


def swiglu_bytes(hidden: int, scheme: LinearScheme, device: Device) -> int:
    """The bytes of temporaries that `Linear.swiglu` needs for each token."""
    itemsize = scheme.outputs.dtype.itemsize
    in_torch = 20 if scheme.gemm == "int_mm" else 0 if device.kernels else 12  # torch's own steps are fp32 copies
    return hidden * (scheme.inputs.is_8bit + (itemsize if scheme.fuses_swiglu else 3 * itemsize) + in_torch)


class SharedMemory(Memory):
    """The memory of a profile, whose configurations take turns on one device.

    A model that is kept, but was not asked for in this turn, is foreign. Peaks leave its bytes out.
    """

    def __init__(self, device: Device, max_vram: float | None = None) -> None:
        super().__init__(device, max_vram)
        self.held: dict[Hashable, int] = {}  # the measured bytes of each kept model
        self.built: dict[Hashable, float] = {}  # what the last turn had to load, and the seconds that took
        self._own: list[Hashable] = []

    @contextmanager
    def turn(self) -> Iterator[list[Hashable]]:
        """A turn lists the models that it uses. What else it leaves allocated, such as graphs, counts as the last's."""
        own = self._own = []
        self.built = {}
        before = self._unowned()
        yield own
        if own and own[-1] in self.held:
            self.held[own[-1]] += self._unowned() - before

    def outlasting(self, model: object, footprint: Footprint, others: Sequence[Footprint]) -> Footprint:
        """Each configuration is measured as it would run by itself."""
        return footprint

    def foreign_bytes(self) -> int:
        return sum(size for name, size in self.held.items() if name not in self._own)

    def keep(self, name: Hashable, footprint: Footprint, build: Callable[[], Kept]) -> Kept:
        def measured() -> Kept:
            before, start = self._allocated(), time.perf_counter()
            model = build()
            self.held[name], self.built[name] = self._allocated() - before, time.perf_counter() - start
            return model

        self._own.append(name)
        return super().keep(name, footprint, measured)

    def drop(self, name: Hashable) -> None:
        super().drop(name)
        if self.held.pop(name, 0) and name not in self._own and self._device.torch_device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device.torch_device)  # the peak so far has those bytes in it

    def _unowned(self) -> int:
        return self._allocated() - sum(self.held.values())

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self._device.torch_device) if self._device.torch_device.type == "cuda" else 0
