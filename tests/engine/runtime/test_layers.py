import weakref
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from h3gen.engine.ops.formats import Format, as_packed, quantize
from h3gen.engine.runtime import layers, memory
from h3gen.engine.runtime.device import Device, find_device
from h3gen.engine.runtime.layers import LayerStore, Room
from h3gen.engine.runtime.memory import GIB, Footprint, Memory

COUNT, WIDTH = 7, 256
SIZE = 3 * WIDTH**2 + 4 * WIDTH
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
H100 = Device(torch.device("meta"), "H100", "sm_90", 80 * GIB)


def forward(store, device, identity="weights", most=COUNT, pause=lambda: None):
    """A pass over layers of a plain and a quantised weight. Return its result, and the layers that it read."""
    reads = []

    def read(n):
        reads.append(n)
        plain, other = torch.randn(2, WIDTH, WIDTH, generator=torch.Generator().manual_seed(n)).to(device) / 16
        return {"plain": plain.half(), "packed": as_packed(quantize(other, Format.INT8))}

    x = torch.ones(3, WIDTH, device=device)
    for layer in islice(store.layers("stack", identity, COUNT, read), most):
        pause()
        x = x @ layer["plain"].float() @ layer["packed"].decode()
    return x, reads


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.parametrize("passing", [0, 99])
@pytest.mark.parametrize(("on_device", "on_host"), [(0, 0), (7, 0), (0, 7), (3, 4), (2, 2)])
def test_kept_layers_give_the_same_bits_and_stay_quantised(device_name, passing, on_device, on_host):
    device = find_device(device_name)
    store = LayerStore(device, lambda: Room(on_device * SIZE, on_host * SIZE, passing * SIZE))
    expected, _ = forward(LayerStore(device), device.torch_device)
    forward(store, device.torch_device, most=3)  # as when a job is cancelled
    assert not store.device_bytes and not store.host_bytes
    assert all(torch.equal(forward(store, device.torch_device)[0], expected) for _ in range(2))
    again, reads = forward(store, device.torch_device)
    assert torch.equal(again, expected) and reads == list(range(on_device + on_host, COUNT))
    assert (store.device_bytes, store.host_bytes) == (on_device * SIZE, on_host * SIZE)
    assert len(forward(store, device.torch_device, "other weights")[1]) == COUNT


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["compute", "copy"])
@pytest.mark.parametrize("passing", [0, 99])
def test_neither_stream_overtakes_the_other(late, passing):
    device = find_device("cuda")
    store = LayerStore(device, lambda: Room(SIZE, 5 * SIZE, passing * SIZE))
    expected, _ = forward(LayerStore(device), device.torch_device)

    def pause():
        with torch.cuda.stream(store._copier if late == "copy" else torch.cuda.current_stream()):
            torch.cuda._sleep(20_000_000)

    assert all(torch.equal(forward(store, device.torch_device, pause=pause)[0], expected) for _ in range(4))
    before = torch.cuda.memory_allocated()
    store.shrink(Room())
    assert before - torch.cuda.memory_allocated() == SIZE


@pytest.mark.parametrize(("passing", "most"), [(0, 0), (1, 1)])
def test_a_layer_arrives_early_only_if_there_is_room(cpu, passing, most):
    alive, beside = [], []

    def read(n):
        beside.append(sum(x() is not None for x in alive))
        alive.append(weakref.ref(weight := torch.zeros(8)))
        return {"weight": weight}

    held = list(LayerStore(cpu, lambda: Room(passing=32 * passing)).layers("stack", "weights", COUNT, read))
    assert max(beside) == most and not any(held)


@pytest.mark.parametrize(("passing", "sent"), [(2, 0), (4, 2), (99, layers.PINNED_AHEAD)])
def test_pinned_layers_are_sent_while_the_first_kept_one_runs(cpu, monkeypatch, passing, sent):
    store, copies = LayerStore(cpu, lambda: Room(2 * SIZE, 9 * SIZE, passing * SIZE)), []
    for _ in range(2):
        forward(store, "cpu")
    send, seen = layers.PinnedTensor.sent, []
    monkeypatch.setattr(layers.PinnedTensor, "sent", lambda self, device: copies.append(self) or send(self, device))
    forward(store, "cpu", pause=lambda: seen.append(len(copies) // 3))  # of three tensors each
    assert seen[:2] == [0, sent] and len(copies) == 3 * (COUNT - 2)


def test_a_refusal_to_pin_leaves_every_page_to_the_transformer(cpu, monkeypatch):
    pin, pinned = layers.PinnedTensor.__init__, []

    def refusing(self, x):
        if len(pinned) == 7:
            raise RuntimeError("CUDA error: out of memory")
        pinned.append(weakref.ref(self))
        pin(self, x)

    monkeypatch.setattr(layers.PinnedTensor, "__init__", refusing)
    store = LayerStore(cpu, lambda: Room(SIZE, 9 * SIZE))
    forward(store, "cpu")
    assert torch.equal(forward(store, "cpu")[0], forward(LayerStore(cpu), "cpu")[0])
    assert (store.device_bytes, store.host_bytes) == (SIZE, 0) and len(pinned) == 7
    assert not any(x() for x in pinned)


@pytest.fixture
def host(monkeypatch, host_memory):
    state = host_memory(128 * GIB, 120 * GIB)
    monkeypatch.setattr(memory, "_MEMORIES", weakref.WeakSet())
    monkeypatch.setattr(layers.PinnedTensor, "__init__", lambda self, x: None)
    monkeypatch.setattr(layers.PinnedTensor, "sent", lambda self, device: gib())
    return state


def gib():
    return torch.empty(GIB, dtype=torch.uint8, device="meta")


def keeping(max_vram=None, device=H100):
    made = Memory(device, max_vram)
    made.keeps_layers = True
    return made


def encode_prompts(memory, prompts=2):
    for _ in range(prompts):
        list(memory.layers.layers("language", "weights", 45, lambda n: {"weight": gib()}))


def request(memory, working=6, prompts=2):
    """Encode with 45 layers of 1 GiB, then load 20 GiB. Return the GiB kept on the device and the host, after each."""
    encode = Footprint(working=GIB)
    denoise = memory.arranged(Footprint(layers=(GIB // 2,) * 40, working=working * GIB))
    memory.expect([encode, denoise])
    memory.make_room(encode)
    encode_prompts(memory, prompts)
    after_encoding = kept(memory)
    memory.keep("transformer", denoise, object)
    return after_encoding, kept(memory)


def kept(memory):
    return memory.layers.device_bytes // GIB, memory.layers.host_bytes // GIB


def test_layers_take_only_what_the_request_leaves(host):
    assert request(keeping(), 12) == ((38, 7),) * 2
    assert request(keeping(24)) == ((0, 45),) * 2
    assert request(Memory(H100)) == ((0, 0),) * 2


def test_one_prompt_keeps_nothing(host):
    memory = keeping()
    assert [request(memory, 12, prompts=1)[1] for _ in range(2)] == [(0, 0), (38, 7)]


def test_layers_give_way_before_any_model_does(host):
    memory = keeping()
    request(memory, 12)
    model = memory.keep("transformer", Footprint(layers=(GIB // 2,) * 40, working=30 * GIB), list)
    assert not isinstance(model, list) and kept(memory) == (13, 7)
    assert request(memory, 30)[1] == (13, 32)
    assert request(memory, 12)[1] == (13, 32)  # the larger request's room is not known to be over until this one runs
    assert request(memory, 12)[1] == (38, 32)
    memory.make_room(Footprint(working=50 * GIB, layers=(GIB,) * 61, offloaded=61))
    assert kept(memory) == (1, 3)
    memory.clear()
    assert kept(memory) == (0, 0)


@pytest.mark.parametrize(("total", "available", "pinned"), [(64, 60, 26), (32, 28, 10), (16, 13, 0), (128, 20, 2)])
def test_a_small_or_busy_host_is_not_squeezed(host, total, available, pinned):
    host.total, host.available = total * GIB, available * GIB
    assert request(keeping(24))[0] == (0, pinned)  # beside 6 GiB of offloaded blocks


def test_a_containers_limit_and_the_pinning_budget_hold(host, monkeypatch, tmp_path):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "limit").write_text(f"{32 * GIB}\n")
    monkeypatch.setattr(
        "h3gen.engine.runtime.host._GROUP_LIMITS", [tmp_path / name for name in ("absent", "none", "limit")]
    )
    assert request(keeping(24))[1] == (0, 10)
    monkeypatch.setattr(memory, "pinning_budget", lambda: 10 * GIB)
    assert request(keeping(24))[1] == (0, 3)


def test_unified_memory_is_counted_once(host):
    spark = Device(torch.device("meta"), "GB10", "sm_121", 128 * GIB, unified=True)
    assert request(keeping(device=spark))[1] == (35, 0)


def test_another_pipeline_takes_the_room_back(host):
    first = keeping()
    request(first, 12)
    second = keeping()
    assert kept(first) == (0, 0) and request(second, 12)[1] == (0, 0)
    first.clear()
    assert request(second, 12)[1] == (38, 7)
    assert request(first, 12)[1] == kept(second) == (0, 0)


def test_a_pass_stops_keeping_when_another_pipeline_starts(host):
    first, second = keeping(), keeping()
    encode_prompts(first, 1)
    for n, _ in enumerate(first.layers.layers("language", "weights", 45, lambda n: {"weight": gib()})):
        if n == 9:
            assert kept(first) == (10, 0)
            second.make_room(Footprint(working=GIB))
    assert kept(first) == (0, 0)


def test_a_pipeline_on_another_device_takes_only_the_host_memory_back(host):
    request(first := keeping(), 12)
    Memory(replace(H100, torch_device=torch.device("cpu")))
    assert kept(first) == (38, 0)


def test_a_dropped_pipelines_layers_are_freed_without_the_collector(host):
    request(memory := keeping(), 12)
    store = weakref.ref(memory.layers)
    assert store().host_bytes
    del memory
    assert store() is None


@pytest.fixture
def driver(host, monkeypatch):
    """A GPU whose streams only note what they wait for. An event is its stream's name and the work queued so far."""
    state = SimpleNamespace(free=79 * GIB, allocated=0, share=1, queued={"compute": [], "copy": []})
    ones = torch.ones

    def stream(name):
        def record_event():
            return name, [x for x in state.queued[name] if isinstance(x, int)]

        return SimpleNamespace(name=name, record_event=record_event, wait_event=state.queued[name].append)

    @contextmanager
    def using(other):
        before, state.current = state.current, other
        yield
        state.current = before

    state.current = stream("compute")
    monkeypatch.setattr(torch, "ones", lambda *shape, device: ones(*shape))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream("copy"))
    monkeypatch.setattr(torch.cuda, "stream", using)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state.current)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (state.free - state.allocated, None))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: state.share)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: state.allocated)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: state.allocated)
    return state


@pytest.mark.parametrize("early", [0, 1])
def test_a_copy_waits_only_for_the_layers_whose_memory_it_may_take(driver, early):
    def read(n):
        assert driver.current.name == "copy" and driver.queued["copy"][-1] == ("compute", list(range(n - early)))
        driver.queued["copy"].append(n)
        return {"weight": gib()}

    store = LayerStore(replace(H100, torch_device=torch.device("cuda", 0)), lambda: Room(passing=early * GIB))
    for n, _ in enumerate(store.layers("stack", "weights", COUNT, read)):
        assert driver.current.name == "compute" and driver.queued["compute"][-1] == ("copy", list(range(n + 1)))
        driver.queued["compute"].append(n)
    assert n == COUNT - 1


def test_layers_give_way_to_what_another_program_has_taken(driver):
    memory = keeping(device=replace(H100, torch_device=torch.device("cuda", 0)))
    denoise = Footprint(fixed=20 * GIB, working=12 * GIB)
    memory.keep("transformer", denoise, object)
    driver.allocated = 20 * GIB
    memory.expect([denoise])
    memory.make_room(Footprint(working=GIB))
    encode_prompts(memory)
    driver.allocated += memory.layers.device_bytes
    memory.keep("transformer", denoise, object)
    assert kept(memory) == (37, 8)
    driver.free -= 10 * GIB
    memory.keep("transformer", denoise, object)
    assert kept(memory) == (29, 8)


@pytest.mark.parametrize(("cap", "own", "left"), [(50, 0, 8), (60, 15, 3)])
def test_layers_stay_under_the_allocators_cap_beside_the_programs_own_tensors(driver, cap, own, left):
    memory = keeping(device=replace(H100, torch_device=torch.device("cuda", 0)))
    driver.share, driver.allocated = cap / 80, own * GIB
    memory.expect([Footprint(fixed=20 * GIB, working=12 * GIB)])
    encode_prompts(memory)
    assert kept(memory) == (left, 45 - left)
