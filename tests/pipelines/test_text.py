"""The text encoders against transformers', and what a pipeline keeps of them."""

import copy
import json
import os
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3gen.engine import InputError, RunError
from h3gen.engine.measure.record import Run
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime import memory
from h3gen.engine.runtime.device import find_device
from h3gen.engine.runtime.layers import LayerStore, Room
from h3gen.engine.tensor_cache import TensorCache
from h3gen.engine.weights.loader import open_weights
from h3gen.pipelines import Request, load
from h3gen.pipelines.h3.model import H3Model
from h3gen.pipelines.h3.vision import VisionTower
from h3gen.pipelines.ltx2.gemma import open_gemma
from h3gen.pipelines.pipeline import runner_of
from h3gen.pipelines.text.encoder import cached_texts
from h3gen.pipelines.text.layers import Placement
from h3gen.pipelines.text.tokenizers import FolderTokenizer

from ..ltx2_models import tiny_gemma
from ..quantisers import quantised, write_gguf

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL = Request(prompt="a fox", seed=3, size=(64, 64), frames=9, steps=1)


@pytest.fixture(autouse=True)
def roomy_host(monkeypatch, host_memory):
    host_memory(2**37, 2**37)
    monkeypatch.setattr(memory, "_MEMORIES", weakref.WeakSet())


def placed(device_name, dtype):
    device = find_device(device_name)
    return Placement(device.torch_device, dtype, LayerStore(device))


def in_bf16(module):
    """A copy with its weights rounded, as `from_pretrained` leaves it: RoPE's frequencies stay in fp32."""
    module = copy.deepcopy(module)
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        x.data = x.data if "inv_freq" in name else x.data.bfloat16()
    return module


def require_no_worse(ours, theirs, module):
    """Each of `ours(dtype)` and `theirs(module)` gives a tensor."""
    exact = theirs(module)
    assert relative_error(ours(torch.float32).cpu(), exact) < 1e-5
    assert relative_error(ours(torch.bfloat16).cpu(), exact) < 1.05 * relative_error(theirs(in_bf16(module)), exact)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_qwens_layers_err_no_more_than_transformers(components, tiny_model, device):
    encoder, ids = H3Model(str(tiny_model), {}).text_encoder, [n * 7 % 250 for n in range(200)]
    require_no_worse(
        lambda dtype: encoder([ids], placed(device, dtype), lambda *_: None)[0],
        lambda module: module(torch.tensor([ids]), output_hidden_states=True).hidden_states[50][0],
        components["text_encoder"].model.language_model,
    )


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_the_vision_tower_errs_no_more_than_transformers(components, tiny_model, device):
    tower = VisionTower(*H3Model(str(tiny_model), {}).vision_tower)
    frames = torch.randint(256, (2, 224, 352, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    patches = (frames / 127.5 - 1).view(2, 7, 2, 16, 11, 2, 16, 3).permute(1, 4, 2, 5, 7, 0, 3, 6).reshape(308, -1)

    def theirs(module):
        out = module(patches, grid_thw=torch.tensor([[1, 14, 22]]))
        return torch.stack([out.pooler_output, *out.deepstack_features])

    def ours(dtype):
        return tower([frames[:1, :32], frames], placed(device, dtype))[1].features

    require_no_worse(ours, theirs, components["text_encoder"].model.visual)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("version", ["2.3", "2.5"])
@torch.no_grad()
def test_gemma_errs_no_more_than_transformers(tmp_path, version, device):
    model, ids = tiny_gemma(version), [n * 7 % 32 for n in range(200)]
    model.save_pretrained(tmp_path)
    require_no_worse(
        lambda dtype: open_gemma(tmp_path, lambda: None)([ids], placed(device, dtype), lambda *_: None)[0],
        lambda module: torch.cat(module(torch.tensor([ids]), output_hidden_states=True).hidden_states),
        model.model.language_model,
    )


def test_a_config_with_other_arithmetic_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model / "text_encoder", tmp_path / "text_encoder")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"default"', '"yarn"'))
    with pytest.raises(InputError, match="its rope_type is 'yarn'"):
        load(tiny_model, text_encoder=folder).generate(SMALL)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_bidirectional_attention": True},
        {"attn_logit_softcapping": 50.0},
        {"rope_scaling": {"type": "yarn", "factor": 8.0}},
        {"rope_parameters": {"full_attention": {"rope_type": "default", "factor": 8.0}}},
        {"rope_parameters": {"sliding_attention": {"rope_type": "default", "partial_rotary_factor": 0.5}}},
    ],
)
def test_a_gemma_with_other_arithmetic_is_refused(tmp_path, changes):
    tiny_gemma("2.3").save_pretrained(tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"text_config": config["text_config"] | changes}))
    with pytest.raises(InputError, match=r"its \w+ is"):
        open_gemma(tmp_path, lambda: None)


def test_states_that_earlier_code_cached_are_not_used(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("H3GEN_CACHE", str(tmp_path))
    TensorCache("text", "the states").put("key", {"states": torch.zeros(1)})
    (text,) = cached_texts([("key", "a fox")], lambda _: [{"states": torch.ones(1)}], 1, Run(cpu))
    assert text["states"] == 1


@pytest.mark.parametrize("scheme", ["fp8", "int8", "nvfp4", "nf4", "gguf"])
def test_a_quantised_weight_is_the_same_by_rows_and_from_pinned_pages(tmp_path, scheme):
    table, file, q4 = torch.randn(128, 256), tmp_path / "table", gguf.GGMLQuantizationType.Q4_0
    if scheme == "gguf":
        write_gguf(file, {"table.weight": (gguf.quantize(table.numpy(), q4), q4)})
    else:
        save_file(quantised("table", table, scheme)[0], file)
    weights, cpu = open_weights(file), torch.device("cpu")
    for rows in [3, 90, 127], []:
        torch.testing.assert_close(weights.rows("table.weight", rows, cpu), weights.read("table.weight", cpu)[rows])

    place = Placement(cpu, torch.float32, LayerStore(find_device("cpu"), lambda: Room(host=2**30)))
    for _ in range(3):  # read, read and pinned, then from its pages
        for layer in place.layers("stack", weights, ["table."]):
            assert torch.equal(layer["weight"], weights.read("table.weight", cpu))
    assert place.store.bytes_read == 2 * place.store.host_bytes


@pytest.mark.parametrize("changes", [{}, {"split_special_tokens": True}, {"add_prefix_space": True}, {"a_token": "hi"}])
@pytest.mark.parametrize("whole", [False, True])
def test_h3s_tokenizer_is_transformers(test_data, tmp_path, whole, changes):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import AutoTokenizer

    prompt = "<Picture 12>: It's  a cafe\u0301 ,\n\n雪 <|vision_start|><d>[English] hi</d><|caption_end|> </think> "
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trained.train_from_iterator([prompt], trainer)
    trained.model.save(str(tmp_path))
    config = json.loads((test_data / "manifests/h3/official/tokenizer/tokenizer_config.json").read_text())
    if whole:  # as released: Qwen's own tokenizer.json, with H3's tags only in the config
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"additional_special_tokens": []}))
        AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | changes))
    assert FolderTokenizer(tmp_path)(prompt) == AutoTokenizer.from_pretrained(tmp_path)(prompt)["input_ids"]


@pytest.mark.parametrize("family", ["h3", "ltx2"])
@pytest.mark.parametrize("where", ["device_bytes", "host_bytes"])
def test_a_new_prompt_reads_nothing_and_gives_the_same_clip(
    tiny_model, ltx2_folder, tmp_path, monkeypatch, family, where
):
    model, first = ltx2_folder(), SMALL
    if family == "h3":
        Image.effect_noise((64, 64), 50).save(tmp_path / "first.png")
        model, first = tiny_model, replace(SMALL, first_frame=tmp_path / "first.png")
    second = replace(first, prompt="red snow")
    expected = load(model, keep_text_encoder=False).generate(second)
    assert "text_encoder" not in expected.record["memory"]
    monkeypatch.setenv("H3GEN_CACHE", str(tmp_path))
    if where == "host_bytes":
        monkeypatch.setattr(memory.Memory, "_room_beside", lambda *_, **__: Room(0, 2**30))
    pipeline = load(model)
    size = pipeline.generate(first).record["memory"]["text_encoder"]["read_bytes"]
    assert not getattr(runner_of(pipeline).memory.layers, where)
    assert pipeline.generate(replace(first, prompt="owl")).record["memory"]["text_encoder"]["read_bytes"] == size
    result = pipeline.generate(second)
    assert result.record["memory"]["text_encoder"] == {"read_bytes": 0, "device_bytes": 0, "host_bytes": 0, where: size}
    assert size and not result.record["text"]["cached"] and torch.equal(result.latents.video, expected.latents.video)
    pipeline.close()
    assert not getattr(runner_of(pipeline).memory.layers, where)
    assert pipeline.generate(replace(first, prompt="dog")).record["memory"]["text_encoder"]["read_bytes"] == size


def test_a_shard_that_was_replaced_is_noticed_though_its_layers_are_kept(components, tiny_model, tmp_path):
    components["text_encoder"].save_pretrained(tmp_path / "text", max_shard_size="300KB")
    pipeline = load(tiny_model, text_encoder=tmp_path / "text")
    pipeline.generate(replace(SMALL, prompt="owl"))
    assert pipeline.generate(SMALL).record["memory"]["text_encoder"]["device_bytes"]
    shards = json.loads((tmp_path / "text/model.safetensors.index.json").read_text())["weight_map"]
    os.utime(tmp_path / "text" / shards["model.language_model.layers.30.mlp.up_proj.weight"], (1, 1))
    with pytest.raises(RunError, match="has changed since it was opened"):
        pipeline.generate(replace(SMALL, prompt="snow"))


def test_a_command_keeps_nothing(h3gen, tiny_model):
    words = "--prompt", "a fox", "--size", "64x32", "--frames", 5, "--steps", 1, "-o", "clip.npy"
    assert h3gen("--model", tiny_model, *words).code == 0
    assert "text_encoder" not in json.loads(Path("clip.npy.json").read_text())["memory"]
