from itertools import islice

import pytest
import torch

from h3gen.engine import InputError
from h3gen.engine.ops.linear import Linear
from h3gen.engine.ops.precision import choose_scheme
from h3gen.engine.runtime import offload
from h3gen.engine.runtime.device import Device, find_device
from h3gen.engine.runtime.memory import GIB, Demand, Footprint, Memory
from h3gen.engine.runtime.offload import OffloadedBlocks, spread

LAYERS = 7
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def stack(device, offloaded, width=64):
    """Layers that differ in format and size."""

    def load(n):
        generator = torch.Generator().manual_seed(n)
        scheme, hidden = choose_scheme(("bf16", "int8", "mxfp8-emulated")[n % 3], device, []), width * (1 + n % 2)
        up, down = (torch.randn(s, generator=generator) / s[1] ** 0.5 for s in ((hidden, width), (width, hidden)))
        return Linear(up, scheme, device, bias=torch.randn(hidden, generator=generator)), Linear(down, scheme, device)

    return OffloadedBlocks(load, LAYERS, offloaded, device)


def forward(layers, x, pause=lambda: None):
    for up, down in layers:
        pause()
        x = down(up(x))
    return x


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.parametrize("offloaded", [1, 2, 3, 6, 7])
def test_offloaded_layers_give_the_same_bits_even_after_a_pass_was_cut_short(device_name, offloaded, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 3000)
    device = find_device(device_name)
    x, layers = torch.randn(40, 64, device=device.torch_device), stack(device, offloaded)
    expected = forward(stack(device, 0), x)
    assert torch.equal(forward(layers, x), expected)
    forward(islice(layers, 4), x)
    assert torch.equal(forward(layers, x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["compute", "copy"])
@pytest.mark.parametrize("pinned", [2**30, 2**21, 0])
def test_neither_stream_overtakes_the_other_however_much_is_pinned(late, pinned, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 2**16)
    monkeypatch.setattr(offload, "pinning_budget", lambda: pinned + sum(offload.PINNED.values()))
    device = find_device("cuda")
    x, layers = torch.randn(40, 512, device=device.torch_device), stack(device, 6, width=512)
    expected = forward(stack(device, 0, width=512), x)

    def pause():
        with torch.cuda.stream(layers._host._copier if late == "copy" else torch.cuda.current_stream()):
            torch.cuda._sleep(20_000_000)

    pinnings = {page.is_pinned() for pages in layers._host._buffers for page in pages}
    assert pinnings == {2**30: {True}, 2**21: {True, False}, 0: {False}}[pinned]
    forward(islice(layers, 3), x, pause)
    assert all(torch.equal(out, expected) for out in [forward(layers, x, pause) for _ in range(3)])


def test_offloaded_layers_are_spread_evenly():
    assert [spread(count, 6) for count in (0, 2, 3, 6)] == [[], [2, 5], [1, 3, 5], [0, 1, 2, 3, 4, 5]]


def test_as_many_layers_stay_as_fit():
    stage = Footprint(layers=(100,) * 10, working=100)
    assert [stage.within(budget).offloaded for budget in (1150, 1149, 650, 350, 1)] == [0, 3, 7, 10, 10]
    assert (stage.within(650).peak, stage.within(650).host) == (600, 700)


def test_a_refusal_names_a_cap_that_every_stage_fits(cpu):
    first = Demand(Footprint(working=GIB), "the first", "skip it")
    second = Demand(Footprint(layers=(GIB // 8,) * 10, working=GIB), "the second", "shrink it")
    with pytest.raises(InputError, match=r"the second does not fit in --max-vram 1; raise it to 1\.55, or shrink it"):
        Memory(cpu, 1).fit(first, second)
    assert [stage.offloaded for stage in Memory(cpu, 1.55).fit(first, second)] == [0, 10]


def test_what_was_used_longest_ago_makes_room(cpu):
    memory, built = Memory(cpu, 1), []
    for name in "abacab":
        memory.keep(name, Footprint(fixed=GIB * 2 // 5, working=0), lambda name=name: built.append(name))
    assert built == list("abcb")


@pytest.mark.parametrize(
    ("available", "decoder_gib", "loads"), [(60, 4, [6, 9]), (16, 4, [6] * 4), (60, 21, [6] * 4), (60, 1, [6])]
)
def test_a_transformer_that_was_dropped_is_loaded_again_so_that_it_stays(host_memory, available, decoder_gib, loads):
    host_memory(64 * GIB, available * GIB)
    memory, built = Memory(Device(torch.device("meta"), "RTX", "sm_89", 24 * GIB), 22), []
    transformer = Footprint(layers=(GIB // 2,) * 40, working=int(2.5 * GIB))
    encoder, decoder = Footprint(working=GIB // 2), Footprint(fixed=decoder_gib * GIB, working=GIB, graphs=True)
    for _ in range(4):
        denoise = memory.outlasting(transformer, memory.arranged(transformer), [encoder, decoder])
        memory.remember(transformer, denoise, [encoder, decoder])
        memory.make_room(encoder)
        memory.keep("transformer", denoise, lambda denoise=denoise: built.append(denoise.offloaded))
        memory.keep("decoder", decoder, object)
    assert built == loads


@pytest.mark.gpu
def test_the_cap_binds_while_it_is_enforced():
    device = find_device("cuda")
    torch.cuda.empty_cache()
    size = GIB + torch.cuda.memory_reserved()  # the cap counts the context too
    with Memory(device, 0.25 + size / GIB).enforced(), pytest.raises(torch.OutOfMemoryError):
        torch.empty(size, dtype=torch.uint8, device=device.torch_device)
    assert len(torch.empty(size, dtype=torch.uint8, device=device.torch_device)) == size
