"""LoKr, LoHa and DoRA, against a merge in fp64 by their papers' formulas."""

import itertools
import json
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from h3gen.engine.numerics import relative_error
from h3gen.engine.ops import lora
from h3gen.engine.ops.formats import Format, as_packed, dequantize, quantize
from h3gen.engine.ops.linear import Linear
from h3gen.engine.ops.precision import plain_scheme
from h3gen.engine.runtime.device import find_device
from h3gen.engine.runtime.memory import Footprint
from h3gen.pipelines import load
from h3gen.pipelines.h3 import cost
from h3gen.pipelines.h3.lora import H3Loras
from h3gen.pipelines.h3.model import H3Model
from h3gen.pipelines.h3.weights import H3Weights, linear_keys
from h3gen.pipelines.pipeline import runner_of
from h3gen.pipelines.request import LoraSpec

from ... import ltx2_models
from ...layouts import fused_transformer, write
from ...quantisers import quantised
from ..h3.test_lora import SMALL, latents
from ..ltx2 import test_lora as ltx2

CPU = torch.device("cpu")
KINDS = "lokr", "lokr-factored", "loha", "dora", "dora-columns", "dora-lokr"
RANK, ALPHA = 3, 6.0


def adapter(kind, weight, size=0.1):
    """Return a module's tensors by their endings, and the change that they make, about `size` of the weight."""
    weight = weight.detach().double()
    (n, k), unit = weight.shape, size * weight.std()

    def normal(*shape):
        return torch.randn(shape, dtype=torch.float64)

    if kind in ("lokr", "dora-lokr"):  # whole matrices take no alpha, which some trainers save as infinity
        tensors = {"lokr_w1": normal(2, 4), "lokr_w2": unit * normal(n // 2, k // 4), "alpha": torch.tensor(torch.inf)}
        change = torch.kron(tensors["lokr_w1"], tensors["lokr_w2"])
    else:
        if kind == "lokr-factored":
            a, b, c, d = normal(2, RANK), normal(RANK, 4), unit / 6 * normal(n // 2, RANK), normal(RANK, k // 4)
            tensors, product = (
                {"lokr_w1_a": a, "lokr_w1_b": b, "lokr_w2_a": c, "lokr_w2_b": d},
                torch.kron(a @ b, c @ d),
            )
        elif kind == "loha":
            a, b, c, d = normal(n, RANK), normal(RANK, k), unit / 6 * normal(n, RANK), normal(RANK, k)
            tensors, product = {"hada_w1_a": a, "hada_w1_b": b, "hada_w2_a": c, "hada_w2_b": d}, (a @ b) * (c @ d)
        else:
            up, down = unit / 4 * normal(n, RANK), normal(RANK, k)
            tensors, product = {"lora_up.weight": up, "lora_down.weight": down}, up @ down
        tensors["alpha"], change = torch.tensor(ALPHA), ALPHA / RANK * product
    if kind.startswith("dora"):
        axis = 0 if kind == "dora-columns" else 1
        lengths = weight.norm(dim=axis, keepdim=True)
        tensors["dora_scale"] = lengths * (1 + size * normal(*lengths.shape))
        change = tensors["dora_scale"] * torch.nn.functional.normalize(weight + change, dim=axis) - weight
    return {name: x.float() for name, x in tensors.items()}, change.float()


def adapted(model, prefix, strength):
    """Merge an adapter into the model, with each kind in turn on its linears, and return the adapter's tensors."""
    tensors = {}
    linears = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    for number, (name, layer) in enumerate(linears):
        module, change = adapter(KINDS[(number + number // len(KINDS)) % len(KINDS)], layer.weight)
        tensors |= {f"{prefix}{name}.{ending}": x for ending, x in module.items()}
        layer.weight.data += strength * change
    return tensors, len(linears)


def test_every_linear_of_h3_takes_them(components, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "SLICE", 3000)
    tensors, count = adapted(transformer := deepcopy(components["transformer"]), "transformer.", 0.7)
    transformer.save_pretrained(tmp_path / "merged")
    expected = latents(load(tiny_model, transformer=tmp_path / "merged", precision="fp32").generate(SMALL))
    pipeline, path = load(tiny_model, precision="fp32"), write(tmp_path / "a.safetensors", tensors)
    assert relative_error(latents(pipeline.generate(SMALL)), expected) > 0.01  # and its tables are now cached
    result = pipeline.generate(replace(SMALL, loras=[f"{path}:0.7"]))
    assert relative_error(latents(result), expected) < 1e-5
    assert [(entry["modules"], entry["merged"]) for entry in result.record["loras"]] == [(count, count)]


def test_every_linear_of_ltx2_takes_them(ltx2_folder, tmp_path):
    components, request = ltx2_models.tiny_components("2.5"), replace(ltx2.SMALL, stages=1)
    tensors = {}
    for name in "transformer", "connectors":
        tensors |= adapted(components[name], f"{name}.", 0.7)[0]
    expected = ltx2.generate(ltx2_models.save(components, tmp_path / "merged"), request).latents
    path = write(tmp_path / "a.safetensors", tensors)
    base = ltx2.generate(ltx2_folder("2.5"), request)  # whose text is then in the cache
    result = ltx2.generate(ltx2_folder("2.5"), replace(request, loras=[f"{path}:0.7"]))
    assert ltx2.distance(result.latents, expected) < 1e-4 < 0.01 < ltx2.distance(base.latents, expected)


def has_the_samples_base(pipeline, test_data):
    """A DoRA's diff depends on the base weight: with it, each row has the length that the DoRA states."""
    weight = runner_of(pipeline).model.transformer[1].read("blocks.1.attn.out_proj.weight", CPU)
    (diff,) = load_file(test_data / "inputs/dora-as-diff.safetensors").values()
    lengths = load_file(test_data / "inputs/dora.safetensors")["lora_unet_blocks_1_attn_out_proj.dora_scale"]
    return relative_error((weight + diff).norm(dim=1, keepdim=True), lengths) < 1e-4


@pytest.mark.parametrize("name", ["lokr", "dora"])
def test_the_sample_files_equal_their_diffs(test_data, name):
    pipeline = load("synthetic:tiny", precision="fp32")
    if name == "dora" and not has_the_samples_base(pipeline, test_data):
        assert torch.__version__ < (2, 13), "the synthetic model's weights have changed"
        pytest.skip("this torch draws other synthetic weights than those that the DoRA's diff was made for")
    base, found, expected = (
        latents(
            pipeline.generate(replace(SMALL, steps=1, loras=[test_data / f"inputs/{x}.safetensors" for x in files]))
        )
        for files in ([], [name], [f"{name}-as-diff"])
    )
    assert relative_error(found - base, expected - base) < 0.01  # one diff is stored in bf16


QKV = "blocks.0.attn.qkv_proj"


def opened(tiny_model, path, *specs):
    config, weights = H3Model(str(tiny_model), {"transformer": path} if path else {}, "stacked").transformer
    return config, weights, H3Loras.opened([LoraSpec(*spec) for spec in specs], config, weights)


@pytest.mark.parametrize("kind", KINDS)
def test_interleaved_rows_and_several_files(tiny_model, tmp_path, kind):
    stacked, interleaved = (fused_transformer(tiny_model, x)[f"{QKV}.weight"] for x in (False, True))
    (first, change), (second, other) = adapter(kind, interleaved), adapter("dora", stacked)
    paths = [
        write(tmp_path / f"{n}.safetensors", x, f"lycoris_{QKV.replace('.', '_')}.")
        for n, x in enumerate((first, second))
    ]
    _, weights, loras = opened(tiny_model, None, (paths[0], 1.0, "interleaved"), (paths[1], -0.5))
    expected = change.unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2) - 0.5 * other
    assert relative_error(loras.read(weights, f"{QKV}.weight", CPU) - stacked, expected) < 1e-5


@pytest.mark.parametrize("magnitude", ["lora_magnitude_vector", "magnitude"])  # the second is ai-toolkit's
def test_pefts_spellings_and_its_scale_of_a_whole_lokr(tiny_model, tmp_path, magnitude):
    state = fused_transformer(tiny_model)
    lokr, first = adapter("lokr", state["blocks.0.mlp.fc1.weight"])
    dora, second = adapter("dora", state["blocks.0.mlp.fc2.weight"])
    tensors = {f"blocks.0.mlp.fc1.{name}": lokr[name] for name in ("lokr_w1", "lokr_w2")}
    write(tmp_path / "lokr/adapter_model.safetensors", tensors, "base_model.model.")
    config = {"peft_type": "LOKR", "r": 8, "alpha": 6, "rank_pattern": {"fc1": 2}}
    (tmp_path / "lokr/adapter_config.json").write_text(json.dumps(config))
    names = {"lora_A.weight": "lora_down.weight", "lora_B.weight": "lora_up.weight"}
    tensors = {ours: dora[theirs] for ours, theirs in names.items()} | {magnitude: dora["dora_scale"][:, 0]}
    write(tmp_path / "dora.safetensors", tensors, "base_model.model.blocks.0.mlp.fc2.", {"lora_alpha": str(ALPHA)})
    _, weights, loras = opened(tiny_model, None, (tmp_path / "lokr", 1.0), (tmp_path / "dora.safetensors", 1.0))
    for key, expected in ("blocks.0.mlp.fc1.weight", 3 * first), ("blocks.0.mlp.fc2.weight", second):
        assert relative_error(loras.read(weights, key, CPU) - state[key], expected) < 1e-5


@pytest.mark.parametrize("kind", ["lokr", "loha", "dora"])
@pytest.mark.parametrize(
    ("encoding", "precision"),
    [
        *((None, precision) for precision in ("bf16", "int8", "fp8")),
        *((encoding, "auto") for encoding in ("int8", "fp8", "mxfp8", "nvfp4", "nf4")),
        ("int8", "int8"),
        ("mxfp8", "bf16"),
        ("fp8", "mxfp8-emulated"),
    ],
)
def test_a_change_far_under_the_weights_rounding_step_is_kept(tiny_model, tmp_path, encoding, precision, kind):
    """Rounding a merged weight back to the format that it came in would leave nothing of these changes."""
    state, key, device = fused_transformer(tiny_model), f"{QKV}.weight", find_device("auto")
    state[key] = state[key].bfloat16()
    state |= quantised(QKV, state[key].float(), encoding)[0] if encoding else {}
    path = write(tmp_path / "base.safetensors", state)
    base = opened(tiny_model, path)[1].read(key, CPU).float()
    rounds_once = not encoding and precision != "bf16"  # which adds noise of its own, so the change must stand out
    tensors, change = adapter(kind, base, 0.01 if rounds_once else 0.001)
    config, weights, loras = opened(tiny_model, path, (write(tmp_path / "a.safetensors", tensors, f"{QKV}."), 1.0))
    planned = H3Weights.planned(config, weights, precision, loras, device)
    linear, x = planned.linears("blocks.0")[0].map(torch.clone), torch.eye(base.shape[1], device=device.torch_device)
    if rounds_once:
        format = planned.schemes[key].weights
        found, before = dequantize(linear._weight).cpu(), dequantize(quantize(base, format))
        assert relative_error(found, base + change) < 1.05 * relative_error(before, base)
    else:
        plain = Linear(as_packed(weights.stored(key, device.torch_device)), plain_scheme(linear.takes), device)
        found, before = (layer(x).T.float().cpu() for layer in (linear, plain))
        assert linear.takes in (Format.FP32, Format.BF16)
        if encoding:
            held = []
            linear.map(lambda tensor: held.append(tensor.nbytes))
            plain.map(lambda tensor: held.append(-tensor.nbytes))
            assert sum(held) == loras.merge_bytes(key, planned.schemes[key]) > 0
    kept = ((found - before) * change).sum() / change.square().sum()
    assert 0.9 < kept < 1.1


def test_a_quantised_file_takes_them_offloaded_and_in_chunks(tiny_model, tmp_path, monkeypatch):
    state, tensors = fused_transformer(tiny_model), {}
    file, merged = dict(state), dict(state)
    encodings, kinds = itertools.cycle(["int8", "nf4", "mxfp8", "nvfp4-awq", "fp8"]), itertools.cycle(KINDS)
    for name in (key.removesuffix(".weight") for n in range(3) for key in linear_keys(f"blocks.{n}")):
        stored, decoded = quantised(name, state[f"{name}.weight"], next(encodings))
        module, change = adapter(next(kinds), decoded)
        file, merged[f"{name}.weight"] = file | stored, decoded + change
        tensors |= {f"diffusion_model.{name}.{ending}": x for ending, x in module.items()}
    paths = [write(tmp_path / f"{n}.safetensors", x) for n, x in enumerate((file, merged, tensors))]
    expected = load(tiny_model, transformer=paths[1], device="cpu").generate(SMALL)
    monkeypatch.setattr(Footprint, "within", lambda stage, _: replace(stage, offloaded=len(stage.layers)))
    monkeypatch.setattr(cost, "PIECE_BYTES", 200_000)
    result = load(tiny_model, transformer=paths[0], device="cpu").generate(replace(SMALL, loras=paths[2:]))
    assert relative_error(latents(result), latents(expected)) < 1e-5
    assert (result.record["memory"]["streamed_blocks"], result.record["memory"]["head_groups"]) == (3, 2)
    assert any("added to nf4 weights as they are decoded" in warning for warning in result.record["warnings"])
