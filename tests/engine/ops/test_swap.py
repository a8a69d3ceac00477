import pytest
import torch
from torch import nn

from h3gen.engine import InputError, swap_linears
from h3gen.engine.numerics import relative_error

from ...other_models import florence, flux, run_florence, run_flux


def one_layer(bias=True):
    model = nn.Sequential(nn.Linear(64, 96, bias)).requires_grad_(False)
    if bias:
        model[0].bias.normal_()
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [True, False])
def test_any_rank_keeps_its_shape_and_dtype(dtype, bias):
    model = one_layer(bias).to(dtype)
    inputs = [torch.randn(*shape, 128).to(dtype)[..., ::2] for shape in [(), (5,), (2, 3, 7), (2, 0)]]
    stock, swap = [model(x) for x in inputs], swap_linears(model, min_width=64)
    for x, expected in zip(inputs, stock, strict=True):
        torch.testing.assert_close(model(x), expected, atol=0.05, rtol=0)
    assert (swap.swapped, swap.calls) == (1, {"int8": 3})
    assert not list(model.parameters())


def test_autocast_changes_only_the_output_dtype():
    model, x = one_layer(), torch.randn(20, 64)
    swap_linears(model, min_width=64)
    expected = model(x).bfloat16()
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), expected, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["int8", "mxfp8-emulated"])
def test_flux(precision):
    model = flux()
    stock, swap = run_flux(model), swap_linears(model, precision, min_width=64, skip=["*norm*", "time_text_embed.*"])
    assert 1e-4 < relative_error(run_flux(model), stock) < 0.05
    assert (swap.swapped, swap.calls) == (17, {precision: 17})


def test_florence_keeps_its_tied_head():
    model = florence()
    stock, swap = run_florence(model), swap_linears(model, min_width=64)
    assert 1e-4 < relative_error(run_florence(model), stock) < 0.05
    assert (swap.swapped, swap.kept["tied"], swap.calls) == (16, 1, {"int8": 16})


def test_what_stays_is_counted_and_a_shared_layer_is_swapped_everywhere():
    shared, hooked = nn.Linear(64, 64), nn.Linear(64, 64)
    hooked.register_forward_hook(lambda *_: None)
    others = [hooked, nn.Linear(64, 32), nn.Linear(64, 65), nn.MultiheadAttention(64, 1), nn.Linear(64, 64)]
    model = nn.ModuleList([shared, shared, *others])
    swap = swap_linears(model, min_width=64, skip="6")
    assert (swap.swapped, swap.kept) == (1, dict.fromkeys(["hooked", "small", "ragged", "subclass", "skipped"], 1))
    assert model[0] is model[1] is not shared
    assert list(model[2:]) == others


def test_a_slower_scheme_is_announced(caplog):
    swap_linears(one_layer(), "fp8", min_width=64)
    assert "no FP8 GEMM" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_width": 65}, "no nn.Linear to swap"),
        ({"precision": "bf16"}, "unknown 8-bit precision"),
        ({"precision": "mxfp8"}, "mxfp8-emulated"),
        ({"skip": ["typo"]}, "matches no linear"),
        ({"device": "abacus"}, "unknown device"),
    ],
)
def test_bad_input_leaves_the_model_alone(options, message):
    model = one_layer()
    with pytest.raises(InputError, match=message):
        swap_linears(model, **{"min_width": 64} | options)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.state_dict(), "save the model before"),
        (lambda model: model(torch.randn(2, 64, requires_grad=True)), "no gradient"),
        (lambda model: model(torch.randn(2, 64, device="meta")), "cannot move"),
        (lambda model: model(torch.randn(2, 128)), "end in 64"),
    ],
)
def test_what_a_swapped_layer_cannot_do_is_an_error(use, message):
    model = one_layer()
    swap_linears(model, min_width=64)
    with pytest.raises(InputError, match=message):
        use(model)
