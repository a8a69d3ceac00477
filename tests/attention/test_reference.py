from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from h3gen.attention import reference, sol
from h3gen.attention.blocks import block_means
from h3gen.engine.numerics import relative_error

from .inputs import exact, model_call


def lanes(x):
    return x[0].transpose(0, 1).float()


def test_sol_reproduces_the_golden(test_data):
    golden = load_file(test_data / "golden/sol-attn/sol_attn_t1100.safetensors")
    q, k, v = (lanes(golden[name]) for name in "qkv")
    mask = sol.select_blocks(block_means(q), block_means(k), 1.0, sinks=2, dense_queries=range(1, 2))
    assert torch.equal(mask, golden["route"].bool())
    assert relative_error(reference.block_attention(q, k, v, mask, None), lanes(golden["out_row_tail"])) < 5e-4


def test_a_very_negative_tau_is_dense(cpu):
    call = model_call(700, "cpu", tau=-1e9)
    q, k, v = lanes(call.q_transform(call.q)), lanes(call.k_transform(call.k)), lanes(call.v)
    mask = call.selector.mask(block_means(q), block_means(k), 0)
    assert relative_error(reference.block_attention(q, k, v, mask, None), lanes(exact(call))) < 1e-5
    sparse, sage = reference.attend(call, cpu), reference.attend(replace(call, selector=None), cpu)
    assert sparse.density == 1 and relative_error(sparse.out, sage.out) < 1e-3


def test_prefix_tokens_see_every_key(cpu):
    call = model_call(900, "cpu", tau=2.0, prefix=70)
    sparse, sage = reference.attend(call, cpu).out, reference.attend(replace(call, selector=None), cpu).out
    assert relative_error(sparse[:, :70], sage[:, :70]) < 1e-3
    assert relative_error(sparse[:, 128:], sage[:, 128:]) > 0.01


def test_the_work_is_skipped_not_masked(cpu):
    call, work = model_call(3000, "cpu", tau=1.5), []
    for selector in (call.selector, None):
        with FlopCounterMode(display=False) as counter:
            reference.attend(replace(call, selector=selector), cpu)
        work.append(counter.get_total_flops())
    assert work[0] < 0.3 * work[1]


def test_the_rotation_tames_outlier_channels(monkeypatch):
    call = model_call(600, "cpu", outliers=True)
    q, k, v = lanes(call.q_transform(call.q)), lanes(call.k_transform(call.k)), lanes(call.v)

    def error():
        return relative_error(reference.block_attention(q, k, v, None, reference.Int8Rounding()), lanes(exact(call)))

    rotated = error()
    monkeypatch.setattr(reference, "_rotate", lambda x: x)
    assert rotated < error() / 2


@pytest.mark.parametrize("size", [48, 96, 128])
def test_any_head_size(cpu, size):
    call = model_call(130, "cpu", size=size)
    assert relative_error(reference.attend(call, cpu).out, exact(call)) < 0.03


@pytest.mark.parametrize("width", [21, 37, 42])
def test_a_sample_of_the_keys_centres_them_as_well_as_all_do(width):
    """Keys follow their column in a frame, which the sample must not lock onto."""
    k = (5 * torch.randn(128) + torch.randn(width, 128) + torch.randn(900, width, 128)).flatten(0, 1)
    for tokens in (21 * 1024 + 21, len(k)):
        keys = k[:tokens]
        sample = keys[reference.centre_tokens(len(keys), k.device)]
        assert len(sample) < len(keys) / 15
        assert (keys - block_means(sample[None])[0].mean(0)).norm() < 1.005 * (keys - keys.mean(0)).norm()
