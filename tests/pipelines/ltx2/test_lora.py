import functools
import json
import math
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine.errors import InputError
from h3gen.engine.numerics import relative_error
from h3gen.pipelines import Request, load
from h3gen.pipelines.ltx2.lora import open_loras
from h3gen.pipelines.ltx2.model import Ltx2Model
from h3gen.pipelines.request import LoraSpec

from ...headers import write_hollow
from ...ltx2_models import save, tiny_components

SMALL = Request(prompt="a red fox", seed=3, size=(64, 64), frames=9, stages=2)
STRENGTH = 0.7
OFFICIAL = {
    r"^(audio_)?proj_in": r"\1patchify_proj",
    r"^(audio_)?time_embed": r"\1adaln_single",
    r"prompt_adaln": "prompt_adaln_single",
    r"av_cross_attn_(\w+_scale_shift)": r"av_ca_\1_adaln_single",
    r"av_cross_attn_\w+_(\w2\w_gate)": r"av_ca_\1_adaln_single",
    r"_connector.transformer_blocks": "_embeddings_connector.transformer_1d_blocks",
    r"(\w*)text_proj_in": r"text_embedding_projection.\1aggregate_embed",
}


def official(name):
    for ours, theirs in OFFICIAL.items():
        name = re.sub(ours, theirs, name)
    return name


def spelled(lora, style):
    """Spell a LoRA in one trainer's style. kohya's and musubi's have an alpha of twice the rank."""
    for (component, name), (a, b) in lora.items():
        if style in ("kohya", "musubi"):
            name = ("lora_unet_model_" if style == "musubi" else "lora_unet_") + official(name).replace(".", "_")
            yield from {f"{name}.lora_down.weight": a, f"{name}.lora_up.weight": b / 2}.items()
            yield f"{name}.alpha", torch.tensor(2.0 * len(a))
            continue
        prefix = "" if "text_proj_in" in name else "diffusion_model."
        name = f"{component}.{name}" if style == "diffusers" else prefix + official(name)
        yield from {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}.items()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A LoRA of mixed ranks on every linear, and the latents of a model into which it was merged."""

    @functools.cache
    def make(version):
        components, lora = tiny_components(version), {}
        for component in ("transformer", "connectors"):
            for name, module in components[component].named_modules():
                if isinstance(module, torch.nn.Linear):
                    (n, k), rank = module.weight.shape, 2 + len(lora) % 3
                    a, b = lora[component, name] = torch.randn(rank, k) / k**0.5, torch.randn(n, rank) / 20
                    module.weight.data += STRENGTH * b @ a
        return lora, generate(save(components, tmp_path_factory.mktemp("merged")), SMALL).latents

    return make


def generate(folder, request):
    return load(folder, device="cpu").generate(request)


def distance(latents, others):
    return max(relative_error(latents.video, others.video), relative_error(latents.audio, others.audio))


@pytest.mark.parametrize(
    ("version", "style"), [("2.5", "comfyui"), ("2.5", "diffusers"), ("2.0", "kohya"), ("2.0", "musubi")]
)
def test_each_style_is_the_merged_model(trained, ltx2_folder, tmp_path, version, style):
    (lora, expected), file = trained(version), tmp_path / "lora.safetensors"
    save_file(dict(spelled(lora, style)), file, {"lora_alpha": "450", "lora_rank": "450"})
    base = generate(ltx2_folder(version), SMALL)  # whose text is then in the cache
    result = generate(ltx2_folder(version), replace(SMALL, loras=[f"{file}:{STRENGTH}"]))
    assert distance(result.latents, expected) < 1e-4 < 0.02 < distance(base.latents, expected)
    (record,) = result.record["loras"]
    assert (record["style"], record["modules"]) == (style.replace("musubi", "kohya"), len(lora))


def test_a_lora_of_the_transformer_alone_keeps_the_cached_text_and_states_its_version(ltx2_folder, tmp_path):
    lora = {("transformer", "transformer_blocks.0.attn2.to_v"): (torch.randn(2, 256), torch.randn(256, 2))}
    save_file(dict(spelled(lora, "comfyui")), file := tmp_path / "lora.safetensors", {"model_version": "2.3.0"})
    pipeline, request = load(ltx2_folder("2.5"), device="cpu"), replace(SMALL, stages=1)
    base, changed = pipeline.generate(request), pipeline.generate(replace(request, loras=[file]))
    assert changed.record["text"]["cached"] and distance(changed.latents, base.latents) > 0.01
    assert any("made for LTX-2.3" in warning for warning in changed.record["warnings"])


@pytest.mark.parametrize(
    ("name", "columns", "cause"),
    [("blocks.0.attn.qkv_proj", 256, "would go unused"), ("transformer_blocks.0.attn1.to_k", 128, "another model")],
)
def test_another_models_lora_is_refused(ltx2_folder, tmp_path, name, columns, cause):
    lora = {("transformer", name): (torch.randn(2, columns), torch.randn(256, 2))}
    save_file(dict(spelled(lora, "comfyui")), file := tmp_path / "lora.safetensors")
    with pytest.raises(InputError, match=f"{cause}.*LTX-2"):
        open_loras([LoraSpec(file)], Ltx2Model(str(ltx2_folder("2.5")), {}))


def test_the_released_distilled_lora_reaches_every_linear(test_data, tmp_path):
    headers = json.loads((test_data / "manifests/ltx2/ltx-2.5.file_headers.json").read_text())
    real = headers["loras/ltx-2.5-22b-distilled-lora-450-bf16.safetensors"]
    listed = json.loads((test_data / "manifests/ltx2/ltx-2.5.official_transformer_shapes.json").read_text())
    shapes = {}
    for key, (_, *shape) in listed.items():
        if key.endswith(".weight") and len(shape) == 2 and "connector" not in key:
            first, last = map(int, span.groups()) if (span := re.search(r"\{(\d+)\.\.(\d+)\}", key)) else (0, 0)
            for n in range(first, last + 1):
                name, rank = re.sub(r"\{.*\}", str(n), key).removeprefix("model.")[:-7], min(450, *shape)
                shapes |= {f"{name}.lora_A.weight": (rank, shape[1]), f"{name}.lora_B.weight": (shape[0], rank)}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (real["tensors"], real["elements_by_dtype"]["BF16"])
    write_hollow(file := tmp_path / "lora.safetensors", {k: {"dtype": "BF16", "shape": x} for k, x in shapes.items()})
    model = Ltx2Model("synthetic:ltx2", {})
    loras, weights = open_loras([LoraSpec(file)], model), model.transformer[1]
    for key, shape in weights.shapes.items():
        assert loras.changes(key) == (key.endswith(".weight") and len(shape) == 2)
