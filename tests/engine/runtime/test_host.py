import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from h3gen.engine.runtime import host


@pytest.fixture
def driver(monkeypatch):
    """Pins under 10,000 bytes at a time. It notes each call, with the device that is current."""
    state = SimpleNamespace(calls=[], current=None, blocks=[])
    state.copier = SimpleNamespace(synchronize=lambda: state.calls.append("waited"), device="cpu")

    @contextmanager
    def current(device):
        with monkeypatch.context() as patch:
            patch.setattr(state, "current", device)
            yield

    def register(address, size, flags):
        state.calls.append((state.current, address, size))
        return size > 9999

    def unregister(address):
        state.calls.append((state.current, address, "freed" if state.blocks[-1]() is None else "held"))

    def allocate(*args, empty=np.empty):
        state.blocks.append(weakref.ref(block := empty(*args)))
        return block

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", current)
    monkeypatch.setattr(np, "empty", allocate)
    return state


def test_memory_is_unpinned_after_its_last_view_and_its_copies_and_only_then_freed(driver):
    view = host.pinned_bytes(5000, driver.copier)[8:].view(torch.float32).detach()
    address = view.untyped_storage().data_ptr()  # which `is_pinned` asks the driver about
    assert driver.calls == [("cpu", address, 5000)] and address % 4096 == 0
    del view
    assert driver.calls[1:] == ["waited", ("cpu", address, "held")] and driver.blocks[-1]() is None
    with pytest.raises(RuntimeError, match="pins no more"):
        host.pinned_bytes(10_000, driver.copier)
    assert len(driver.calls) == 4


@pytest.mark.gpu
def test_a_refusal_to_pin_leaves_no_error_for_the_next_kernel(monkeypatch):
    copier = torch.cuda.Stream()
    assert host.pinned_bytes(100, copier).is_pinned()
    monkeypatch.setattr(host, "PORTABLE", 2**20)  # no such flag
    with pytest.raises(RuntimeError, match="pins no more"):
        host.pinned_bytes(100, copier)
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.gpu
def test_pinned_memory_that_is_dropped_during_its_copy_still_arrives():
    x = torch.randn(2**22, device="cuda").to(torch.float8_e4m3fn)
    kept = host.PinnedTensor(x)
    torch.cuda._sleep(200_000_000)
    arriving = kept.sent(x.device)
    del kept
    assert torch.equal(arriving.float(), x.float())
