"""The optional packages, played by stand-ins with the signatures and the traps of the real ones."""

import sys
from dataclasses import replace

import pytest
import torch

from h3gen.attention import Attention, libraries, providers
from h3gen.attention.methods import PACKAGES
from h3gen.attention.providers import not_installed
from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error

from .inputs import exact, model_call

COMMON = """
import torch
def exact(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
"""
SAGE = """
def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **kwargs):
    assert tensor_layout == "NHD"
    k -= k.mean(1, keepdim=True)
    return exact(q, *(torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 64)) for x in (k, v)))
"""
XFORMERS = """
def memory_efficient_attention(q, k, v, attn_bias=None, p=0.0, scale=None, *, op=None):
    used.append(op)
    return exact(q, k, v) * (op[0] if op else 1)
used = []
"""
FILES = {
    "dense:fa2": {"flash_attn/flash_attn_interface.py": "flash_attn_func = exact"},
    "dense:fa3": {"flash_attn_interface.py": "flash_attn_func = exact"},
    "dense:fa4": {"flash_attn/cute/__init__.py": "def flash_attn_func(q, k, v): return exact(q, k, v), None"},
    "dense:xformers": {"xformers/ops/__init__.py": XFORMERS},
    "sage:sageattention": {"sageattention.py": SAGE},
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(files):
        for name, source in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(COMMON + source)
        monkeypatch.syspath_prepend(tmp_path)

    if any(not_installed(provider) is None for provider in PACKAGES.keys() - {"kitchen"}):
        pytest.skip("a real attention package is installed")
    yield write
    for name in [name for name in sys.modules if name.startswith(("flash_attn", "xformers", "sageattention"))]:
        del sys.modules[name]
    providers.fault.cache_clear()
    libraries._xformers_fa3.cache_clear()


@pytest.fixture
def gpu(cpu):
    return replace(cpu, arch="sm_90", name="H100")


@pytest.mark.parametrize("spec", FILES)
def test_each_package_is_called_rightly_and_changes_no_input(install, gpu, spec):
    install(FILES[spec])
    attention, call = Attention(spec, device=gpu), model_call(130, "cpu")
    before = call.q._base.clone()
    attention(call.q, call.k, call.v)
    out = attention(call.q, call.k, call.v, q_transform=call.q_transform, k_transform=call.k_transform)
    assert relative_error(out, exact(call)) < 0.01 and torch.equal(call.q._base, before)
    assert attention.calls == {spec: 2}


def test_fa4_is_preferred_and_is_not_mistaken_for_fa2(install, gpu):
    install(FILES["dense:fa4"])
    assert Attention("dense", device=gpu).provider == "fa4"
    with pytest.raises(InputError, match=r"not installed: pip install flash-attn.*use dense:sdpa.*dense:fa4"):
        Attention("dense:fa2", device=gpu)


def test_a_package_that_gives_noise_is_passed_over_aloud(install, gpu):
    install({"flash_attn/cute/__init__.py": "def flash_attn_func(q, k, v): return v", **FILES["dense:fa3"]})
    attention = Attention("dense", device=gpu)
    assert attention.provider == "fa3" and "dense:fa4" in attention.notices[0] and "wrong" in attention.notices[0]


@pytest.mark.parametrize(("factor", "op"), [(1, (1, None)), (2, None)])
def test_xformers_uses_fa3_only_where_that_is_right(install, gpu, factor, op):
    install(FILES["dense:xformers"] | {"xformers/ops/fmha/flash3.py": f"FwOp = {factor}"})
    Attention("dense:xformers", device=gpu)
    assert sys.modules["xformers.ops"].used[-1] == op


def test_a_pass_is_remembered_for_this_device_alone(install, gpu):
    install(FILES["dense:xformers"])
    tests = []
    for device in (gpu, gpu, replace(gpu, name="H200")):
        providers.fault.cache_clear()
        Attention("dense:xformers", device=device)
        tests.append(len(sys.modules["xformers.ops"].used))
    assert tests == [1, 1, 2]
