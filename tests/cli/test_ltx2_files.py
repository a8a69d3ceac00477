"""LTX-2's files as people have them, through the command."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from h3gen.pipelines import Request, load

from ..ltx2_layouts import export_comfy, export_single, export_split

pytestmark = pytest.mark.usefixtures("no_model")

GENERATE = "--prompt", "a red fox", "--seed", 1, "--steps", 1, "--size", "64x64", "--frames", 9
TRANSFORMER = "models/diffusion_models/ltx-2.5-22b-distilled-transformer-bf16.safetensors"


def clip(h3gen, name, *words):
    run = h3gen(*words, "-o", f"{name}.npy")
    assert run.code == 0, run.err
    return np.load(f"{name}.npy")


@pytest.mark.parametrize(("version", "export"), [("2.0", export_comfy), ("2.3", export_single)])
def test_another_layout_gives_the_same_clip(h3gen, ltx2_folder, version, export):
    export(ltx2_folder(version), Path("models"), version)
    ours = clip(h3gen, "ours", *GENERATE, "--stages", 2, "--model", "models", "--save-latents", "l.safetensors")
    assert np.array_equal(ours, clip(h3gen, "folder", *GENERATE, "--stages", 2, "--model", ltx2_folder(version)))
    assert np.array_equal(ours, clip(h3gen, "again", "decode", "l.safetensors", "--model", "models"))
    model = json.loads(Path("ours.npy.json").read_text())["model"]
    assert [model[key] for key in ("family", "version", "layout")] == ["ltx2", version, "original"]


def test_h3s_tokenizer_in_a_shared_folder_is_never_taken_for_gemmas(h3gen, ltx2_folder, tiny_model):
    export_comfy(ltx2_folder("2.3"), Path("models"), "2.3")
    alone = clip(h3gen, "alone", *GENERATE, "--model", "models")
    shutil.copytree(tiny_model / "tokenizer", "models/tokenizer")
    assert np.array_equal(alone, clip(h3gen, "shared", *GENERATE, "--model", "models"))
    Path("models/text_encoders/gemma-3/tokenizer.json").unlink()
    run = h3gen(*GENERATE, "--model", "models")
    assert run.code == 2 and "is Qwen's" in run.err and "--tokenizer" in run.err


def test_one_file_and_gemma_are_a_model(h3gen, ltx2_folder):
    (file,) = export_single(ltx2_folder("2.3"), Path("models"), "2.3").glob("*distilled*")
    words = *GENERATE, "--text-encoder", "models/gemma-3-12b-it"
    ours = clip(h3gen, "a", *words, "--transformer", file, "--save-latents", "l.safetensors")
    assert np.array_equal(ours, clip(h3gen, "b", *words, "--model", file))
    assert np.array_equal(ours, clip(h3gen, "c", "decode", "l.safetensors", "--vae", file))


@pytest.fixture
def refused(h3gen, ltx2_folder):
    export_split(ltx2_folder("2.5"), Path("models"))

    def check(*causes, words=()):
        run = h3gen(*GENERATE, "--model", "models", *words)
        assert (run.code, len(run.err.splitlines())) == (2, 1) and all(cause in run.err for cause in causes), run.err

    return check


def test_a_renamed_transformer_takes_a_recipe(h3gen, refused):
    Path(TRANSFORMER).rename("models/diffusion_models/mine.safetensors")
    refused("--recipe dev or --recipe distilled")
    clip(h3gen, "clip", *GENERATE, "--model", "models", "--recipe", "distilled")


def test_the_wrong_gemma(refused, ltx2_folder):
    refused("Gemma", words=["--text-encoder", ltx2_folder("2.3") / "text_encoder"])


def test_the_diffusion_vae_alone_also_encodes(h3gen, refused):
    Path("models/vae/ltx-2.5-video-vae-conv-bf16.safetensors").unlink()
    refused("--decoder diffusion")
    clip(h3gen, "clip", *GENERATE, "--model", "models", "--decoder", "diffusion", "--stages", 2)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [("latent_upscale_models", "--upsampler"), ("text_encoders", "gemma4-12b-with-proj"), ("vae", "--vae")],
)
def test_a_missing_component(refused, folder, cause):
    shutil.rmtree(f"models/{folder}")
    refused(cause, words=["--stages", 2])


@pytest.mark.parametrize("file", ["*transformer*", "gemma4*", "*conv*", "*audio*", "*upscaler*"])
def test_a_download_that_was_cut_off(refused, file):
    (path,) = Path("models").glob(f"*/{file}")
    path.write_bytes(path.read_bytes()[:-9])
    refused(path.name, "cut off", words=["--stages", 2])


def test_no_output_replaces_a_weight_file(refused):
    refused("is not a latents file", words=["--save-latents", next(Path("models/latent_upscale_models").iterdir())])


def test_a_model_file_that_was_cut_off_is_named_as_such(refused):
    Path("mine.safetensors").write_bytes(Path(TRANSFORMER).read_bytes()[:-100])
    refused("cut off", words=["--model", "mine.safetensors"])


def test_a_folder_without_connectors(refused, ltx2_folder):
    shutil.copytree(ltx2_folder("2.5"), "folder", ignore=shutil.ignore_patterns("connectors"))
    refused("has no connectors", words=["--model", "folder"])


def test_a_flag_may_name_a_saved_pipeline(h3gen, ltx2_folder):
    shutil.copytree(ltx2_folder("2.3"), "model")
    want = clip(h3gen, "want", *GENERATE, "--model", "model", "--stages", 2)
    Path("pipeline").mkdir()
    Path("pipeline/model_index.json").write_text("{}")
    for name in "latent_upsampler", "transformer":
        Path("model", name).rename(Path("pipeline", name))
    flags = "--upsampler", "pipeline", "--transformer", "pipeline", "--recipe", "distilled"
    assert np.array_equal(want, clip(h3gen, "ours", *GENERATE, "--model", "model", "--stages", 2, *flags))


def test_an_upsampler_that_is_not_used_is_named(h3gen, ltx2_folder):
    run = h3gen(*GENERATE, "--model", ltx2_folder(), "--upsampler", ltx2_folder() / "latent_upsampler", "-o", "a.npy")
    assert run.code == 0 and "--upsampler is not used" in run.err


@pytest.mark.parametrize(("maker", "other"), [("2.0", "2.3"), ("2.5", "2.0")])
def test_saved_latents_refuse_the_vae_of_another_latent_space(h3gen, ltx2_folder, maker, other):
    clip(h3gen, "made", *GENERATE, "--model", ltx2_folder(maker), "--save-latents", "l.safetensors")
    for words in ("decode", "--model", ltx2_folder(other)), ("validate-vae", "--vae", ltx2_folder(other) / "vae"):
        run = h3gen(*words, "l.safetensors")
        assert (run.code, len(run.err.splitlines())) == (2, 1) and f"latents of LTX-{maker}" in run.err, run.err


def test_each_recipe_in_a_folder_of_two_versions_has_its_own_decoders(ltx2_folder, tmp_path):
    export_comfy(ltx2_folder("2.3"), export_comfy(ltx2_folder("2.0"), tmp_path, "2.0"), "2.3")
    (old,) = tmp_path.glob("diffusion_models/ltx-2.0-*")
    old.rename(old.with_name("ltx-2.0-dev_transformer_only.safetensors"))
    request = Request(prompt="a red fox", seed=1, steps=1, size="64x64", frames=9, recipe="dev")
    alone, shared = load(tmp_path, device="cpu").generate(request), load(tmp_path, device="cpu")
    assert shared.generate(replace(request, recipe="distilled")).latents.version == "2.3"
    assert alone.latents.version == "2.0"
    for clip in shared.decode(alone.latents), shared.generate(request):
        assert np.array_equal(clip.frames, alone.frames) and np.array_equal(clip.sound, alone.sound)
