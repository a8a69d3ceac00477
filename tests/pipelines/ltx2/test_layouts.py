"""One tiny LTX-2 of each version in every layout gives the same components."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

from h3gen.engine.errors import InputError
from h3gen.engine.ops.formats import Format
from h3gen.pipelines.ltx2 import checkpoint
from h3gen.pipelines.ltx2.model import Ltx2Model
from h3gen.pipelines.models.detect import family_of

from ... import layouts, ltx2_models
from ...layouts import write
from ...ltx2_layouts import DIT, export_comfy, export_single, export_split, having, states_of
from ...quantisers import quantised, write_gguf

pytestmark = pytest.mark.usefixtures("no_model")

CPU = torch.device("cpu")
TRANSFORMER = "diffusion_models/ltx-2.5-22b-distilled-transformer-bf16.safetensors"
CLASSES = {"connectors": "LTX2TextConnectors", "upsampler": "LTX2LatentUpsamplerModel"}
CLASSES |= {"audio_vae": "AutoencoderKLLTX2Audio"}


@pytest.fixture(scope="module")
def crowded(ltx2_folder, tiny_model, tmp_path_factory):
    """A ComfyUI folder with all three versions, H3, and upsamplers that do not double a frame."""
    folder = layouts.export_comfy(tiny_model, tmp_path_factory.mktemp("crowded"))
    export_comfy(ltx2_folder("2.0"), folder, "2.0")
    export_comfy(ltx2_folder("2.3"), export_split(ltx2_folder("2.5"), folder), "2.3")
    upsampler = states_of(ltx2_folder("2.5"))["latent_upsampler"]
    for name, shape in ("temporal", (64, 32, 3, 3, 3)), ("x1.5", (288, 32, 3, 3)):
        path = folder / f"latent_upscale_models/ltx-2.5-{name}.safetensors"
        write(path, upsampler | {"upsampler.0.weight": torch.ones(shape)})
    return folder


def assert_same_weights(ours, theirs):
    assert ours.shapes == theirs.shapes
    assert all(torch.equal(ours.read(key, CPU), theirs.read(key, CPU)) for key in ours.shapes)


def assert_same(model, folder):
    reference = Ltx2Model(str(folder), {})
    assert (model.version, model.recipe, model.transformer[0]) == (
        reference.version,
        "distilled",
        reference.transformer[0],
    )
    for name in "transformer", "connectors", "upsampler", "video_encoder", "audio_encoder", "audio_vae", "vocoder":
        assert_same_weights(getattr(model, name)[1], getattr(reference, name)[1])
    for name, library in CLASSES.items():
        ours, theirs = (ltx2_models.with_defaults(library, getattr(x, name)[0]) for x in (model, reference))
        differing = {key for key in ours if json.dumps(ours[key]) != json.dumps(theirs[key])}
        assert differing <= ({"video_hidden_dim", "audio_hidden_dim"} if model.version == "2.0" else set())
    for name in ["full", "diffusion"] if model.version == "2.5" else ["full"]:
        ours, theirs = model.decoder(name), reference.decoder(name)
        assert_same_weights(ours.weights, theirs.weights)
        assert {**vars(ours.config), "stated": 0} == {**vars(theirs.config), "stated": 0}
    assert model.text_encoder.generation == reference.text_encoder.generation and not model.notices


@pytest.mark.parametrize("version", ltx2_models.VERSIONS)
def test_a_diffusers_folder_holds_what_was_saved(ltx2_folder, version):
    model, state = Ltx2Model(str(ltx2_folder(version)), {}), layouts.state_of(ltx2_folder(version) / "transformer")
    assert (family_of(model.name, {}), model.version, model.text_length) == ("ltx2", version, ltx2_models.TEXT_LENGTH)
    for attention, parts in ("attn1", "qkv"), ("video_to_audio_attn", "kv"):
        name = f"transformer_blocks.1.{attention}.to_{{}}.bias"
        stacked = torch.cat([state[name.format(part)] for part in parts])
        assert torch.equal(model.transformer[1].read(name.format(parts), CPU), stacked)


@pytest.mark.parametrize("version", ltx2_models.VERSIONS)
def test_official_files(ltx2_folder, tmp_path, version):
    export_split(ltx2_folder(version), tmp_path) if version == "2.5" else export_single(
        ltx2_folder(version), tmp_path, version
    )
    model = Ltx2Model(str(tmp_path), {})
    assert family_of(str(tmp_path), {}) == "ltx2" and model.tokenizer
    assert_same(model, ltx2_folder(version))


@pytest.mark.parametrize("version", ltx2_models.VERSIONS)
def test_the_transformer_picks_its_companions_from_a_crowded_folder(ltx2_folder, crowded, version):
    (transformer,) = crowded.glob(f"diffusion_models/ltx-{version}*")
    overrides = {"transformer": Path(transformer.name)}
    assert family_of(str(crowded), overrides) == "ltx2"
    assert_same(Ltx2Model(str(crowded), overrides), ltx2_folder(version))


def test_the_family_of_a_crowded_folder_takes_a_flag(crowded):
    with pytest.raises(InputError, match=r"both H3 and LTX-2.*--transformer"):
        family_of(str(crowded), {})
    assert family_of(str(crowded), {"transformer": Path("minimax_h3_fl2va.safetensors")}) == "h3"
    assert family_of(str(crowded), {"vae": Path("LTX23_video_vae.safetensors")}) == "ltx2"
    assert family_of(None, {"vae": crowded / "vae/LTX23_video_vae.safetensors"}) == "ltx2"
    assert (family_of(None, {}), family_of("Synthetic:LTX2", {})) == ("h3", "ltx2")


def test_a_whole_file_needs_no_model_and_brings_its_own_components(ltx2_folder, tmp_path):
    (file,) = export_single(ltx2_folder("2.3"), tmp_path, "2.3").glob("*distilled*")
    for name in None, str(ltx2_folder("2.5")):
        model = Ltx2Model(name, {"transformer": file})
        checkpoints = model.connectors[1] if name else None, model.decoder("full").weights, model.vocoder[1]
        assert {weights.name for weights in checkpoints if weights} == {str(file)}


def test_the_names_map_both_ways(ltx2_folder):
    states = states_of(ltx2_folder("2.5"))
    for name in "transformer", "connectors":
        names = [key.removeprefix(DIT) for key in states[name]]
        assert list(map(checkpoint.to_diffusers, names)) == list(layouts.state_of(ltx2_folder("2.5") / name))
        assert [checkpoint.in_official(checkpoint.to_diffusers(key)) for key in names] == names


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "int8", "Q8_0"])
def test_quantised_transformers(ltx2_folder, tmp_path, scheme):
    """The last block stays plain, as in the official files, and only ComfyUI's INT8 has markers."""
    state = load_file(export_split(ltx2_folder("2.5"), tmp_path) / TRANSFORMER)
    tensors, decoded = dict(state), dict(state)
    for key in having(state, r"blocks\.[01]\..*\.(to_[qkv]|to_out\.0|proj|net\.2)\.weight"):
        if scheme == "Q8_0":
            tensors[key] = (
                gguf.quantize(state[key].numpy(), gguf.GGMLQuantizationType.Q8_0),
                gguf.GGMLQuantizationType.Q8_0,
            )
            decoded[key] = torch.from_numpy(gguf.dequantize(*tensors[key]))
        else:
            group = {"convrot_groupsize": 256 if state[key].shape[1] % 256 == 0 else 64} if scheme == "int8" else {}
            stored, decoded[key] = quantised(key.removesuffix(".weight"), state[key], scheme, **group)
            tensors |= having(stored, "" if scheme == "int8" else "(?<!comfy_quant)$")
    if scheme == "Q8_0":
        path = tmp_path / "distilled.gguf"
        write_gguf(path, {key.removeprefix(DIT): x.numpy() if torch.is_tensor(x) else x for key, x in tensors.items()})
    else:
        path = write(tmp_path / "distilled.safetensors", tensors, metadata={"model_version": "2.5.0"})
    model = Ltx2Model(str(tmp_path), {"transformer": path})
    reference = Ltx2Model(str(tmp_path), {"transformer": write(tmp_path / "decoded.safetensors", decoded)})
    for ours, theirs in (
        (model.transformer[1], reference.transformer[1]),
        (model.connectors[1], reference.connectors[1]),
    ):
        for key in theirs.shapes:
            torch.testing.assert_close(ours.read(key, CPU).float(), theirs.read(key, CPU), rtol=1e-5, atol=1e-6)
    encodings = model.transformer[1].encodings
    assert len(encodings) == 40 and not having(encodings, r"blocks\.2")
    assert {x.format for x in encodings.values()} == {None if scheme == "Q8_0" else Format(scheme)}
    if scheme == "nvfp4":
        oldest = write(tmp_path / "oldest.safetensors", tensors, metadata={"config": "{}"})  # as 2.0's
        assert Ltx2Model(None, {"transformer": oldest}).transformer[1].encodings == encodings
        with pytest.raises(InputError, match="nothing to say how"):
            Ltx2Model(None, {"transformer": write(tmp_path / "others.safetensors", tensors)}).transformer  # noqa: B018


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("LTX-2.5-22b-DEV-transformer", "dev"),
        ("ltx25_distill_q8", "distilled"),
        ("ltx-2.5-dev-distilled-blend", None),
        ("dev/developed", None),
    ],
)
def test_only_a_files_own_name_tells_dev_from_distilled(ltx2_folder, tmp_path, name, recipe):
    path = write(tmp_path / f"{name}.safetensors", states_of(ltx2_folder("2.5"))["transformer"])
    assert Ltx2Model(None, {"transformer": path}).recipe == recipe


def test_a_folder_with_both_transformers_takes_the_recipes(ltx2_folder, tmp_path):
    folder = shutil.copytree(ltx2_folder("2.5"), tmp_path / "both")
    ltx2_models.tiny_scheduler(distilled=False).save_pretrained(folder / "scheduler")
    assert Ltx2Model(str(folder), {}).recipe == "dev"
    shutil.copytree(folder / "transformer", folder / "transformer_full")
    model = Ltx2Model(str(folder), {})
    for asked, name in (None, "transformer"), ("dev", "transformer_full"), ("distilled", "transformer"):
        chosen = model.for_recipe(asked)
        assert (chosen.recipe, Path(chosen.facts["transformer"]).name) == (asked or "distilled", name)
        assert model.recipe == "distilled" and chosen.audio_vae is model.audio_vae


def test_another_versions_file_is_noticed(crowded):
    names = {"transformer": Path(TRANSFORMER), "audio_vae": Path("LTX23_audio_vae.safetensors")}
    model = Ltx2Model(str(crowded), names)
    assert model.transformer and model.audio_vae and model.vocoder
    assert ["seems to be for LTX-2.3" in notice and "--audio-vae" in notice for notice in model.notices] == [True]


@pytest.mark.parametrize(
    ("component", "file", "cause"),
    [
        ("vae", "vae/LTX2_video_vae", "cannot decode the latents of LTX-2.5"),
        ("vae", "vae/ltx-2.5-video-vae-bf16", "pass it as --diffusion-vae"),
        ("vae", "vae/minimax_h3_video_vae", "H3's full VAE, and the model is LTX-2"),
        ("audio_vae", "vae/LTX23_video_vae", "pass it as --vae, not as --audio-vae"),
        ("upsampler", "latent_upscale_models/ltx-2.5-temporal", "does not double"),
        ("upsampler", "latent_upscale_models/ltx-2.5-x1.5", "does not double"),
        ("connectors", "text_encoders/ltx-2-19b-embeddings_connector", "another version"),
        ("connectors", "vae/LTX23_audio_vae", "pass it as --audio-vae, not as --connectors"),
        ("text_encoder", "text_encoders/ltx-2.3_text_projection", "pass it as --connectors"),
    ],
)
def test_a_wrong_file_is_named(crowded, component, file, cause):
    model = Ltx2Model(str(crowded), {"transformer": Path(TRANSFORMER), component: crowded / f"{file}.safetensors"})
    with pytest.raises(InputError, match=cause):
        assert model.transformer and (model.decoder("full") if component == "vae" else getattr(model, component))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{DIT}transformer_blocks.1.attn2.to_k.bias": None}, "no tensor"),
        ({f"{DIT}transformer_blocks.1.ref_attn.weight": torch.ones(2)}, "would ignore"),
        ({f"{DIT}transformer_blocks.9999.scale_shift_table": torch.ones(2)}, "transformer_blocks.3."),
    ],
)
def test_a_look_alike(ltx2_folder, tmp_path, changes, cause):
    state = {key: x for key, x in (states_of(ltx2_folder("2.5"))["transformer"] | changes).items() if x is not None}
    with pytest.raises(InputError, match=cause):
        assert Ltx2Model(None, {"transformer": write(tmp_path / "alike.safetensors", state)}).transformer


@pytest.mark.parametrize("config", ['{"transformer": {"rope_type": "interleaved"}}', "[1]", "{"])
def test_metadata_that_h3gen_cannot_follow(ltx2_folder, tmp_path, config):
    path = write(
        tmp_path / "ltx.safetensors", states_of(ltx2_folder("2.5"))["transformer"], metadata={"config": config}
    )
    with pytest.raises(InputError, match=r"rope_type|config of"):
        assert Ltx2Model(None, {"transformer": path}).transformer
