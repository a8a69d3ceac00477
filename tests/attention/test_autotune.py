"""The choice of `sage`'s provider by timing, on stand-in kernels and a clock that they advance."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from h3gen.attention import Attention, SparsePolicy, autotune, fused, kitchen, providers, reference
from h3gen.attention.call import AttentionOutput
from h3gen.attention.interface import CrossAttention
from h3gen.engine.files import cache_folder
from h3gen.engine.measure import compiling
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.device import find_device
from h3gen.pipelines.denoise import attention_record

from .inputs import exact, model_call

LONG, SHORT = 400, 100


@pytest.fixture
def card(cpu, monkeypatch):
    state = SimpleNamespace(now=0.0, runs=Counter(), factors={}, seconds={"h3gen": 1.0, "triton": 1.3, "kitchen": 0.8})
    state.device = replace(cpu, name="RTX 4090", arch="sm_89", kernels=True)

    def kernel(name):
        def attend(call, device):
            state.now += state.seconds[name]
            out, density = reference.attend(call, cpu)
            if call.q.shape[1] != LONG:
                return AttentionOutput(out, density)
            state.runs[name] += 1
            return AttentionOutput(out * state.factors.get(name, 1), density)

        return attend

    monkeypatch.setattr(fused, "attend", kernel("h3gen"))
    monkeypatch.setattr(fused, "attend_portable", kernel("triton"))
    monkeypatch.setattr(kitchen, "attend", kernel("kitchen"))
    monkeypatch.setattr(providers, "_is_installed", lambda module: module == "comfy_kitchen")
    for module in autotune, compiling:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(autotune, "compile_clock", compiling.CompileClock())
    monkeypatch.setattr(autotune, "LEAST_FLOPS", 4 * LONG**2 * 2 * 128)
    yield state
    providers.fault.cache_clear()


def used(device, spec="sage", lengths=(LONG,), **options):
    attention = Attention(spec, device=device, **options)
    for step, tokens in enumerate(lengths):
        call = model_call(tokens, "cpu")
        attention(call.q, call.k, call.v, step=step)
    return attention


@pytest.mark.parametrize(("seconds", "chosen"), [(1.2, "h3gen"), (0.91, "h3gen"), (0.89, "kitchen")])
def test_ours_is_left_only_for_a_tenth_of_its_time(card, caplog, seconds, chosen):
    card.seconds["kitchen"] = seconds
    record = attention_record([used(card.device)], LONG)
    assert record.calls == {f"sage:{chosen}": 1}
    assert record.timed == pytest.approx({"sage:h3gen": 1, "sage:triton": 1.3, "sage:kitchen": seconds})
    assert ("will run on sage:kitchen" in caplog.text) == (chosen == "kitchen")


def test_the_timing_is_done_once_for_each_gpu_and_never_before_a_long_call(card):
    assert not used(card.device, lengths=[SHORT]).timed and not card.runs
    used(card.device)
    card.runs.clear()
    assert used(card.device, lengths=[SHORT, LONG]).calls == {"sage:h3gen": 1, "sage:kitchen": 1}
    assert card.runs == {"kitchen": 1}
    assert not Attention("sage", device=replace(card.device, arch="sm_86")).timed


def test_stages_that_were_planned_together_share_one_timing(card):
    call = model_call(LONG, "cpu")
    for attention in [Attention("sage", device=card.device) for _ in range(2)]:
        card.runs.clear()
        attention(call.q, call.k, call.v)
    assert card.runs == {"kitchen": 1}


@pytest.mark.parametrize("text", ["", "[1]", '{"kitchen": "fast"}'])
def test_a_damaged_file_is_timed_again(card, text):
    used(card.device)
    (file,) = (cache_folder() / "attention").iterdir()
    file.write_text(text)
    assert used(card.device).timed == pytest.approx(card.seconds)


@pytest.mark.parametrize(("spec", "arch"), [("sage:h3gen", "sm_89"), ("sage", "sm_90")])
def test_a_named_provider_and_hopper_are_not_timed(card, spec, arch):
    assert not used(replace(card.device, arch=arch), spec).timed and card.runs == {"h3gen": 1}


def test_amd_has_one_loop_of_ours(card):
    assert list(used(replace(card.device, arch="gfx1100")).timed) == ["h3gen", "kitchen"]


def test_sparse_keeps_our_approximation_and_gives_its_dense_steps_to_the_fastest(card):
    attention = used(card.device, "sparse", [LONG, LONG], policy=SparsePolicy(dense_steps=1))
    assert attention.calls == {"sage:kitchen": 1, "sparse:h3gen": 1}


@pytest.mark.parametrize("factor", [0.5, torch.nan])
def test_a_provider_that_is_wrong_only_at_length_is_never_chosen(card, caplog, factor):
    card.factors["kitchen"] = factor
    assert used(card.device).calls == {"sage:h3gen": 1}
    assert "sage:kitchen cannot run on RTX 4090 (a long call was wrong" in caplog.text


def test_a_failure_of_ours_is_not_remembered(card):
    card.factors["h3gen"], card.seconds["kitchen"] = 0, 1.1
    assert used(card.device).calls == {"sage:kitchen": 1}
    card.factors.clear()
    assert used(card.device).calls == {"sage:h3gen": 1}


def test_without_a_flash_kernel_cudnn_comes_first(cpu, monkeypatch):
    monkeypatch.setattr("h3gen.attention.interface.fault", lambda *_: None)
    for lacks_flash, first in [(True, "cudnn"), (False, "sdpa")]:
        device = replace(cpu, arch="sm_120", lacks_flash=lacks_flash)
        assert providers._fastest_first("dense", device, 128, torch.bfloat16)[0] == first
        assert CrossAttention(device, 128, torch.bfloat16)._has_cudnn == lacks_flash


@pytest.mark.gpu
def test_real_providers_are_timed_on_a_long_call():
    pytest.importorskip("comfy_kitchen")
    device, call = replace(find_device("cuda"), arch="sm_86"), model_call(41_000, "cuda", heads=8)
    attention = Attention("sage", device=device)
    out = attention(call.q, call.k, call.v, q_transform=call.q_transform, k_transform=call.k_transform)
    assert {"h3gen", "triton", "kitchen"} <= attention.timed.keys()
    assert Attention("sage", device=device).timed == attention.timed
    assert relative_error(out[:, -99:], exact(call, slice(-99, None))) < 0.03
