import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from h3gen.vae.decoder import Chunk
from h3gen.vae.h3.fast import FastDecoder
from h3gen.vae.h3.preview import preview_shapes


@pytest.fixture
def latents(tmp_path):
    save_file({"video": torch.randn(24, 7, 5, 6)}, tmp_path / "l.safetensors")
    return tmp_path / "l.safetensors"


@pytest.fixture
def fast_file(test_data, tmp_path, monkeypatch):
    monkeypatch.delenv("H3GEN_MODEL")
    return shutil.copy(test_data / "golden/fast-vae/vae_fast/fast_h3_vae_noncausal_24l.safetensors", tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("decoder", ["fast", "Fast-Ref"])
def test_a_bare_fast_vae_with_no_model_gives_the_golden_clip(h3gen, test_data, fast_file, decoder):
    case = load_file(test_data / "golden/fast-vae/case_a.safetensors")
    save_file({"video": case["latent"]}, "a.safetensors")
    run = h3gen(
        "decode", "a.safetensors", "--decoder", decoder, "--fast-vae", fast_file, "--precision", "fp32", "-o", "a.npy"
    )
    assert run.code == 0 and read("a.npy.json")["decoder"]["name"] == decoder.lower()
    assert np.abs(np.load("a.npy").astype(int) - case["frames_u8"].numpy()).max() <= 1


def test_validate_times_and_compares_every_decoder(h3gen, latents):
    run = h3gen(
        "validate-vae", latents, "--repeat", 2, "--decoder-precision", "int8", "--min-psnr", 40, "--json", "v.json"
    )
    report = read("v.json")
    assert run.code == 0 and report["passed"] and "fast / fast-ref" in run.out
    assert list(report["decoders"]) == ["fast", "fast-ref", "full", "full-int8", "preview"]
    assert all(row["seconds"] > 0 and row["peak_bytes"] > 0 for row in report["decoders"].values())
    first = report["comparisons"][0]
    assert 40 < first["worst_region"]["psnr"] <= first["worst_frame"]["psnr"] <= first["overall"]["psnr"] < 70
    assert 0.99 < first["overall"]["ssim"] < 1
    assert h3gen("validate-vae", latents, "--repeat", 1, "--decoder-precision", "int8", "--min-psnr", 70).code == 1


def test_validate_without_the_full_vae_says_so(h3gen, latents, fast_file):
    run = h3gen("validate-vae", latents, "--fast-vae", fast_file, "--repeat", 1, "--json", "v.json")
    assert run.code == 0 and "no full VAE" in run.err
    assert [row["against"] for row in read("v.json")["comparisons"]] == ["fast-ref"]


def test_an_unrelated_fast_vae_fails_validation_and_auto(h3gen, latents, fast_file, tiny_model):
    both = (latents, "--model", tiny_model, "--fast-vae", fast_file)
    run = h3gen("validate-vae", *both, "--repeat", 1)
    assert run.code == 1 and "FAILED fast against full" in run.out and "FAILED fast against fast-ref" not in run.out

    run = h3gen("decode", *both, "--decoder", "auto", "-o", "auto.npy")
    h3gen("decode", *both, "-o", "full.npy")
    decoder = read("auto.npy.json")["decoder"]
    assert "so the full one ran" in run.err and np.array_equal(np.load("auto.npy"), np.load("full.npy"))
    assert decoder["name"] == "full" and decoder["check"]["overall"] < 28
    h3gen("decode", *both, "--decoder", "auto", "--min-psnr-full", 0, "-o", "auto.npy")
    assert read("auto.npy.json")["decoder"]["name"] == "fast"


def test_a_nan_fails_validation_at_any_limit(h3gen, latents, monkeypatch):
    poisoned = Chunk.from_levels(torch.full((22, 80, 96, 3), torch.nan))
    monkeypatch.setattr(FastDecoder, "chunks", lambda self, latent: iter([poisoned]))
    run = h3gen("validate-vae", latents, "--repeat", 1, "--min-psnr", 0, "--min-psnr-full", 0, "--json", "v.json")
    assert run.code == 1 and "fast gave non-finite values" in run.out and not read("v.json")["passed"]


def test_a_real_video_never_gets_the_demos_tone_as_its_audio(h3gen, fast_file):
    save_file({"video": torch.randn(24, 2, 2, 2), "audio": torch.randn(2, 32, 8)}, "l.safetensors")
    run = h3gen("decode", "l.safetensors", "--decoder", "fast", "--fast-vae", fast_file, "-o", "frames")
    assert run.code == 0 and "the clip is silent" in run.err and "demo" not in run.err
    assert {path.suffix for path in Path("frames").iterdir()} == {".png"}


def test_weights_that_go_unused_are_pointed_out(h3gen, latents, fast_file, tiny_model):
    assert "--decoder fast would use it" in h3gen("decode", latents, "--model", tiny_model, "--fast-vae", fast_file).err


def test_a_preview_file_alone_decodes_another_models_latents(h3gen, monkeypatch):
    monkeypatch.delenv("H3GEN_MODEL")
    weights = {key: torch.randn(shape) / 9 for key, shape in preview_shapes(24, (8, 8, 8, 8)).items()}
    save_file(weights, "taeh3.safetensors")
    save_file({"video": torch.randn(24, 2, 2, 2)}, "l.safetensors", {"request": '{"model": "models/h3"}'})
    run = h3gen("decode", "l.safetensors", "--decoder", "preview", "--preview-vae", "taeh3.safetensors", "-o", "c.npy")
    assert run.code == 0 and "draws noise" not in run.err and np.load("c.npy").shape == (5, 32, 32, 3)
