"""A LoRA of full-width AdaLN, as Turbo's 8-step v1.2 is, on a pruned transformer."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error
from h3gen.pipelines import load

from .. import layouts
from ..pipelines.h3.test_lora import SMALL, latents, random_lora, written
from .test_batch_again import retrain
from .test_download import COMFY, OFFICIAL, hub, repositories  # noqa: F401

PRUNED = "diffusion_models/minimax_h3_fl2va.safetensors"
EMBEDDER = "time_embedder/minimax_h3_{}_time_embedder.safetensors"


@pytest.fixture(scope="module")
def comfy(tiny_model, tmp_path_factory):
    folder = layouts.export_comfy(tiny_model, tmp_path_factory.mktemp("comfy"))
    layouts.write(folder / PRUNED, layouts.pruned(layouts.fused_transformer(tiny_model)))
    return folder


@pytest.fixture(scope="module")
def turbo(components, tiny_model, tmp_path_factory):
    """A request with such a LoRA, and its latents on the unpruned transformer."""
    lora = random_lora(components["transformer"], 1)
    lora = {name: (a, 5 * b) for name, (a, b) in lora.items() if re.search(r"adaln|norm_out|attn", name)}
    path = tmp_path_factory.mktemp("turbo") / "minimax_h3_fl2v_turbo_8step_v1.2_768p_bf16.safetensors"
    request = replace(SMALL, loras=[f"{written(path, lora)}:0.8"])
    pipeline = load(tiny_model, precision="fp32")
    expected = latents(pipeline.generate(request))
    lora = {name: pair for name, pair in lora.items() if "attn" in name}
    partial = replace(SMALL, loras=[f"{written(path.with_stem(path.stem + '_part'), lora)}:0.8"])
    assert relative_error(latents(pipeline.generate(partial)), expected) > 0.01
    return request, expected


def test_the_refusal_names_a_download_that_makes_it_work(h3gen, hub, comfy, turbo):  # noqa: F811
    (request, expected), pipeline = turbo, load(comfy, precision="fp32")
    with pytest.raises(InputError, match="needs the time embedder") as refusal:
        pipeline.generate(request)
    run = h3gen(*shlex.split(re.search("`h3gen (.*)`", str(refusal.value))[1]))
    assert run.code == 0 and "licence" in run.err, run.err
    result = pipeline.generate(request)
    assert relative_error(latents(result), expected) < 1e-4
    assert result.record["loras"][0]["time_embedder"].endswith(EMBEDDER.format("fl2va"))


def test_the_models_own_unpruned_transformer_lends_its_embedder(tiny_model, comfy, turbo):
    result = load(tiny_model, transformer=comfy / PRUNED, precision="fp32").generate(turbo[0])
    assert relative_error(latents(result), turbo[1]) < 1e-4


def test_a_batch_follows_the_file_that_lent_the_embedder(h3gen, tiny_model, comfy, turbo):
    model = shutil.copytree(tiny_model, Path("model"))
    Path("a.jsonl").write_text(json.dumps({"prompt": "a fox", "lora": turbo[0].loras, "output": "a.npy"}))
    words = "--model", model, "--transformer", comfy / PRUNED, "--size", "32x32", "--frames", 5, "--steps", 1
    assert "1 made" in h3gen("batch", "a.jsonl", *words).err
    assert "0 made" in h3gen("batch", "a.jsonl", *words).err
    lender = next(
        file for file in model.glob("transformer/*.safetensors") if "time_embedder" in str(list(load_file(file)))
    )
    retrain(lender)
    assert f"since {lender} changed" in h3gen("batch", "a.jsonl", *words).err


def test_only_its_four_tensors_are_kept_in_the_models_folder(h3gen, hub, tiny_model):  # noqa: F811
    words = "download", "--only", "time-embedder", "--only", "tokenizer", "--task", "ref2va", "--to", "models"
    assert h3gen(*words, "--dry-run").code == 0 and not Path("models").exists()
    assert h3gen(*words, "--json", "report.json").code == 0
    found, whole = load_file(Path("models", EMBEDDER.format("ref2va"))), layouts.state_of(tiny_model / "transformer")
    assert len(found) == 4 and all(torch.equal(x, whole[key]) for key, x in found.items())
    assert hub.folders() == {"transformer_ref", "tokenizer"}
    size = sum(path.stat().st_size for path in Path("models").glob("t*/*"))
    assert json.loads(Path("report.json").read_text())["bytes"] == size


def test_a_cut_answer_leaves_no_file(h3gen, hub):  # noqa: F811
    hub.tamper = lambda name, data: data if len(hub.sent) < 4 else data[:5]
    run = h3gen("download", "--only", "time-embedder", "--to", "models")
    assert run.code == 1 and "downloading a part" in run.err and not list(Path("models").rglob("*.safetensors"))


def test_a_repository_of_single_files_has_none(h3gen, hub):  # noqa: F811
    run = h3gen("download", "--only", "time-embedder", "--model", COMFY)
    assert run.code == 2 and f"use --model {OFFICIAL}" in run.err
