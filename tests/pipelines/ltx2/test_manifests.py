"""LTX-2's released headers, with no data behind them, map with no tensor missing or left over."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch

from h3gen.engine.weights.keymap import stored_shapes
from h3gen.pipelines.ltx2 import checkpoint
from h3gen.pipelines.ltx2.config import Ltx2Config
from h3gen.pipelines.ltx2.model import Ltx2Model
from h3gen.vae.ltx2.config import ConvConfig

from ...headers import write_hollow
from ...layouts import write
from ...ltx2_layouts import having, official, split, whole
from ...ltx2_models import with_defaults

pytestmark = pytest.mark.usefixtures("no_model")

TRANSFORMER = "diffusion_models/ltx-2.5-22b-distilled-transformer-{}.safetensors"
FILES = {
    "vae": "vae/ltx-2.5-video-vae-conv-bf16.safetensors",
    "diffusion_vae": "vae/ltx-2.5-video-vae-bf16.safetensors",
    "audio_vae": "vae/ltx-2.5-audio-vae-bf16.safetensors",
    "upsampler": "latent_upscale_models/ltx-2.5-latent-spatial-upscaler-x2-bf16-1.0.safetensors",
}
CLASSES = {"connectors": "LTX2TextConnectors", "audio_vae": "AutoencoderKLLTX2Audio"}
CLASSES |= {"latent_upsampler": "LTX2LatentUpsamplerModel"}
CONVROT = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}).encode()


def expanded(listing):
    """Expand a manifest's names, in which {0..47} stands for every index."""
    out = {}
    for key, entry in listing.items():
        if found := re.search(r"\{(\d+)\.\.(\d+)\}", key):
            numbers = range(int(found[1]), int(found[2]) + 1)
            out |= expanded({key.replace(found[0], str(n), 1): entry for n in numbers})
        else:
            out[key] = entry
    return out


@pytest.fixture(scope="module")
def manifest(test_data):
    return cache(lambda name: json.loads((test_data / f"manifests/ltx2/ltx-{name}.json").read_text()))


@pytest.fixture(scope="module")
def shapes(manifest):
    def of(version):
        listings = {"vocoder": manifest("2.3.diffusers_shapes")["vocoder"]} | manifest(f"{version}.diffusers_shapes")
        return {name: {key: tuple(x) for key, x in expanded(listing).items()} for name, listing in listings.items()}

    return cache(of)


def official_states(shapes):
    return {
        name: official(name, {key: torch.empty(shape, device="meta") for key, shape in listing.items()})
        for name, listing in shapes.items()
    }


def entries(state):
    return {key: {"dtype": "BF16", "shape": list(getattr(x, "shape", x))} for key, x in state.items()}


def check(model, version, shapes, configs):
    """Every tensor is there, and each config builds what the released one does."""
    config, weights = model.transformer
    assert model.version == version and config == Ltx2Config.from_diffusers(configs["transformer"])
    assert stored_shapes(weights.shapes, checkpoint.in_diffusers) == shapes["transformer"]
    components = {"connectors": model.connectors, "vocoder": model.vocoder, "latent_upsampler": model.upsampler}
    assert all(component[1].shapes == shapes[name] for name, component in components.items())
    assert model.audio_vae[1].shapes == having(shapes["audio_vae"], "^(?!encoder)")
    assert model.audio_encoder[1].shapes == having(shapes["audio_vae"], "^(?!decoder)")
    assert {**model.video_encoder[1].shapes, **model.decoder("full").weights.shapes} == shapes["vae"]
    assert model.decoder("full").config == ConvConfig.from_diffusers(configs["vae"])
    classes = CLASSES | {"vocoder": "LTX2Vocoder" if version == "2.0" else "LTX2VocoderWithBWE"}
    for name, (config, _) in (components | {"audio_vae": model.audio_vae}).items():
        read = with_defaults(classes[name], config)
        assert json.loads(json.dumps({key: read[key] for key in configs[name]})) == configs[name]
    if version == "2.5":
        decoder = model.decoder("diffusion")
        assert decoder.weights.shapes == shapes["diffusion_decoder"]
        assert decoder.config == type(decoder.config).from_diffusers(configs["diffusion_decoder"])
    assert not model.notices


@pytest.mark.parametrize("version", ["2.0", "2.3", "2.5"])
def test_diffusers_folders(manifest, shapes, tmp_path, version):
    configs = manifest(f"{version}.diffusers_configs")
    for name, listing in shapes(version).items():
        write_hollow(tmp_path / name / "diffusion_pytorch_model.safetensors", entries(listing))
        write(tmp_path / name / "config.json", configs[name])
    check(Ltx2Model(str(tmp_path), {}), version, shapes(version), configs)


@pytest.mark.parametrize("version", ["2.0", "2.3"])
def test_single_files(manifest, shapes, tmp_path, version):
    states, metadata = official_states(shapes(version)), {"config": json.dumps(manifest(f"{version}.wan2gp_config"))}
    write_hollow(tmp_path / "ltx.safetensors", entries(whole(states)), metadata=metadata)
    write_hollow(tmp_path / "up.safetensors", entries(states["latent_upsampler"]))
    model = Ltx2Model(None, {"transformer": tmp_path / "ltx.safetensors", "upsampler": tmp_path / "up.safetensors"})
    check(model, version, shapes(version), manifest(f"{version}.diffusers_configs"))


@pytest.fixture
def released(manifest, tmp_path):
    """Writes a file of 2.5 with its real metadata, having held its tensors to the real header's totals."""

    def write_file(name, tensors, contents=None):
        summary, elements = manifest("2.5.file_headers")[name], Counter()
        for entry in tensors.values():
            elements[entry["dtype"]] += math.prod(entry["shape"])
        assert (len(tensors), elements) == (summary["tensors"], summary["elements_by_dtype"])
        write_hollow(
            tmp_path / name, tensors, contents, summary["metadata"] | {"config": json.dumps(summary["config"])}
        )
        return tmp_path / name

    return write_file


@pytest.fixture
def transformer(manifest):
    listing = expanded(manifest("2.5.official_transformer_shapes"))
    return {key: {"dtype": dtype, "shape": shape} for key, (dtype, *shape) in listing.items()}


def test_split_files(manifest, shapes, released, transformer, tmp_path):
    states = official_states(shapes("2.5"))
    files = split(states) | {"upsampler": states["latent_upsampler"]}
    assert transformer.keys() == files["transformer"].keys()
    released(TRANSFORMER.format("bf16"), transformer)
    for component, name in FILES.items():
        released(name, entries(files[component]))
    write_hollow(tmp_path / "text_encoders/projection.safetensors", entries(files["projection"]))
    model = Ltx2Model(str(tmp_path), {})
    check(model, "2.5", shapes("2.5"), manifest("2.5.diffusers_configs"))
    assert (model.recipe, model.gemma_version) == ("distilled", "gemma4-12b-ltx-v1")


def large_linears(transformer):
    return list(having(transformer, r"blocks\.\d+\..*\.(to_[qkv]|to_out\.0|proj|net\.2)\.weight"))


def test_the_nvfp4_transformer(released, transformer):
    del transformer["model.diffusion_model.keyframes_abs_pos_embedding"]
    for key in large_linears(having(transformer, r"transformer_blocks\.([0-3]?\d|4[01])\.")):
        (rows, columns), scalar = transformer[key]["shape"], {"dtype": "F32", "shape": []}
        transformer[key] = {"dtype": "U8", "shape": [rows, columns // 2]}
        transformer[f"{key}_scale"] = {"dtype": "F8_E4M3", "shape": [rows, columns // 16]}
        transformer |= {f"{key}_scale_2": scalar, key.replace("weight", "input_scale"): scalar}
    model = Ltx2Model(None, {"transformer": released(TRANSFORMER.format("nvfp4"), transformer)})
    config, weights = model.transformer
    assert (model.version, config) == ("2.5", replace(Ltx2Config(), keyframes=False))
    assert Counter(encoding.name for encoding in weights.encodings.values()) == {"nvfp4": 42 * 20}


def test_the_int8_transformer(released, transformer):
    markers = {}
    for key in large_linears(transformer):
        transformer[key]["dtype"], marker = "I8", key.replace("weight", "comfy_quant")
        transformer[f"{key}_scale"] = {"dtype": "F32", "shape": [transformer[key]["shape"][0], 1]}
        transformer[marker], markers[marker] = {"dtype": "U8", "shape": [len(CONVROT)]}, CONVROT
    path = released(TRANSFORMER.format("comfy-int8-convrot"), transformer, markers)
    config, weights = Ltx2Model(None, {"transformer": path}).transformer
    assert config == Ltx2Config()
    assert Counter(encoding.name for encoding in weights.encodings.values()) == {"int8": 48 * 20}


def test_the_synthetic_model_has_the_released_sizes(manifest, shapes):
    check(Ltx2Model("synthetic:ltx2", {}), "2.5", shapes("2.5"), manifest("2.5.diffusers_configs"))
