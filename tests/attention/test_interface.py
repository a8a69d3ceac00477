import sys
from dataclasses import replace

import pytest
import torch

from h3gen.attention import Attention, SparsePolicy, fused, interface, libraries, providers, reference
from h3gen.attention.call import AttentionOutput
from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error

from ..conftest import kernel_device_for
from .inputs import exact, model_call


@pytest.mark.parametrize(("spec", "limit"), [("dense", 0.005), ("dense:sdpa", 0.005), ("Sage", 0.03), ("sparse", 0.1)])
def test_each_method_on_this_machine(spec, limit):
    attention = Attention(spec)
    call = model_call(700, "cuda" if torch.cuda.is_available() else "cpu")
    before = call.q._base.clone()
    out = attention(call.q, call.k, call.v, q_transform=call.q_transform, k_transform=call.k_transform)
    assert relative_error(out, exact(call)) < limit
    assert out.dtype == call.q.dtype and torch.equal(call.q._base, before)
    assert attention.calls == {f"{attention.method}:{attention.provider}": 1} and not attention.notices
    assert (attention.density is not None) == (spec == "sparse")


def test_the_policy_sends_first_steps_and_layers_to_sage(cpu):
    attention = Attention("sparse", device=cpu, policy=SparsePolicy(dense_steps=1, dense_layers=2))
    call = model_call(130, "cpu")
    for step in range(3):
        for layer in range(5):
            attention(call.q, call.k, call.v, step=step, layer=layer)
    assert attention.calls == {"sage:torch": 9, "sparse:torch": 6}


@pytest.mark.parametrize(("spec", "advice"), [("sparse:h3gen", "use sparse:torch"), ("dense:cudnn", "use dense:sdpa")])
def test_a_named_provider_that_cannot_run_is_an_error(cpu, spec, advice):
    with pytest.raises(InputError, match=advice):
        Attention(spec, device=cpu)


@pytest.mark.parametrize(
    ("tokens", "device", "prefix", "cause"),
    [(9, "cpu", -200, "prefix of 0"), (9, "meta", 0, "must be on cpu, not meta"), (0, "cpu", 0, "no empty side")],
)
def test_a_call_that_would_leave_its_memory_is_refused(cpu, tokens, device, prefix, cause):
    q = torch.zeros(1, tokens, 1, 128)
    with pytest.raises(InputError, match=cause):
        Attention("sparse", device=cpu)(q, q, q.to(device), prefix=prefix)


@pytest.mark.parametrize("field", ["tau", "tau_rise"])
def test_a_threshold_must_be_a_number(field):
    with pytest.raises(InputError, match=f"{field} must be a finite"):
        SparsePolicy(**{field: torch.nan})


def test_clearing_the_counts_leaves_the_density_a_share(cpu):
    attention, qkv = Attention("sparse", device=cpu), torch.randn(3, 1, 9, 1, 128)
    for _ in range(2):
        attention.calls.clear()
        attention(*qkv)
    assert attention.density == 1


def test_a_bare_method_says_what_it_passed_over(cpu, monkeypatch, caplog):
    gpu = replace(cpu, arch="sm_89", kernel_fault="no C compiler")
    monkeypatch.setattr(interface, "find_device", lambda name: gpu)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    planned, alone = Attention("sage", device=gpu), Attention("sage", device="cuda")
    assert planned.provider == alone.provider == "torch" and caplog.messages == planned.notices
    assert "no C compiler" in caplog.messages[0] and "sage:torch runs instead" in caplog.messages[0]


def test_a_provider_that_gives_noise_is_never_chosen(cpu, monkeypatch):
    monkeypatch.setattr(reference, "attend", lambda call, device: AttentionOutput(torch.randn_like(call.q)))
    with pytest.raises(InputError, match="self-test was wrong"):
        Attention("sage", device=replace(cpu, name="a device with no cached result"))


def test_sparse_also_tests_the_kernel_of_its_dense_steps(cpu, monkeypatch):
    attend = reference.attend

    def wrong_when_dense(call, device):
        return AttentionOutput(torch.randn_like(call.q)) if call.selector is None else attend(call, device)

    monkeypatch.setattr(reference, "attend", wrong_when_dense)
    with pytest.raises(InputError, match="self-test was wrong"):
        Attention("sparse", device=replace(cpu, name="a device whose dense kernel is wrong"))


@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
def test_without_cuda_bindings_the_triton_loop_runs_with_a_note(arch, monkeypatch):
    device, choose = replace(kernel_device_for(arch), name="a GPU without cuda-bindings"), fused.choose_loop
    monkeypatch.setattr(
        fused, "choose_loop", lambda gpu, size: choose(replace(gpu, torch_device=torch.device("cuda")), size)
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delattr("h3gen.attention.kernels.cuda_loops", raising=False)
    for module in ("h3gen.attention.kernels.cuda_loops", "h3gen.engine.kernels.nvrtc"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    attention = Attention("sage", device=device, head_size=64)
    (notice,) = attention.notices
    assert attention.provider == "triton" and "cuda.bindings" in notice and "sage:triton runs instead" in notice


@pytest.mark.parametrize(
    ("arch", "first"), [("sm_90", "fa4"), ("sm_100", "fa4"), ("sm_120", "sdpa"), ("gfx1100", "sdpa")]
)
def test_dense_leaves_sdpa_only_where_another_leads(cpu, arch, first):
    assert providers._fastest_first("dense", replace(cpu, arch=arch), 128, torch.bfloat16)[0] == first


def test_dense_splits_by_heads_before_offsets_overflow(cpu, monkeypatch):
    call, strides = model_call(100, "cpu", heads=3), []
    expected, attend = exact(call), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(libraries, "MAX_OFFSET", 100 * 2 * 128)
    monkeypatch.setattr(
        libraries.F, "scaled_dot_product_attention", lambda *x: strides.append(x[2].stride(2)) or attend(*x)
    )
    assert relative_error(libraries.attend_sdpa(call, cpu).out, expected) < 0.005
    assert strides == [256, 128]


@pytest.mark.gpu
def test_dense_at_the_last_tokens_of_a_110000_token_call():
    call = model_call(110_000, "cuda", heads=56)
    got = Attention("dense")(call.q, call.k, call.v, q_transform=call.q_transform, k_transform=call.k_transform)
    last_head = replace(call, q=call.q[:, :, -1:], k=call.k[:, :, -1:], v=call.v[:, :, -1:])
    assert relative_error(got[:, -99:, -1:], exact(last_head, slice(-99, None))) < 0.01
