import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from h3gen.engine import InputError
from h3gen.engine.numerics import relative_error
from h3gen.engine.ops.residual import ResidualStream
from h3gen.pipelines import Request, load
from h3gen.pipelines.denoise import Probe
from h3gen.pipelines.h3.cost import Chunking
from h3gen.pipelines.pipeline import runner_of
from h3gen.pipelines.text.tokenizers import FolderTokenizer

SMALL = Request(prompt="a fox", seed=3, size=(64, 32), frames=22, steps=2)


def test_a_result_does_not_depend_on_what_ran_before(tiny_model):
    warm = load(tiny_model)
    warm.generate(replace(SMALL, prompt="snow", steps=3, attention="sparse"))
    torch.manual_seed(99)
    second, fresh = warm.generate(SMALL), load(tiny_model).generate(SMALL)
    assert torch.equal(second.latents.video, fresh.latents.video) and np.array_equal(second.frames, fresh.frames)
    assert second.record["linears"] == fresh.record["linears"]
    assert second.frames.shape == (22, 32, 64, 3) and second.sound.shape == (2, 29333)


@pytest.mark.parametrize(("frames", "samples"), [(124, 165_333), (158, 210_667)])
def test_audio_is_cut_or_padded_to_the_video(tiny_model, frames, samples):
    assert load(tiny_model).generate(replace(SMALL, size=(32, 32), frames=frames, steps=1)).sound.shape == (2, samples)


@pytest.mark.parametrize(
    ("precision", "most"), [("bf16", 0.03), ("int8", 0.03), ("fp8", 0.06), ("mxfp8-emulated", 0.06)]
)
def test_each_precision_runs_and_stays_near_fp32(tiny_model, precision, most):
    exact, result = (load(tiny_model, precision=name).generate(SMALL) for name in ("fp32", precision))
    assert 1e-4 < relative_error(result.latents.video, exact.latents.video) < most
    assert [(scheme.startswith(precision), count) for scheme, count in result.record["linears"].items()] == [(True, 24)]


def test_the_fused_path_errs_no_more_than_its_torch_reference(tiny_model, fp8_device, without_kernels, monkeypatch):
    def denoise(device, precision, attention):
        monkeypatch.setattr("h3gen.pipelines.pipeline.find_device", lambda _: device)
        request = replace(SMALL, size=(224, 192), attention=attention, steps=1, dense_steps=0, dense_layers=1)
        latents, record = runner_of(load(tiny_model, precision=precision)).denoise(request, Probe(), None)
        return latents.video, record["attention"]

    unfused = without_kernels("fp8")
    exact = denoise(unfused, "fp32", "dense")[0]
    fused, attention = denoise(fp8_device, "fp8", "sparse:h3gen")
    reference = denoise(unfused, "fp8", "sparse:torch")[0]
    assert attention["calls"] == {"sage:h3gen": 1, "sparse:h3gen": 2} and attention["density"] < 1
    assert relative_error(fused, exact) < 1.05 * relative_error(reference, exact)


@pytest.mark.parametrize("chunks", [1, 7])
def test_each_chunk_knows_where_its_tokens_become_video(tiny_model, monkeypatch, chunks):
    """Hopper's GEMMs give every later token the video's gate."""
    told = []

    def stream(x, device, token_types=None, mixed=None):
        if token_types is not None:
            told.append((min(mixed, len(x)), int(token_types.count_nonzero())))
        return ResidualStream(x, device, token_types, mixed)

    monkeypatch.setattr("h3gen.pipelines.h3.transformer.ResidualStream", stream)
    monkeypatch.setattr("h3gen.pipelines.h3.transformer.choose_chunking", lambda *_: Chunking(1, chunks))
    load(tiny_model).generate(replace(SMALL, size=(96, 96), steps=1))
    assert len(told) == chunks and all(mixed == others for mixed, others in told)


def test_text_states_are_cached_by_prompt_and_weights(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")

    def cached(request=SMALL):
        return load(model).generate(request).record["text"]["cached"]

    assert [cached(), cached(), cached(replace(SMALL, prompt="a fox."))] == [False, True, False]
    os.utime(model / "text_encoder/model.safetensors", (1, 1))
    assert not cached()
    for file in (tmp_path.parent / os.environ["H3GEN_CACHE"]).rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-9])
    assert [cached(), cached()] == [False, True]


def test_an_unusable_cache_is_a_warning(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("H3GEN_CACHE", str(tmp_path / "file"))
    assert any("not cached" in warning for warning in load(tiny_model).generate(SMALL).record["warnings"])


def test_components_can_come_from_elsewhere(tiny_model, tmp_path):
    components = {name: tiny_model / name for name in ("transformer", "text_encoder", "tokenizer", "audio_vae")}
    (tmp_path / "model/vae").mkdir(parents=True)
    shutil.copy(tiny_model / "vae/config.json", tmp_path / "model/vae")
    for name in ("scheduler", "audio_scheduler"):
        shutil.copytree(tiny_model / name, tmp_path / "model" / name)
    bare = shutil.copy(tiny_model / "vae/diffusion_pytorch_model.safetensors", tmp_path / "vae.safetensors")
    mixed = load(tmp_path / "model", vae=bare, **components).generate(SMALL)
    assert np.array_equal(mixed.frames, load(tiny_model).generate(SMALL).frames)


def test_h3gen_json_sets_the_defaults(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    stated = '{"size": "32x64", "frames": 5, "steps": 1,\r\n"trained_frames": [5, 5], "trained_pixels": [1, 9999]}'
    (model / "h3gen.json").write_text(stated, encoding="utf-8-sig")
    result = load(model, precision="bf16").generate(Request(prompt="a fox"))  # on a GPU, auto has a note of its own
    assert result.frames.shape == (5, 64, 32, 3) and not result.record["warnings"]
    (model / "h3gen.json").write_text('{"step": 4}')
    with pytest.raises(InputError, match="unknown key 'step'"):
        load(model).generate(SMALL)


def test_dialogue_tags_declared_only_as_additional_tokens_stay_whole(tmp_path):
    vocabulary = {character: n for n, character in enumerate("<>/dhi")}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    config = {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<d>", "</d>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    opening, h, i, closing = FolderTokenizer(tmp_path)("<d>hi</d>")
    assert (h, i) == (4, 5) and closing == opening + 1 > 6


def test_a_sharded_variant_folder_and_numpy_numbers(components, tiny_model, tmp_path):
    components["transformer"].save_pretrained(tmp_path / "variant", variant="fp32", max_shard_size="1MB")
    request = replace(SMALL, seed=np.int64(3), steps=np.int32(2), tau=np.float32(1))
    result = load(tiny_model, transformer=tmp_path / "variant").generate(request, output=tmp_path / "clip.npy")
    assert np.array_equal(result.frames, load(tiny_model).generate(SMALL).frames)


def test_a_missing_scheduler_is_pointed_out(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("audio_scheduler"))
    record = load(model).generate(SMALL).record
    assert record["model"]["shifts"] == [9, 3] and any("no audio_scheduler" in text for text in record["warnings"])
