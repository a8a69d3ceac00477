"""The memory of Windows, DGX Spark and AMD cards, with stand-ins for what their drivers report and refuse."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from h3gen.engine import InputError
from h3gen.engine.measure.record import Run
from h3gen.engine.runtime import device as devices
from h3gen.engine.runtime import host, offload
from h3gen.engine.runtime.device import Device, find_device
from h3gen.engine.runtime.memory import GIB, Demand, Footprint, Memory
from h3gen.engine.runtime.offload import HostPages

RTX = Device(torch.device("cuda", 0), "RTX 4090", "sm_89", 24 * GIB)
BLOCKS = Demand(Footprint(layers=(GIB // 2,) * 40, working=2 * GIB), "denoising", "lower --size")


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(total=128 * GIB, available=115 * GIB, free=23 * GIB, reserved=0, share=1.0)
    ones = torch.ones
    monkeypatch.setattr("psutil.virtual_memory", lambda: state)
    monkeypatch.setattr(torch, "ones", lambda *shape, device: ones(*shape))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (state.free, None))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: state.reserved)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: state.share)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda x, device: setattr(state, "share", x))
    return state


@pytest.mark.parametrize("free", [3, 15])
def test_unified_memory_counts_the_page_cache_as_free_and_never_offloads(machine, free):
    machine.free, spark = free * GIB, replace(RTX, name="GB10", arch="sm_121", memory=128 * GIB, unified=True)
    assert Memory(spark).fit(BLOCKS)[0].offloaded == 0
    machine.available = 20 * GIB
    with pytest.raises(InputError, match=r"denoising needs .* more than is free on GB10"):
        Memory(spark).fit(BLOCKS)


def test_an_amd_card_leaves_room_for_the_desktop(machine):
    assert Memory(RTX).budget - Memory(replace(RTX, arch="gfx1100")).budget == 2 * GIB


@pytest.mark.parametrize(("decoder", "spared"), [(2, True), (4, False), (9, True)])
def test_memory_is_not_to_spare_if_the_decoder_would_then_evict_its_model(machine, decoder, spared):
    """Of 22.5 GiB, the model takes 18. A decoder of 9 evicts it anyway."""
    memory, model = Memory(RTX), Footprint(fixed=18 * GIB, working=GIB)
    memory.expect([model, Footprint(fixed=decoder * GIB, working=0)])
    assert memory.spares(model, GIB) == spared
    assert not memory.spares(model, 4 * GIB)


def test_a_run_is_always_capped_between_its_budget_and_what_is_free(machine):
    memory = Memory(RTX)
    for reserved, free in [(0, 23), (20, 2.7)]:  # by the second run, weights are kept and kernels have loaded
        machine.reserved, machine.free = reserved * GIB, free * GIB
        with memory.enforced():
            assert memory.budget < machine.share * RTX.memory < 23 * GIB
        assert machine.share == 1
    with Memory(RTX, max_vram=13).enforced():
        assert machine.share == 0.5


def test_the_programs_own_cap_holds_and_returns_after_runs_that_overlap(machine):
    machine.share = 0.75
    first, second = Memory(RTX).enforced(), Memory(RTX, max_vram=13).enforced()
    shares = []
    for step in (first.__enter__, second.__enter__):
        step()
        shares.append(machine.share)
    for run in (first, second):
        run.__exit__(None, None, None)
        shares.append(machine.share)
    assert shares == [0.75, 0.5, 0.5, 0.75]


@pytest.mark.gpu
def test_a_default_run_caps_the_real_allocator_and_lifts_the_cap():
    device = find_device("cuda")
    before, memory = torch.cuda.get_per_process_memory_fraction(device.torch_device), Memory(device)
    with memory.enforced():
        assert memory.budget / device.memory < torch.cuda.get_per_process_memory_fraction(device.torch_device) < before
    assert torch.cuda.get_per_process_memory_fraction(device.torch_device) == before


def test_on_a_cpu_working_memory_must_fit_too(machine, cpu):
    machine.available = 24 * GIB
    assert Memory(cpu).fit(BLOCKS._replace(footprint=replace(BLOCKS.footprint, working=GIB)))
    with pytest.raises(InputError, match=r"denoising needs 22\.0 GiB of host memory, and 21\.6 .* or lower --size"):
        Memory(cpu).fit(BLOCKS)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "is a CPU build"), ("13.0", "check the driver")])
def test_a_torch_that_sees_no_gpu_is_named_as_the_cause(machine, monkeypatch, cuda, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(devices.shutil, "which", lambda tool: tool == "nvidia-smi")
    assert cause in Run(find_device("auto")).warnings[0]
    assert not Run(find_device("cpu")).warnings
    machine.available = 8 * GIB
    with pytest.raises(InputError, match=f"the weights need .*{cause}"):
        Memory(find_device("auto")).fit(BLOCKS)


@pytest.mark.parametrize(
    ("system", "release", "gib"),
    [("Windows", "11", 51.2), ("Linux", "6.6.87.2-microsoft-standard-WSL2", 51.2), ("Linux", "6.8.0", torch.inf)],
)
def test_windows_pins_two_fifths_of_its_memory(machine, monkeypatch, system, release, gib):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.release", lambda: release)
    assert host.pinning_budget() / GIB == pytest.approx(gib)
    monkeypatch.setattr(host, "processes_here", lambda: 2)
    assert host.pinning_budget() / GIB == pytest.approx(gib / 2)


@pytest.fixture
def driver(monkeypatch):
    """Pins so many pages of 64 bytes. Its copies are done at once, and it notes which threads wait for them."""
    state = SimpleNamespace(limit=99, pinned=[], waiting=set())
    event = SimpleNamespace(synchronize=lambda: state.waiting.add(threading.current_thread()))
    stream = SimpleNamespace(record_event=lambda: event, wait_event=lambda event: None)

    def allocate(size, copier):
        if len(state.pinned) == state.limit:
            raise RuntimeError("the system pins no more host memory")
        state.pinned.append(torch.empty(size, dtype=torch.uint8))
        return state.pinned[-1]

    monkeypatch.setattr(offload, "PAGE_BYTES", 64)
    monkeypatch.setattr(offload, "PINNED", type(offload.PINNED)())
    monkeypatch.setattr(offload, "pinned_bytes", allocate)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: any(x is page for page in state.pinned))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return state


@pytest.mark.parametrize(("budget", "limit", "pinned"), [(99, 99, 14), (5, 99, 5), (99, 5, 5), (99, 0, 0)])
def test_pages_past_the_budget_or_a_refusal_are_pageable(driver, monkeypatch, caplog, budget, limit, pinned):
    monkeypatch.setattr(offload, "pinning_budget", lambda: 64 * budget)
    driver.limit, pages, buffers = limit, HostPages(RTX), torch.randint(256, (3, 250), dtype=torch.uint8)
    with torch.inference_mode():
        target = torch.zeros(300, dtype=torch.uint8)
    for buffer in buffers:
        pages.store(buffer)
    for number, buffer in enumerate(buffers):
        pages.send(number, target)()
        assert torch.equal(target[:250], buffer)
    assert len(driver.pinned) == pinned and len(caplog.messages) == (pinned < 14)
    assert len(driver.waiting) == (pinned == 5) and threading.current_thread() not in driver.waiting


def test_models_share_the_budget_while_they_live(driver, monkeypatch):
    monkeypatch.setattr(offload, "pinning_budget", lambda: 64 * 7)

    def stored():
        pages, before = HostPages(RTX), len(driver.pinned)
        pages.store(torch.zeros(128, dtype=torch.uint8))
        return pages, len(driver.pinned) - before

    kept = [stored(), stored()]
    assert [count for _, count in kept] == [4, 3]
    kept.clear()
    assert stored()[1] == 4
