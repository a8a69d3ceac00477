"""Planning changes nothing: the loaded transformer serves the next request that has the same files."""

import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3gen.pipelines import Request, load
from h3gen.pipelines.h3 import pipeline as h3
from h3gen.pipelines.ltx2 import pipeline as ltx2
from h3gen.pipelines.pipeline import runner_of

REQUEST = Request(prompt="a fox", seed=1, size=(64, 64), frames=5, steps=1)


@pytest.fixture
def builds(monkeypatch):
    built = []
    for module in h3, ltx2:
        name = next(name for name in ("H3Transformer", "Ltx2Transformer") if hasattr(module, name))
        transformer = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, make=transformer: built.append(x) or make(*x))
    return built


@pytest.mark.parametrize("family", ["h3", "ltx2"])
def test_planning_with_a_lora_keeps_the_transformer_and_running_replaces_it(family, ltx2_folder, builds, tmp_path):
    pipeline = load("synthetic:tiny" if family == "h3" else ltx2_folder())
    layer = "blocks.0.attn.out_proj" if family == "h3" else "transformer_blocks.0.attn1.to_out.0"
    rows, columns = runner_of(pipeline).model.transformer[1].shapes[f"{layer}.weight"]
    factors = {f"{layer}.lora_A.weight": torch.randn(2, columns), f"{layer}.lora_B.weight": torch.randn(rows, 2)}
    save_file(factors, tmp_path / "style.safetensors")
    styled = replace(REQUEST, loras=[tmp_path / "style.safetensors"])

    plain = pipeline.generate(REQUEST).latents.video
    pipeline.plan(styled)
    assert torch.equal(pipeline.generate(REQUEST).latents.video, plain) and len(builds) == 1
    assert not torch.equal(pipeline.generate(styled).latents.video, plain) and len(builds) == 2
    pipeline.plan(REQUEST)
    assert pipeline.generate(styled).record["loras"][0]["modules"] == 1 and len(builds) == 2


def test_planning_for_the_other_partition_keeps_the_transformer(tiny_model, builds, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copytree(model / "transformer", model / "transformer_ref")
    Image.new("RGB", (64, 64)).save(tmp_path / "cat.png")
    pipeline = load(model)
    pipeline.generate(REQUEST)
    assert pipeline.plan(replace(REQUEST, references=[tmp_path / "cat.png"]))["model"]["partition"] == "ref2va"
    assert pipeline.generate(REQUEST).record["model"]["partition"] == "fl2va" and len(builds) == 1
