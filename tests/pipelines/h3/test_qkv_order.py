"""The order of a fused q, k and v comes from evidence or from the user, for transformers and for LoRAs."""

from dataclasses import replace

import pytest
import torch

from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error
from h3gen.engine.weights.checkpoint import RandomWeights
from h3gen.pipelines.h3.checkpoint import transformer_shapes
from h3gen.pipelines.h3.lora import H3Loras
from h3gen.pipelines.h3.model import H3Model
from h3gen.pipelines.h3.synthetic import TINY
from h3gen.pipelines.request import parse_lora

from ... import layouts
from ...layouts import fused_transformer, write
from ...quantisers import quantised

CPU = torch.device("cpu")
QKV = "blocks.1.attn.qkv_proj.weight"
MERGED = {"repo_id": "a/b", "partition": "FL2VA", "source_revision": "0"}
HEADS, EVEN, UNEVEN = 12, (1.0, 1.0, 1.0), (1.0, 1.1, 0.6)


def rows(scales, columns, order):
    """A matrix in stacked order whose q, k and v have these scales, and the same in `order`."""
    x = torch.randn(3, HEADS, 128, columns) * torch.tensor(scales).view(3, 1, 1, 1)
    x *= 1 + 0.1 * torch.rand(3, HEADS, 1, 1)
    return x.flatten(0, 2), (x.transpose(0, 1) if order == "interleaved" else x).flatten(0, 2).clone()


def transformer(path, flag="auto"):
    model = H3Model(None, {"transformer": path}, flag)
    return model.transformer[1].read(QKV, CPU), model.facts["qkv_evidence"], " ".join(model.file_notices)


def packed(state, scheme):
    if scheme:
        tensors, _ = quantised(QKV.removesuffix(".weight"), state[QKV], scheme)
        return state | tensors
    return state


@pytest.mark.parametrize(
    ("name", "scheme", "pruned", "metadata", "order", "evidence", "noted"),
    [
        ("a", None, False, {"qkv_layout": "interleaved"}, "interleaved", "metadata", False),
        ("a", None, False, MERGED, "interleaved", "merged original shards", True),
        ("a", "int8", False, MERGED | {"convrot_format": "comfy_quant_v1"}, "stacked", "WanGP", True),
        ("MiniMax-H3-FL2VA-pruned_rank8_bf16", None, True, None, "interleaved", "WanGP", True),
        ("minimax_h3_fl2va_bf16", "nf4", False, None, "interleaved", "unpruned bitsandbytes", True),
        ("a", "nf4", True, None, "stacked", "pruned bitsandbytes", True),
        ("a", "int8", True, None, "stacked", "ComfyUI", False),
        ("minimax_h3_ref2va_pruned_bf16", None, True, None, "stacked", "Comfy-Org", False),
        ("a", None, False, None, "stacked", "unknown origin", True),
    ],
)
def test_a_transformers_origin_gives_its_order(
    tiny_model, tmp_path, name, scheme, pruned, metadata, order, evidence, noted
):
    state = fused_transformer(tiny_model, order == "interleaved")
    state = packed(layouts.pruned(state, points=17) if pruned else state, scheme)
    weight, found, notices = transformer(write(tmp_path / f"{name}.safetensors", state, metadata=metadata))
    assert relative_error(weight, fused_transformer(tiny_model)[QKV]) < (0.15 if scheme else 1e-7)
    assert evidence in found and (f"taken to be {order}" in notices) == noted


def test_a_single_file_is_stacked_also_when_given_by_its_folder(tiny_model, tmp_path):
    write(tmp_path / "model.safetensors", state := fused_transformer(tiny_model))
    assert torch.equal(transformer(tmp_path)[0], state[QKV])


def many_heads(tiny_model, scales, order):
    state, (stacked, stored) = fused_transformer(tiny_model), rows(scales, 64, order)
    state |= {key: stored.clone() for key in state if "qkv_proj" in key}
    return state | {key: torch.randn(64, HEADS * 128) for key in state if "out_proj" in key}, stacked


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
@pytest.mark.parametrize("scales", [EVEN, UNEVEN])
def test_row_norms_tell_the_order_where_q_k_and_v_differ_in_scale(tiny_model, tmp_path, order, scales):
    state, stacked = many_heads(tiny_model, scales, order)
    weight, evidence, notices = transformer(write(tmp_path / "file.safetensors", state))
    assert ("norms" in evidence) == (scales == UNEVEN) == (not notices)
    assert torch.equal(weight, stacked) == (scales == UNEVEN or order == "stacked")


@pytest.mark.parametrize(
    ("name", "scales", "order", "scheme", "metadata"),
    [
        ("a", UNEVEN, "stacked", None, MERGED),
        ("a", UNEVEN, "interleaved", None, {"qkv_layout": "stacked"}),
        ("minimax_h3_fl2va_bf16", UNEVEN, "interleaved", None, None),
        ("a", EVEN, "stacked", "int8", MERGED),
    ],
)
def test_conflicting_evidence_is_refused_until_the_flag_settles_it(
    tiny_model, tmp_path, name, scales, order, scheme, metadata
):
    state, stacked = many_heads(tiny_model, scales, order)
    path = write(tmp_path / f"{name}.safetensors", packed(state, scheme), metadata=metadata)
    with pytest.raises(InputError, match=r"conflicts: .* against .*--qkv-layout stacked or --qkv-layout interleaved"):
        transformer(path)
    weight, evidence, notices = transformer(path, order.title())
    assert relative_error(weight, stacked) < 0.02 and (evidence, notices) == ("--qkv-layout", "")


def test_the_flag_overrules_the_evidence_with_a_note(tiny_model, tmp_path):
    path = write(tmp_path / "a.safetensors", state := fused_transformer(tiny_model), metadata=MERGED)
    weight, _, notices = transformer(path, "stacked")
    assert torch.equal(weight, state[QKV]) and "points to interleaved" in notices


CONFIG = replace(TINY.transformer, heads=HEADS)
PRUNED = replace(CONFIG, curve_points=9, time_width=8)
DIFFSYNTH, COMFYUI = "{}.lora_{}.default.weight", "diffusion_model.{}.lora_{}.weight"


def lora(path, spelling, scales, order, metadata=None, more=()):
    """Return a LoRA's change to q, k and v, in stacked order."""
    down, (stacked, up) = torch.randn(4, CONFIG.width), rows(scales, 4, order)
    modules = [(QKV.removesuffix(".weight"), down, up), *more]
    tensors = {spelling.format(name, side): x for name, *pair in modules for side, x in zip("AB", pair, strict=True)}
    write(path, tensors, metadata=metadata)
    return stacked @ down


def opened(spec, config=CONFIG):
    return H3Loras.opened([parse_lora(spec)], config, RandomWeights("model", transformer_shapes(config), torch.float32))


def change(loras):
    down, up = loras.factors(QKV, CPU)
    return up @ down


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
def test_a_diffsynth_lora_that_cannot_tell_is_refused_until_its_order_is_stated(tmp_path, order):
    expected = lora(path := tmp_path / "epoch-4.safetensors", DIFFSYNTH, EVEN, order)
    with pytest.raises(InputError, match=r"DiffSynth.* --lora \S+epoch-4.safetensors:0.5:stacked, .*:interleaved"):
        opened(f"{path}:0.5")
    loras = opened(f"{path}:0.5:{order}")
    assert relative_error(change(loras), expected / 2) < 1e-6 and not loras.notices
    assert loras.record()[0].items() >= {"qkv_layout": order, "qkv_evidence": "--lora"}.items()
    assert opened(f"{path}:stacked").identity != opened(f"{path}:interleaved").identity


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
@pytest.mark.parametrize(
    ("scales", "stated", "evidence"),
    [(UNEVEN, False, "row norms"), ((1.0, 0.0, 1.0), False, "blocks of zeros"), (EVEN, True, "metadata")],
)
def test_a_diffsynth_lora_may_tell_its_order(tmp_path, order, scales, stated, evidence):
    path = tmp_path / "a.safetensors"
    expected = lora(path, DIFFSYNTH, scales, order, {"qkv_layout": order} if stated else None)
    loras = opened(path)
    assert relative_error(change(loras), expected) < 1e-6 and loras.record()[0]["qkv_evidence"] == evidence


def test_a_diffsynth_lora_of_a_pruned_base_is_stacked(tmp_path):
    adaln = "blocks.0.adaln_proj.linear", torch.ones(4, 8), torch.ones(18 * CONFIG.width, 4)
    expected = lora(path := tmp_path / "a.safetensors", DIFFSYNTH, EVEN, "stacked", more=[adaln])
    assert relative_error(change(opened(path, PRUNED)), expected) < 1e-6


def test_a_lora_whose_weights_contradict_its_keys_is_refused(tmp_path):
    expected = lora(path := tmp_path / "a.safetensors", COMFYUI, UNEVEN, "interleaved")
    with pytest.raises(InputError, match=r"conflicts: interleaved \(row norms\) against stacked \(comfyui keys\)"):
        opened(path)
    assert relative_error(change(opened(f"{path}:interleaved")), expected) < 1e-6


def test_a_lora_with_no_fused_rows_needs_no_order(tmp_path):
    tensors = {DIFFSYNTH.format("blocks.0.mlp.fc2", x): torch.ones(s) for x, s in (("A", (4, 256)), ("B", (128, 4)))}
    path = write(tmp_path / "a.safetensors", tensors)
    assert not opened(path).notices and ":stacked is not used" in opened(f"{path}:stacked").notices[0]
