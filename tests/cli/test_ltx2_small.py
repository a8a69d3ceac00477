"""An LTX-2 with 2 narrow blocks, whose audio is 16 wide: nothing may lean on the released sizes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from h3gen.engine.numerics import relative_error

from .. import ltx2_models
from ..ltx2_layouts import official, state_of

CLIP = "--prompt", "a red fox", "--seed", 1, "--size", "64x64", "--frames", 9, "--steps", 2, "--device", "cpu"
NARROW = {"attention_head_dim": 16, "cross_attention_dim": 32, "num_layers": 2}
NARROW |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}


@pytest.fixture(scope="module")
def model(ltx2_folder, tmp_path_factory):
    folder = shutil.copytree(ltx2_folder("2.0"), tmp_path_factory.mktemp("narrow") / "model")
    torch.manual_seed(0)
    ltx2_models.tiny_transformer("2.0", **NARROW).save_pretrained(folder / "transformer")
    return folder


@pytest.fixture
def generate(h3gen, model):
    def run(*flags):
        done = h3gen("--model", model, *CLIP, "--save-latents", "l.safetensors", "-o", "clip.npy", *flags)
        assert done.code == 0, done.err
        return load_file("l.safetensors")["video"].clone(), json.loads(Path("clip.npy.json").read_text())

    return run


@pytest.mark.parametrize(("precision", "format"), [("int8", "int8"), ("mxfp8-emulated", "mxfp8")])
def test_8_bits_round_the_linears_that_they_can_and_say_so(h3gen, model, generate, precision, format):
    video, record = generate("--precision", precision)
    assert record["linears"] == {precision: 2 * 16, "fp32": 2 * 24}
    assert any("24 of 40 large linears are not rounded" in warning for warning in record["warnings"])
    assert 0 < relative_error(video, generate()[0]) < 0.1

    done = h3gen("convert", "--model", model, "--precision", format, "--device", "cpu", "-o", "small.safetensors")
    assert done.code == 0 and "24 of 40 large linears are not rounded" in done.err
    assert torch.equal(video, generate("--precision", precision, "--transformer", "small.safetensors")[0])


def test_files_without_gates_or_metadata_take_their_heads_from_the_model(model, generate):
    for name in "transformer", "connectors":
        save_file(official(name, state_of(model / name)), f"distilled-{name}.safetensors")
    flags = "--transformer", "distilled-transformer.safetensors", "--connectors", "distilled-connectors.safetensors"
    assert torch.equal(generate(*flags)[0], generate()[0])


def test_heads_are_not_taken_from_a_model_of_other_sizes(h3gen, model, ltx2_folder, generate):
    save_file(official("transformer", state_of(ltx2_folder("2.0") / "transformer")), "distilled.safetensors")
    own = generate("--model", ltx2_folder("2.0"))[0]
    assert torch.equal(generate("--transformer", "distilled.safetensors")[0], own)
