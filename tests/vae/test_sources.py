import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from h3gen.engine import InputError
from h3gen.engine.measure.metrics import compare_frames
from h3gen.pipelines import Latents, load
from h3gen.pipelines.h3.model import DEMO
from h3gen.vae import load_decoder
from h3gen.vae.h3.checkpoint import open_fast
from h3gen.vae.h3.config import RELEASED

from ..headers import write_hollow


def decode(path, case):
    return load_decoder("fast", path, precision="fp32")(case["latent"])


def repacked(file):
    """ComfyUI's layout, encoder and statistics included."""
    state = {key if key.startswith("post_quant") else f"decoder.{key}": x.half() for key, x in load_file(file).items()}
    statistics = {f"latents_{name}": torch.tensor(getattr(RELEASED, name)).half() for name in ("mean", "std")}
    return state | statistics | {"encoder.conv_in.weight": torch.ones(4).half()}


def test_the_real_manifest_loads(golden, tmp_path):
    manifest = json.loads((golden / "manifest_real.json").read_text())
    shapes = manifest.get("tensors", manifest)
    write_hollow(tmp_path / "v2.safetensors", {key: {"dtype": "F32", "shape": shape} for key, shape in shapes.items()})
    config = open_fast(tmp_path / "v2.safetensors", lambda: None).config
    assert (config.layers, config.heads, config.head_size) == (24, 32, 64)


def test_a_bare_file_gets_the_released_statistics(golden, golden_file, case_a, tmp_path):
    bare = shutil.copy(golden_file, tmp_path / "fast.safetensors")
    assert np.array_equal(decode(bare, case_a), decode(golden, case_a))
    stated = json.loads((golden / "base_model/vae/config.json").read_text())
    assert torch.equal(
        torch.tensor([RELEASED.mean, RELEASED.std]), torch.tensor([stated["latents_mean"], stated["latents_std"]])
    )


def test_its_own_config_wins_over_the_models(golden_file, tiny_model, tmp_path):
    def mean(path):
        return open_fast(path, lambda: tiny_model / "vae/config.json").config.mean

    assert mean(golden_file) == pytest.approx(RELEASED.mean)
    model_mean = json.loads((tiny_model / "vae/config.json").read_text())["latents_mean"]
    assert list(mean(shutil.copy(golden_file, tmp_path / "bare.safetensors"))) == model_mean


def test_comfyui_fp16_repack(golden_file, case_a, tmp_path):
    save_file(repacked(golden_file), tmp_path / "sol_vae.safetensors")
    frames = decode(tmp_path / "sol_vae.safetensors", case_a)
    assert compare_frames(frames, case_a["frames_u8"].numpy(), ssim=False).overall.psnr > 58


@pytest.mark.parametrize("marked_in", ["tensors", "header"])
def test_comfyui_int8_convrot_repack(golden_file, case_a, tmp_path, marked_in):
    state, marker = repacked(golden_file), {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
    rotation = functools.reduce(torch.kron, [1 - 2 * torch.eye(4).flip(1)] * 3) / 8
    layers = [key.removesuffix(".weight") for key, x in state.items() if ".blocks." in key and x.ndim == 2]
    for layer in layers:
        weight = (state[f"{layer}.weight"].float().unflatten(1, (-1, 64)) @ rotation).flatten(1)
        scale = weight.abs().amax(1, keepdim=True) / 127
        state |= {f"{layer}.weight": (weight / scale).round().to(torch.int8), f"{layer}.weight_scale": scale}
        if marked_in == "tensors":
            state[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    header = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, marker)})}
    save_file(state, tmp_path / "int8.safetensors", header if marked_in == "header" else None)
    frames = decode(tmp_path / "int8.safetensors", case_a)
    assert compare_frames(frames, case_a["frames_u8"].numpy(), ssim=False).overall.psnr > 48


def test_an_unknown_quantisation_is_refused(golden_file, tmp_path):
    state = load_file(golden_file)
    state["blocks.0.ff.w2.weight"] = state["blocks.0.ff.w2.weight"].to(torch.int8)
    save_file(state, tmp_path / "int8.safetensors")
    with pytest.raises(InputError, match=r"blocks\.0\.ff\.w2\.weight is quantised"):
        load_decoder("fast", tmp_path / "int8.safetensors")


@pytest.mark.parametrize("weights", [".", "vae_fast", "vae_fast/fast_h3_vae.safetensors"])
def test_the_statistics_come_from_the_model_folder_as_in_the_pipeline(weights, caplog):
    latent = torch.randn(24, 2, 2, 2)
    expected = load("demo", precision="fp32").decode(Latents(video=latent), decoder="fast").frames
    caplog.clear()
    assert np.array_equal(decode(DEMO / weights, {"latent": latent}), expected) and not caplog.text


def test_statistics_as_arguments(golden, golden_file, case_a, tmp_path, caplog):
    """Halving the latents and doubling their deviation leaves what the decoder sees."""
    bare = shutil.copy(golden_file, tmp_path / "fast.safetensors")
    statistics = {"latents_mean": list(RELEASED.mean), "latents_std": 2 * torch.tensor(RELEASED.std)}
    frames = load_decoder("fast", bare, precision="fp32", **statistics)(case_a["latent"] / 2)
    assert not caplog.text and np.array_equal(frames, decode(bare, case_a)) and "released H3's" in caplog.text
    for wrong in None, [1.0], [0.0] * 24:
        with pytest.raises(InputError, match="24 finite numbers"):
            load_decoder("fast", bare, **statistics | {"latents_std": wrong})
