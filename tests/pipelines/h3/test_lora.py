import json
import re
import shutil
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine.numerics import relative_error
from h3gen.pipelines import Request, load

SMALL = Request(prompt="a fox", seed=3, size=(32, 32), frames=22, steps=2)
RANK, ALPHA = 4, 6.0
ORIGINAL = {
    "^transformer_blocks": "blocks",
    "refiner_blocks": "blocks",
    "^proj_in": "video_patch_proj",
    "^audio_proj_in": "audio_patch_proj",
    "^proj_out": "final_layer.video_out",
    "^audio_proj_out": "final_layer.audio_out",
    "context_embedder": "condition_proj",
    "norm_out": "final_layer.adaln_proj",
    "linear_1": "proj_in",
    "linear_2": "proj_out",
    "to_out.0": "out_proj",
    "to_q": "qkv_proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
}
SPELLINGS = {
    "diffusers": "transformer.{}.lora_{side}.weight",
    "peft": "{}.lora_{side}.default.weight",
    "comfyui": "diffusion_model.{}.lora_{side}.weight",
    "kohya": "lora_unet_{}.lora_{way}.weight",
    "diffsynth": "{}.lora_{side}.default.weight",
}


def random_lora(transformer, seed):
    """Draw the factors (A, B) for every linear of diffusers' model, AdaLN and the heads among them."""
    torch.manual_seed(seed)
    linears = {name: m.weight.shape for name, m in transformer.named_modules() if isinstance(m, torch.nn.Linear)}
    return {name: (torch.randn(RANK, k) / k**0.5, torch.randn(n, RANK) / 20) for name, (n, k) in linears.items()}


def as_original(lora, interleaved):
    for name, (a, b) in lora.items():
        if name.endswith("to_q"):
            downs, ups = zip(*(lora[name[:-1] + part] for part in "qkv"), strict=True)
            a, b = torch.cat(downs), torch.block_diag(*ups)
            if interleaved:
                b = b.view(3, -1, 128, 3 * RANK).transpose(0, 1).flatten(0, 2)
        elif name.endswith("ff.net.0.proj"):
            b = torch.cat(b.chunk(2)[::-1])
        for theirs, ours in ORIGINAL.items():
            name = re.sub(theirs, ours, name)
        if not name.endswith(("to_k", "to_v")):
            yield name, (a, b)


def styled(lora, style):
    """Return the tensors and the metadata of a LoRA's file in one trainer's style."""
    original, tensors = style not in ("diffusers", "peft"), {}
    for name, pair in as_original(lora, style == "diffsynth") if original else lora.items():
        name = name.replace(".", "_") if style == "kohya" else name
        for factor, side, way in zip(pair, "AB", ("down", "up"), strict=True):
            key = SPELLINGS[style].format(name, side=side, way=way)
            tensors[key] = factor.contiguous()
        if original:
            tensors[key.split(".lora_")[0] + ".alpha"] = torch.tensor(ALPHA * len(pair[0]) / RANK)
    return tensors, {"alpha": "99" if original else str(ALPHA)}


def written(path, lora, style="peft"):
    tensors, metadata = styled(lora, style)
    save_file(tensors, path, metadata)
    return path


def merged_by_hand(transformer, loras, diffs=()):
    transformer = deepcopy(transformer)
    for lora, strength in loras:
        for name, (a, b) in lora.items():
            transformer.get_submodule(name).weight += strength * ALPHA / RANK * b @ a
    for name, diff in diffs:
        transformer.get_parameter(name).add_(diff)
    return transformer


def latents(result):
    return torch.cat([result.latents.video.flatten(), result.latents.audio.flatten()])


@pytest.fixture(scope="module")
def pipeline(tiny_model):
    return load(tiny_model, precision="fp32")


@pytest.fixture(scope="module")
def lora(components):
    return random_lora(components["transformer"], 1)


@pytest.fixture(scope="module")
def run_merged(components, tiny_model, tmp_path_factory):
    def run(*changes):
        folder = tmp_path_factory.mktemp("merged")
        merged_by_hand(components["transformer"], *changes).save_pretrained(folder)
        return latents(load(tiny_model, transformer=folder, precision="fp32").generate(SMALL))

    return run


def test_each_style_equals_a_merge_by_hand_and_leaves_no_trace(pipeline, lora, run_merged, tmp_path):
    base, expected = pipeline.generate(SMALL), run_merged([(lora, 0.5)])
    assert relative_error(latents(base), expected) > 0.03
    for style in SPELLINGS:
        path = written(tmp_path / f"{style}.safetensors", lora, style)
        result = pipeline.generate(replace(SMALL, loras=[f"{path}:0.5"]))
        assert relative_error(latents(result), expected) < 1e-5, style
        (entry,) = result.record["loras"]
        assert entry["style"] == style.replace("peft", "diffusers")
        assert entry["modules"] == len(lora) - (0 if entry["style"] == "diffusers" else 10)
    for loras in ([], [f"{path}:0"]):
        after = pipeline.generate(replace(SMALL, loras=loras))
        assert torch.equal(latents(after), latents(base))
        assert [entry["modules"] for entry in after.record["loras"]] == [0] * len(loras)


@pytest.mark.parametrize("style", ["comfyui", "kohya", "diffsynth"])
def test_diffusers_reads_these_styles_as_they_are_written_here(lora, style):
    from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_minimax_h3_lora_to_diffusers as convert

    theirs = convert(styled(lora, style)[0])
    for name, (a, b) in lora.items():
        change = theirs[f"transformer.{name}.lora_B.weight"] @ theirs[f"transformer.{name}.lora_A.weight"]
        assert relative_error(change, ALPHA / RANK * b @ a) < 1e-6, name


def test_several_files_and_their_diffs_add_up(pipeline, components, lora, run_merged, tmp_path):
    other, model = random_lora(components["transformer"], 2), components["transformer"]
    names = ["norm_out.norm.weight", "proj_in.bias", "token_refiner.refiner_blocks.1.attn.norm_q.weight"]
    block = ["norm2.weight", "adaln_proj.linear.bias", "attn.to_k.weight", "ff.net.0.proj.weight"]
    names += [f"transformer_blocks.1.{name}" for name in block]
    diffs = {name: 0.1 * torch.randn_like(model.get_parameter(name)) for name in names}
    keyed = {name.replace(".weight", ".diff").replace(".bias", ".diff_b"): diff / 2 for name, diff in diffs.items()}
    save_file(keyed, tmp_path / "diffs.safetensors", {"alpha": "3"})
    first, second = written(tmp_path / "a.safetensors", lora), written(tmp_path / "b.safetensors", other, "kohya")
    request = replace(SMALL, loras=[first, f"{second}:-0.7", f"{tmp_path / 'diffs.safetensors'}:2"])
    expected = run_merged([(lora, 1), (other, -0.7)], diffs.items())
    for _ in range(2):  # the second time from kept weights
        result = pipeline.generate(request)
        assert relative_error(latents(result), expected) < 1e-5
        assert [(entry["modules"], entry["diffs"]) for entry in result.record["loras"]] == [(41, 0), (31, 0), (0, 7)]


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8", "mxfp8-emulated"])
def test_a_lora_moves_the_latents_alike_on_every_precision(pipeline, tiny_model, lora, tmp_path, precision):
    large = {name: pair for name, pair in lora.items() if re.match(r"transformer_blocks.\d.(attn|ff)", name)}
    request = replace(SMALL, loras=[written(tmp_path / "a.safetensors", large)])
    expected, found = (
        latents(model.generate(request)) - latents(model.generate(SMALL))
        for model in (pipeline, load(tiny_model, precision=precision))
    )
    assert 0.95 < found @ expected / (expected @ expected) < 1.05


def test_a_guessed_alpha_and_a_slower_gemm_are_told(tiny_model, lora, tmp_path):
    save_file(styled(lora, "peft")[0], tmp_path / "renamed.safetensors")
    request = replace(SMALL, steps=1, loras=[tmp_path / "renamed.safetensors"])
    record = load(tiny_model, precision="int8", device="cpu").generate(request).record
    assert list(record["linears"]) == ["int8-emulated"]
    assert all(words in " ".join(record["warnings"]) for words in ("states no alpha", "with a LoRA multiply in fp32"))


def test_a_turbo_file_sets_the_schedule_and_flags_override_it(h3gen, tiny_model, lora, tmp_path):
    path = written(tmp_path / "minimax_h3_fl2v_turbo_4step_v1.0_768p_bf16.safetensors", lora)
    words = ["--model", tiny_model, "--prompt", "a fox", "--size", "32x32", "--frames", 22, "--lora", path]

    def run(name, *flags):
        result = h3gen(*words, "-o", name, *flags)
        assert result.code == 0, result.err
        record = json.loads((tmp_path / f"{name}.json").read_text())
        assert any("made for 4 euler steps at shift 6" in warning for warning in record["warnings"])
        request = record["request"]
        assert sum(record["linears"].values()) == 12 * request["steps"]
        return [request[field] for field in ("steps", "shift", "audio_shift", "sampler")]

    assert run("a.npy") == [4, 6, 3, "euler"]
    flags = ["--steps", 3, "--shift", 5, "--audio-shift", 2, "--sampler", "res_multistep"]
    assert run("b.npy", *flags) == [3, 5, 2, "res_multistep"]


def test_a_lora_for_another_model_gets_one_line(h3gen, tmp_path):
    keys = [f"diffusion_model.blocks.0.self_attn.q.lora_{side}.weight" for side in "AB"]
    save_file({key: torch.ones(4, 4) for key in keys}, tmp_path / "wan.safetensors")
    result = h3gen("--model", "demo", "--prompt", "a fox", "--lora", "wan.safetensors")
    assert result.code == 2 and len(result.err.splitlines()) == 1
    assert "wan.safetensors" in result.err and keys[0] in result.err


def test_the_order_of_a_lora_named_within_the_model_reaches_the_run(h3gen, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "loras").mkdir()
    factors = {"A": torch.randn(RANK, 64), "B": torch.randn(768, RANK)}
    tensors = {f"blocks.0.attn.qkv_proj.lora_{side}.default.weight": x for side, x in factors.items()}
    save_file(tensors, model / "loras/ink.safetensors")
    words = "--model", model, "--prompt", "a fox", "--size", "32x32", "--frames", 5, "--steps", 1, "-o", "clip.npy"
    refused = h3gen(*words, "--lora", "ink")
    assert refused.code == 2 and ":stacked" in refused.err and ":interleaved" in refused.err
    assert h3gen(*words, "--lora", "ink:0.5:interleaved").code == 0
    (entry,) = json.loads((tmp_path / "clip.npy.json").read_text())["loras"]
    assert (entry["strength"], entry["qkv_layout"], entry["modules"]) == (0.5, "interleaved", 1)
