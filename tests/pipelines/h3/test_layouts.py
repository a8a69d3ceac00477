"""One tiny model in each layout makes the same clip."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers

from h3gen.pipelines import Request, load
from h3gen.pipelines.h3.model import H3Model

from ... import layouts
from ...layouts import config_of, fused_transformer, state_of, write

SMALL = Request(prompt="a fox", seed=3, size="64x32", frames=5, steps=2)
CPU = torch.device("cpu")


def generate(model, **options):
    return load(model, device="cpu", **options).generate(SMALL)


def same_weights(ours, theirs):
    return ours.shapes == theirs.shapes and all(
        torch.equal(ours.read(k, CPU), theirs.read(k, CPU)) for k in ours.shapes
    )


@pytest.fixture(scope="module")
def expected(tiny_model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("H3GEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        return generate(tiny_model)


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
def test_diffusers_reads_our_exports(tiny_model, order):
    fused, original = fused_transformer(tiny_model, order == "interleaved"), state_of(tiny_model / "transformer")
    back = convert_minimax_h3_transformer_checkpoint_to_diffusers(fused, config_of(tiny_model / "transformer"), order)
    assert back.keys() == original.keys() and all(torch.equal(back[key], original[key]) for key in back)


@pytest.mark.parametrize("layout", ["original", "repository", "comfy", "prefixed"])
def test_each_layout_makes_the_same_clip(tiny_model, expected, tmp_path, layout):
    if layout in ("original", "repository"):
        layouts.export_original(tiny_model, tmp_path / "FL2VA" if layout == "repository" else tmp_path)
    else:
        layouts.export_comfy(tiny_model, tmp_path, "model.diffusion_model." * (layout == "prefixed"))
    result = generate(tmp_path)
    assert torch.equal(result.latents.video, expected.latents.video)
    assert torch.equal(result.latents.audio, expected.latents.audio)
    assert np.array_equal(result.frames, expected.frames)
    np.testing.assert_allclose(result.sound, expected.sound, atol=1e-5 * np.abs(expected.sound).max())
    assert result.record["warnings"] == expected.record["warnings"]
    assert result.record["model"]["qkv_layout"] == ("stacked" if layout in ("comfy", "prefixed") else "interleaved")


def test_a_pruned_file_follows_the_full_model(tiny_model, expected, tmp_path):
    result = generate(
        tiny_model, transformer=write(tmp_path / "p.safetensors", layouts.pruned(fused_transformer(tiny_model)))
    )
    assert result.record["model"]["pruned"] and not expected.record["model"]["pruned"]
    torch.testing.assert_close(result.latents.video, expected.latents.video, atol=1e-4, rtol=0)
    torch.testing.assert_close(result.latents.audio, expected.latents.audio, atol=1e-4, rtol=0)


def test_pruned_under_diffusers_names(tiny_model, tmp_path):
    curve = layouts.pruned(fused_transformer(tiny_model)) | {"adaln_mean": torch.ones(32)}
    state = {key: x for key, x in state_of(tiny_model / "transformer").items() if "time_embedder" not in key}
    for ours, theirs in [("final_layer.adaln_proj", "norm_out")] + [
        (f"blocks.{n}.adaln_proj", f"transformer_blocks.{n}.adaln_proj") for n in range(3)
    ]:
        del state[f"{theirs}.linear.bias"]
        state[f"{theirs}.linear.weight"] = curve[f"{ours}.linear.weight"]
        state[f"{theirs}.folded_bias"] = curve[f"{ours}.linear.bias"]
    state |= {"time_embedder.table": curve["adaln_t_table"], "adaln_mean": curve["adaln_mean"]}
    files = write(tmp_path / "a.safetensors", state), write(tmp_path / "b.safetensors", curve)
    assert same_weights(*(H3Model(None, {"transformer": file}).transformer[1] for file in files))


def test_the_encoders_are_the_same_from_single_files(tiny_model, tmp_path):
    layouts.export_comfy(tiny_model, tmp_path)
    names = {"vae": "vae/*video*", "audio_vae": "vae/*audio*", "text_encoder": "text_encoders/*"}
    ours = H3Model(str(tiny_model), {component: next(tmp_path.glob(name)) for component, name in names.items()})
    theirs = H3Model(str(tiny_model), {})
    for component in ("video_encoder", "vision_tower"):
        assert getattr(ours, component)[0] == getattr(theirs, component)[0]
        assert same_weights(getattr(ours, component)[1], getattr(theirs, component)[1])
    config, weights = ours.audio_encoder
    assert config.items() <= theirs.audio_encoder[0].items() and weights.shapes == theirs.audio_encoder[1].shapes


@pytest.mark.parametrize("component", ["transformer", "text_encoder"])
def test_gguf_names(tiny_model, tmp_path, component):
    """Transformers keep ComfyUI's names; text encoders may have llama.cpp's, here from its own table."""
    state = fused_transformer(tiny_model)
    if component == "text_encoder":
        table, state = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 50), layouts.cut_text_encoder(tiny_model)
        state = {table.get_name(key, [".weight"]): x for key, x in state.items() if "visual" not in key}
    writer = gguf.GGUFWriter(tmp_path / "file.gguf", "qwen3vl")
    for key, x in state.items():
        writer.add_tensor(key, x.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    models = H3Model(str(tiny_model), {component: tmp_path / "file.gguf"}), H3Model(str(tiny_model), {})
    assert same_weights(*(m.transformer[1] if component == "transformer" else m.text_encoder.weights for m in models))


def test_an_int8_files_scales_move_with_its_rows(tiny_model, tmp_path):
    results, marker = [], torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
    for order in ("stacked", "interleaved"):
        state = fused_transformer(tiny_model, order == "interleaved")
        for key in [key for key in state if key.startswith("blocks") and "qkv_proj" in key]:
            scale = state[key].abs().amax(1, keepdim=True) / 127
            state |= {key: (state[key] / scale).round().to(torch.int8), f"{key}_scale": scale}
            state[key.replace("weight", "comfy_quant")] = marker.clone()
        results.append(
            generate(tiny_model, transformer=write(tmp_path / f"{order}.safetensors", state), qkv_layout=order)
        )
    assert any("int8" in scheme for scheme in results[1].record["linears"])
    assert torch.equal(results[0].latents.video, results[1].latents.video)


def chosen(model, references):
    return model.for_request(replace(SMALL, references=["fox.png"] if references else []))


def test_references_take_the_other_transformer(tiny_model, tmp_path):
    layouts.export_comfy(tiny_model, tmp_path)
    alone = H3Model(str(tmp_path), {})
    plain, referring = chosen(alone, references=False), chosen(alone, references=True)
    assert plain.partition == referring.partition == "fl2va" and plain.transformer[1] is referring.transformer[1]
    assert "meant for Ref2VA" in referring.notices[0] and not plain.notices

    write(
        tmp_path / "diffusion_models/H3/MiniMax_H3_Ref2VA.safetensors",
        fused_transformer(tiny_model),
        metadata={"qkv_layout": "stacked"},
    )
    misnamed = shutil.copytree(tiny_model, tmp_path / "h3-ref2va")
    shutil.copytree(misnamed / "transformer", misnamed / "transformer_ref")
    for folder, name in [(tmp_path, "Ref2VA.safetensors"), (misnamed, "transformer_ref")]:
        both = H3Model(str(folder), {})
        referring = chosen(both, references=True)
        assert referring.partition == "ref2va" and referring.facts["transformer"].endswith(name)
        assert not referring.notices and referring.text_encoder is both.text_encoder
        assert both.partition == chosen(both, references=False).partition == "fl2va"
        assert any(name in str(file) for file in both.sources().files)

    for partition in ("FL2VA", "Ref2VA"):
        layouts.export_original(tiny_model, tmp_path / "repository" / partition, partition.lower())
    referring = chosen(H3Model(str(tmp_path / "repository"), {}), references=True)
    assert referring.partition == "ref2va" and "Ref2VA" in referring.facts["transformer"]
