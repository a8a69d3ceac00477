"""A ComfyUI `models` folder as people have it, and files that are not what their flag takes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from .. import layouts
from ..layouts import fused_transformer, write

GENERATE = "--prompt", "a fox", "--size", "32x32", "--frames", 5, "--steps", 1, "-o", "clip.npy"
TRANSFORMER = "models/diffusion_models/minimax_h3_fl2va.safetensors"


@pytest.fixture(scope="module")
def exported(tiny_model, tmp_path_factory):
    return layouts.export_comfy(tiny_model, tmp_path_factory.mktemp("exported"))


@pytest.fixture
def refused(h3gen, exported):
    shutil.copytree(exported, "models")

    def check(*causes, words=()):
        run = h3gen(*GENERATE, "--model", "models", *words)
        assert (run.code, len(run.err.splitlines())) == (2, 1) and all(cause in run.err for cause in causes), run.err

    return check


def test_other_models_files_are_passed_over_and_ours_are_listed(h3gen, refused, tiny_model):
    text = layouts.cut_text_encoder(tiny_model)
    write(Path("models/text_encoders/qwen_3_4b.safetensors"), text | {"model.embed_tokens.weight": torch.ones(9, 48)})
    write(Path("models/diffusion_models/wan.safetensors"), {"blocks.0.ffn.0.weight": torch.ones(4, 4)})
    write(Path("models/vae/sdxl.safetensors"), {"post_quant_conv.weight": torch.ones(4, 4, 1, 1)})
    Path("models/vae/half of another.safetensors").write_text("cut")
    Path("models/vae/minimax_h3_audio_vae.safetensors").rename("models/vae/sound.SAFETENSORS")
    shutil.copy(TRANSFORMER, "models/diffusion_models/my blend.safetensors")
    refused("--transformer", "minimax_h3_fl2va.safetensors, diffusion_models/my blend.safetensors")

    assert h3gen(*GENERATE, "--model", ".", "--transformer", "my blend.safetensors").code == 0
    assert json.loads(Path("clip.npy.json").read_text())["model"]["transformer"].endswith("my blend.safetensors")


def test_a_name_that_fits_two_files_is_refused(refused):
    Path("models/diffusion_models/tuned").mkdir()
    shutil.copy(TRANSFORMER, "models/diffusion_models/tuned")
    refused("2 candidates", "diffusion_models/tuned/", words=["--transformer", Path(TRANSFORMER).name])


def test_a_lora_is_found_by_its_name_and_is_not_overwritten(h3gen, refused):
    factors = {"proj_out.lora_A.weight": torch.ones(1, 64), "proj_out.lora_B.weight": torch.ones(96, 1)}
    write(lora := Path("models/loras/styles/Ink.safetensors"), factors)
    assert h3gen(*GENERATE, "--model", ".", "--lora", "Ink.safetensors:0.5", "--lora", "styles/ink").code == 0
    applied = [(x["file"], x["strength"], x["modules"]) for x in json.loads(Path("clip.npy.json").read_text())["loras"]]
    assert applied == [(str(lora), 0.5, 1), (str(lora), 1, 1)]
    refused("not a latents file", words=["--lora", "ink", "--save-latents", lora])
    refused("no file chalk, here or in models/loras", words=["--lora", "chalk"])
    shutil.copy(lora, "models/loras")
    refused("--lora one of loras/Ink.safetensors, loras/styles/", words=["--lora", "ink"])


def test_one_shard_is_not_taken_for_the_whole(refused):
    shutil.copy(TRANSFORMER, "model-00001-of-00013.safetensors")
    refused("give its folder", words=["--transformer", "model-00001-of-00013.safetensors"])


def test_no_output_replaces_the_tokenizer(refused):
    refused("tokenizer.json", words=["--save-latents", "models/tokenizer/tokenizer.json"])


def test_the_missing_tokenizer_is_one_command_away(refused):
    shutil.rmtree("models/tokenizer")
    refused("h3gen download --only tokenizer --to models")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "pickle"),
    ],
)
def test_a_damaged_file_is_named(refused, damage, cause):
    damage(Path(TRANSFORMER))
    refused("minimax_h3_fl2va.safetensors", cause)


def test_a_pickle_is_named_only_where_there_is_nothing_else(refused):
    torch.save({"weight": torch.ones(1)}, "models/vae/minimax_h3_video_vae.pth")
    shutil.rmtree("models/tokenizer")
    refused("no tokenizer")
    Path("models/vae/minimax_h3_video_vae.safetensors").unlink()
    refused("minimax_h3_video_vae.pth", "pickle")


def test_a_missing_original_shard(refused, tiny_model):
    next(layouts.export_original(tiny_model, Path("FL2VA")).glob("transformer/*00002-of*")).unlink()
    refused("model-00002-of-00002.safetensors", words=("--transformer", "FL2VA/transformer"))


@pytest.mark.parametrize(
    ("flag", "file", "right"),
    [
        ("--transformer", "models/vae/minimax_h3_video_vae.safetensors", "--vae"),
        ("--vae", "models/vae/minimax_h3_audio_vae.safetensors", "--audio-vae"),
        ("--audio-vae", "models/text_encoders/qwen3vl_minimax_h3.safetensors", "--text-encoder"),
        ("--text-encoder", TRANSFORMER, "--transformer"),
        ("--transformer", "turbo.safetensors", "--lora"),
    ],
)
def test_a_file_in_the_wrong_role(refused, flag, file, right):
    write(Path("turbo.safetensors"), {"blocks.0.attn.qkv_proj.lora_A.weight": torch.ones(2, 64)})
    refused(Path(file).name, f"pass it as {right}, not as {flag}", words=(flag, file))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"final_layer.video_out.weight": torch.ones(32 * 96, 64)}, "PDD"),
        ({"blocks.1.attn.qkv_proj.weight": None, "blocks.1.attn.qkv_proj.u": torch.ones(768, 4)}, "HyperFlow-Flash"),
        ({"pixel_head.weight": torch.ones(4, 4)}, "would ignore, pixel_head.weight"),
        ({"audio_patch_proj.weight": None}, "is not H3's transformer"),
        ({"condition_proj.weight": torch.ones(64)}, "condition_proj.weight"),
        ({"rope.inv_freq": torch.ones(64)}, "RoPE"),
    ],
)
def test_a_look_alike(refused, tiny_model, changes, cause):
    write(
        Path("alike.safetensors"), {k: x for k, x in (fused_transformer(tiny_model) | changes).items() if x is not None}
    )
    refused("alike.safetensors", cause, words=("--transformer", "alike.safetensors"))


def test_no_output_replaces_a_weight_file(refused):
    refused("not a latents file", words=("--save-latents", TRANSFORMER))


def test_the_suggested_download_runs_as_printed(refused):
    shutil.rmtree("models/tokenizer")
    Path("models").rename("my models")
    refused('--to "my models"`' if os.name == "nt" else "--to 'my models'`", words=["--model", "my models"])


LISTING = """# Saved by Notepad
empty:
other_drive:
    base_path: ../drive
    unet: |
        weights/unet
        unplugged
    diffusion_models: weights/unet
    vae: ../ComfyUI/models/vae
    loras: styles
"""


@pytest.mark.parametrize("model", ["ComfyUI", "ComfyUI/models"])
def test_the_folders_of_extra_model_paths_are_searched(h3gen, exported, model):
    shutil.copytree(exported, "ComfyUI/models")
    Path("drive/weights").mkdir(parents=True)
    Path("ComfyUI/models/diffusion_models").rename("drive/weights/unet")
    factors = {"proj_out.lora_A.weight": torch.ones(1, 64), "proj_out.lora_B.weight": torch.ones(96, 1)}
    write(Path("drive/styles/ink.safetensors"), factors)
    Path("ComfyUI/extra_model_paths.yaml").write_text(LISTING, "utf-8-sig", newline="\r\n")
    run = h3gen(*GENERATE, "--model", model, "--lora", "ink")
    assert run.code == 0, run.err
    record = json.loads(Path("clip.npy.json").read_text())
    assert Path(record["model"]["transformer"]).samefile("drive/weights/unet/minimax_h3_fl2va.safetensors")
    assert record["loras"][0]["modules"] == 1
    assert h3gen(*GENERATE, "--model", model, "--save-latents", record["model"]["transformer"]).code == 2


@pytest.mark.parametrize("is_default", [False, True])
def test_of_two_files_with_one_name_comfyuis_choice_is_taken(h3gen, exported, is_default):
    shutil.copytree(exported, "models")
    shutil.copytree("models/diffusion_models", "elsewhere")
    Path("extra_model_paths.yaml").write_text(f"more:\n  is_default: {is_default}\n  diffusion_models: elsewhere\n")
    assert h3gen(*GENERATE, "--model", ".").code == 0
    taken = Path(json.loads(Path("clip.npy.json").read_text())["model"]["transformer"])
    assert taken.parent.name == ("elsewhere" if is_default else "diffusion_models")


@pytest.mark.parametrize(
    ("text", "cause"), [("a:\n\tvae: x", "line 2"), ("a: [b]", "section"), ("a:\n  vae: 3", "section")]
)
def test_a_broken_list_of_folders_is_named(refused, text, cause):
    Path("extra_model_paths.yaml").write_text(text)
    refused("extra_model_paths.yaml", cause)
