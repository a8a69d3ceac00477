"""Every name that the manual shows. A name is added here on purpose, and is never taken out."""

import importlib
import tomllib
from dataclasses import fields
from inspect import signature
from pathlib import Path

import pytest
import typer

from h3gen.attention import Attention, SparsePolicy, switch_attention
from h3gen.attention.methods import PROVIDERS
from h3gen.cli import convert
from h3gen.cli.app import app
from h3gen.engine import swap_linears
from h3gen.pipelines import Latents, Pipeline, Request, Result, load, repeat, request
from h3gen.pipelines.delivery import FITS
from h3gen.pipelines.editing.flags import STREAMS
from h3gen.pipelines.models.download import COMPONENTS, TASKS
from h3gen.pipelines.models.registry import family_named
from h3gen.pipelines.outputs.destination import FILE_KINDS
from h3gen.server import body
from h3gen.server.api import Access, make_app
from h3gen.server.jobs import Jobs
from h3gen.vae import VideoDecoder, load_decoder
from h3gen.vae.options import DECODER_PRECISIONS, DECODERS

from ..comfyui import conftest  # noqa: F401 (it installs ComfyUI's stand-ins)
from ..comfyui.test_pack import SCHEMAS

DECODING = """--model --device --max-vram --precision --decoder-precision --vae --fast-vae --diffusion-vae --preview-vae
    --audio-vae"""
SETTINGS = f"""{DECODING} --transformer --qkv-layout --text-encoder --tokenizer --connectors --upsampler --lora --size
    --frames --seconds --steps --attention --tau --dense-steps --dense-layers --step-cache --decoder --min-psnr-full
    --sampler --shift --audio-shift --recipe --stages --fps --negative-prompt --guidance --audio-guidance --stg
    --modality-guidance --distilled-lora --compat --aspect --fit --trim --crf --embed-settings --rewrite --rewriter
    --rewriter-adapter --sparsity --reference-size --route-references"""
CLIP = f"""{SETTINGS} --prompt --prompt-file --seed --first-frame --last-frame --reference -o --output --save-latents
    --init --strength --retake --mask --keep --audio --extend --guide --upscale --regenerate --from --without"""
COMMANDS = {
    "generate": f"{CLIP} --preview --takes --report",
    "upscale": f"draft {CLIP} --preview --takes --report",
    "batch": f"jobs {CLIP} --preview --takes --report",
    "plan": f"{CLIP} --preview --json",
    "profile": f"{CLIP} --min-psnr --repeat --latent-only --kernels --layers --trace --json --report",
    "serve": f"{SETTINGS} --host --port --api-key --folder --media-folder --max-queue --max-body --allow-origin",
    "decode": f"latents {DECODING} -o --output --decoder --min-psnr-full --crf",
    "rewrite": CLIP.replace("-o --output --save-latents", ""),
    "finetune": "pairs -o --output --rewriter --steps --seed --learning-rate --attention --device --json",
    "info": "file --json",
    "validate-vae": f"latents {DECODING} --repeat --min-psnr --min-psnr-full --json --report",
    "compare": "a b --min-psnr --json --report",
    "doctor": "--device --json",
    "download": """--model --task --recipe --only --to --transformer --text-encoder --vae --audio-vae --fast-vae
        --connectors --upsampler --distilled-lora --dry-run --yes --json""",
    "convert": """latents -o --output --model --transformer --qkv-layout --text-encoder --connectors --recipe
        --component --precision --device""",
}
ROUTES = {
    "GET /health": [],
    "GET /v1/models": [],
    "GET /v1/models/{name}": [],
    "POST /v1/videos": [],
    "POST /v1/videos/sync": [],
    "GET /v1/videos": ["after", "limit", "order"],
    "GET /v1/videos/{video_id}": [],
    "DELETE /v1/videos/{video_id}": [],
    "GET /v1/videos/{video_id}/content": ["variant"],
    "GET /v1/videos/{video_id}/record": ["variant"],
}
FIELDS = """prompt model task seed n size width height seconds num_frames fps num_inference_steps flow_shift
    audio_flow_shift target conditions input_reference extra_params negative_prompt user aspect_ratio short_edge
    num_outputs_per_prompt guidance_scale attention quality lora generate_sound start_time_seconds input_references
    image_reference video_reference audio_reference"""
REQUEST = """prompt seed size frames seconds steps first_frame last_frame loras recipe attention tau sparsity
    dense_steps dense_layers step_cache decoder min_psnr_full rewrite rewriter rewriter_adapter init strength retake
    mask keep audio extend guides upscale aspect fit trim crf embed_settings regenerate references reference_size
    route_references sampler shift audio_shift stages fps negative_prompt guidance audio_guidance stg modality_guidance
    distilled_lora compat"""
LOAD = """model transformer text_encoder tokenizer connectors upsampler vae fast_vae diffusion_vae preview_vae audio_vae
    qkv_layout precision decoder_precision device max_vram distributed keep_text_encoder"""
OUTPUTS = "output save_latents preview keep_frames progress"
EXPORTS = {
    "pipelines": "load repeat Pipeline Request Result Latents",
    "attention": "Attention SparsePolicy switch_attention",
    "vae": "load_decoder VideoDecoder",
    "engine": "InputError RunError swap_linears",
    "cli": "main",
}
NODES = {  # a saved workflow holds the widgets' values by position
    "H3GenAccelerate": "model attention precision tau dense_steps dense_layers sparsity",
    "H3GenReport": "model samples",
    "H3GenFastVAEDecode": "samples vae fast_vae mode",
    "H3GenCompare": "a b",
}


def test_the_commands_and_their_flags():
    commands = typer.main.get_command(app).commands
    flags = {name: {word for flag in command.params for word in flag.opts} for name, command in commands.items()}
    assert flags == {name: set(words.split()) for name, words in COMMANDS.items()}


def test_the_routes_and_their_queries(tmp_path):
    app = make_app(Jobs(tmp_path, 1, print), None, Access(None, loopback=True), 0)
    routes = {
        f"{method.upper()} {path}": [x["name"] for x in route.get("parameters", []) if x["in"] == "query"]
        for path, methods in app.openapi()["paths"].items()
        for method, route in methods.items()
    }
    assert routes == ROUTES


@pytest.mark.parametrize(
    ("names", "released"),
    [
        (PROVIDERS["dense"], "sdpa cudnn fa2 fa3 fa4 xformers"),
        (PROVIDERS["sage"], "h3gen triton kitchen sageattention torch"),
        (PROVIDERS["sparse"], "h3gen triton kitchen torch"),
        (PROVIDERS["vsa"], "h3gen triton torch"),
        (PROVIDERS["sla"], "h3gen triton torch"),
        (request.PRECISIONS, "auto mxfp8 mxfp8-emulated nvfp4 nvfp4-emulated fp8 int8 bf16 fp32"),
        (request.SAMPLERS, "euler res_multistep"),
        (request.RECIPES, "distilled dev"),
        (request.H3_RECIPES, "fasth3-v1 fasth3-v2"),
        (request.ROUTINGS, "off queries all"),
        (request.REFERENCE_SIZES, "match model"),
        (request.COMPATS, "diffusers"),
        (request.QKV_ORDERS, "stacked interleaved"),
        (FITS, "crop stretch stretch,crop"),
        (STREAMS, "video audio"),
        (FILE_KINDS, ".mp4 .mov .mkv .gif .npy"),
        (
            family_named("h3").built_in,
            "demo synthetic synthetic:h3 synthetic:fasth3 synthetic:tiny synthetic:tiny-fasth3",
        ),
        (family_named("ltx2").built_in, "synthetic:ltx2"),
        (DECODERS, "full fast fast-ref preview auto diffusion"),
        (DECODER_PRECISIONS, "auto fp32 bf16 fp16 int8 fp8 quack"),
        (convert.FORMATS, "auto int8 fp8 mxfp8 nf4"),
        (convert.COMPONENTS, "transformer text-encoder"),
        (TASKS, "t2va fl2va ref2va"),
        (
            COMPONENTS,
            "transformer text_encoder tokenizer vae audio_vae connectors upsampler diffusion_vae preview_vae "
            "distilled_lora time_embedder regenerate",
        ),
        (body.Body.model_fields, FIELDS),
        (body.Target.model_fields, "short_edge aspect_ratio duration_seconds"),
        (body.Condition.model_fields, "uri type role frame_index start_time_seconds"),
        (body.ExtraParams.model_fields, "task duration audio_flow_shift frame_indices short_edge aspect_ratio"),
        (body.Lora.model_fields, "name path scale"),
    ],
)
def test_the_choices_of_flags_and_the_fields_of_a_body(names, released):
    assert set(names) >= set(released.split())


def test_the_python_packages_and_classes():
    for name, released in EXPORTS.items():
        assert set(importlib.import_module(f"h3gen.{name}").__all__) == set(released.split())
    for thing, released in [
        (Pipeline, "generate plan decode validate_vae close"),
        (Result(**{x.name: None for x in fields(Result)}), "frames fps sound sample_rate latents record"),
        (Latents(video=None), "video audio family version request origin save load"),
        (Attention(device="cpu"), "method provider policy calls density notices timed"),
        (SparsePolicy, "tau_at method_at"),
        (VideoDecoder, "stream report"),
    ]:
        assert set(dir(thing)) >= set(released.split())


@pytest.mark.parametrize(
    ("function", "released"),
    [
        (load, LOAD),
        (Request, REQUEST),
        (repeat, f"source pipeline {OUTPUTS}"),
        (Pipeline.generate, f"request {OUTPUTS}"),
        (Pipeline.decode, "latents decoder min_psnr_full crf output keep_frames progress"),
        (Pipeline.validate_vae, "latents repeat min_psnr min_psnr_full progress"),
        (Pipeline.plan, "request preview"),
        (Attention, "device head_size dtype policy"),
        (Attention.__call__, "q k v prefix sinks step layer"),
        (SparsePolicy, "tau tau_rise dense_steps dense_layers sparsity reference_sparsity"),
        (switch_attention, "model spec tau prefix min_rows"),
        (swap_linears, "model precision min_width skip device"),
        (load_decoder, "name weights family precision device latents_mean latents_std"),
        (VideoDecoder.__call__, "latent seed"),
        (VideoDecoder.stream, "latent seed"),
    ],
    ids=lambda x: getattr(x, "__qualname__", ""),
)
def test_the_python_arguments(function, released):
    assert set(signature(function).parameters) >= set(released.split())


def test_the_nodes_their_inputs_and_their_choices():
    inputs = {name: {x.id: x for x in schema.inputs} for name, schema in SCHEMAS.items()}
    assert {name: " ".join(its) for name, its in inputs.items()} == NODES
    for node, name, released in [
        ("H3GenAccelerate", "attention", "sage sparse dense vsa sla"),
        ("H3GenAccelerate", "precision", "auto int8 fp8 mxfp8 nvfp4 bf16 fp32"),
        ("H3GenFastVAEDecode", "mode", "auto fast ref"),
    ]:
        assert set(inputs[node][name].options) >= set(released.split())


def test_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    released = {"bitsandbytes", "fa2", "fa4", "finetune", "kitchen", "quack", "sageattention", "xformers"}
    assert project["optional-dependencies"].keys() >= released
