from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from h3gen.attention import sol, twin
from h3gen.attention.call import Call
from h3gen.attention.heads import HeadTransform
from h3gen.engine.numerics import relative_error
from h3gen.engine.timing import compile_clock

from ..conftest import kernel_device_for
from .inputs import exact, model_call

fused = pytest.importorskip("h3gen.attention.fused")
from h3gen.attention.kernels.operands import Form, make_operands  # noqa: E402
from h3gen.attention.kernels.prepare import round_heads  # noqa: E402


@pytest.fixture(
    scope="session", params=["sm_90", "sm_89", "sm_86"] if torch.cuda.is_available() else ["sm_89", "sm_86"]
)
def kernel_device(request):
    """The Hopper loop is CUDA C++, which has no interpreter."""
    return kernel_device_for(request.param)


def assert_matches_twin(call, device):
    before = call.q._base.clone()
    got, want = fused.attend(call, device), twin.attend(call, device)
    assert torch.equal(call.q._base, before)
    # The kernel rounds FP8 weights against the running maximum and the twin against the final one, so those
    # roundings differ. With fp16 weights the same code leaves only ties and the output's bf16.
    assert relative_error(got.out, want.out) < (0.02 if device.has_fp8 else 0.004)
    truth = exact(call)
    assert relative_error(got.out, truth) < 1.03 * relative_error(want.out, truth)
    return got, want


@pytest.mark.parametrize("rows", [2, 64, 65, 200, 321])
def test_sage_at_ragged_lengths(kernel_device, rows):
    assert_matches_twin(model_call(rows, kernel_device.where), kernel_device)


@pytest.mark.parametrize(("rows", "prefix"), [(40, 100), (715, 0), (900, 70)])
def test_sparse_at_ragged_lengths(kernel_device, rows, prefix):
    got, want = assert_matches_twin(model_call(rows, kernel_device.where, tau=1.0, prefix=prefix), kernel_device)
    assert got.density.item() == pytest.approx(want.density.item())
    assert rows < 64 or got.density < 0.7


@pytest.mark.parametrize("tau", [None, 1.0])
def test_outlier_channels(kernel_device, tau):
    assert_matches_twin(model_call(450, kernel_device.where, outliers=True, tau=tau), kernel_device)


def test_batches_of_small_heads(kernel_device):
    assert_matches_twin(model_call(400, kernel_device.where, batch=2, heads=3, size=64, tau=1.0), kernel_device)


@pytest.mark.parametrize(("heads", "size"), [(1, 64), (1, 128), (7, 128)])
def test_block_means_come_with_the_rounding_for_one_head_or_several(fp8_device, heads, size):
    call = model_call(70, fp8_device.where, heads=heads, size=size)
    keys = call.k_transform(call.k)[0].transpose(0, 1)
    for centre in (None, keys.mean(1)):
        want = sol.block_means(keys if centre is None else keys - centre[:, None])
        got = torch.full_like(want, torch.nan)
        round_heads(call.k, call.k_transform, centre, True, got)
        assert relative_error(got, want) < 2e-3  # each row is rounded to bf16


def test_a_tail_of_several_tiles(fp8_device):
    call = model_call(64 * 66 + 5, fp8_device.where, heads=1, size=32, tau=3.0)
    assert assert_matches_twin(call, fp8_device)[0].density < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("size", "tau"), [(64, 1.0), (128, 1.0), (128, None), (128, -1e9)])
def test_many_blocks_for_each_processor(fp8_device, dtype, size, tau):
    call = model_call(64 * 130 + 9, fp8_device.where, batch=2, heads=5, size=size, tau=tau, prefix=130)
    q, k, v = call.q._base.to(dtype).unbind(2)
    call = replace(call, q=q, k=k, v=v)
    got, _ = assert_matches_twin(call, fp8_device)
    assert got.out.dtype == dtype and torch.equal(got.out, fused.attend(call, fp8_device).out)


@pytest.mark.gpu
def test_a_sink_does_not_hide_the_other_keys(fp8_device):
    """One key outweighs each of the others by 2^16, and yet they hold a third of the weight."""
    q, k, v = torch.zeros(3, 1, 2**15, 1, 128, device=fp8_device.where, dtype=torch.bfloat16)
    q[..., 0], k[:, 0, :, 0], v[:, 1:] = 8, 15.6875, 1
    out = fused.attend(Call(q, k, v, HeadTransform(), HeadTransform()), fp8_device).out
    assert relative_error(out, torch.full_like(out, 1 / 3)) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("tau", [None, 1.0])
def test_other_prompt_lengths_compile_nothing(fp8_device, tau):
    def attend(tokens):
        fused.attend(model_call(2000 + tokens, fp8_device.where, tau=tau, prefix=tokens + 16), fp8_device)
        return compile_clock.kernels

    assert len({attend(tokens) for tokens in (512, 1, 63, 64, 65, 537)}) == 1


def test_values_past_the_range_of_fp16(kernel_device):
    call = model_call(400, kernel_device.where, tau=1.0)
    call.v[:, :, :, 5] *= 1e6
    call.v[:, :, :, 6] = 0
    got, want = fused.attend(call, kernel_device).out, twin.attend(call, kernel_device).out
    assert relative_error(got[..., 5], want[..., 5]) < 0.02
    assert relative_error(got[..., 6:], want[..., 6:]) < 0.02


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_nan_reaches_the_output(fp8_device, name):
    call = model_call(130, fp8_device.where)
    getattr(call, name)[0, 70, 0, 3] = torch.nan
    assert not fused.attend(call, fp8_device).out.isfinite().all()


def test_golden_route_and_output(kernel_device, test_data):
    golden = load_file(test_data / "golden/sol-attn/sol_attn_t1100.safetensors", device=str(kernel_device.where))
    plain = HeadTransform()
    call = Call(golden["q"], golden["k"], golden["v"], plain, plain, 1.0, 100)
    routes = make_operands(call, Form(torch.float16, torch.float16)).routes
    # Our prefix is exact as query too, and the golden's first block is not.
    assert torch.equal(routes.tail_bias[:, 1:, :18].isinf(), golden["route"][:, 1:].bool())
    out = fused.attend(call, kernel_device).out
    error = relative_error(out[:, 64:], golden["out_row_tail"][:, 64:])
    assert error < (0.02 if kernel_device.has_fp8 else 0.01)  # the nearest wrong answer is 0.039 away


@pytest.mark.parametrize("size", [64, 96, 128])
def test_norm_and_rope_for_dense_providers(fp8_device, size):
    call = model_call(130, fp8_device.where, batch=2, size=size)
    assert relative_error(call.k_transform.applied(call.k, fp8_device), call.k_transform(call.k)) < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tau", [None, 1.0])
def test_last_rows_of_a_110000_row_call(fp8_device, tau):
    call = model_call(110_000, fp8_device.where, heads=56, tau=tau, prefix=1000)
    got = fused.attend(call, fp8_device).out[:, -2 * sol.BLOCK :, -1:]
    last_head = replace(call, q=call.q[:, :, -1:], k=call.k[:, :, -1:], v=call.v[:, :, -1:])
    assert relative_error(got, twin.attend(last_head, fp8_device).out[:, -2 * sol.BLOCK :]) < 0.02
    dense = call.k_transform.applied(call.k, fp8_device)
    assert relative_error(dense[:, -99:, -1:], call.k_transform(last_head.k)[:, -99:]) < 2e-3
