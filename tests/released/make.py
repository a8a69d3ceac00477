"""Add this release's archive: `python -m tests.released.make`. Those of earlier releases are never made again."""

import contextlib
import os
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import httpx2
import numpy as np
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from benchmarks.server_load import SMALL, serving
from h3gen.cli import main
from h3gen.pipelines import load

from .models import save_models, settled

SOUND_STRIDE = 16
CLIP = "--prompt=a red fox", "--seed=1", "--size=32x32", "--frames=5", "--steps=2", "--precision=fp32", "--device=cpu"


def h3gen(*words):
    assert main(words) == 0


def run(name, *words):
    h3gen(*CLIP, *words, f"--save-latents=kept/{name}.latents", f"--output={name}.npy")
    Path(f"{name}.npy.json").rename(f"kept/{name}.json")


def decoded(model):
    run(model, f"--model={model}")
    clip = load(model, device="cpu").decode(f"kept/{model}.latents")
    np.savez(f"kept/{model}.npz", frames=clip.frames, sound=clip.sound[:, ::SOUND_STRIDE])


def converted(model, component, source, precision):
    name = f"{model}-{component}-{precision}"
    file = f"kept/{name}.safetensors"
    h3gen("convert", f"--model={model}", f"--{component}={source}", f"--precision={precision}", f"--output={file}")
    run(name, f"--model={model}", f"--{component}={file}")


def small_h3_sources():
    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "hidden_size": 32, "ffn_dim": 32, "text_dim": 32}
    sizes |= {"num_layers": 1, "num_refiner_layers": 1, "rope_freq_dim": 4}
    sizes |= {"freq_dim": 8, "time_embed_hidden_dim": 8, "time_embed_dim": 8}
    settled(MiniMaxH3Transformer3DModel(**sizes)).bfloat16().save_pretrained("small")
    qwen = load_file("h3/text_encoder/model.safetensors")
    kept = {key: x.sign().bfloat16() / 4 for key, x in qwen.items() if ".layers.0." in key or "embed_tokens" in key}
    save_file(kept, "qwen.safetensors")


def served():
    with serving("--model=h3", "--device=cpu", "--folder=kept/videos") as server:
        httpx2.post(f"{server.url}/v1/videos/sync", json=SMALL | {"prompt": "a red fox"}, trust_env=False, timeout=300)
    Path("kept/videos/server.lock").unlink(missing_ok=True)


def write(archive):
    save_models(Path())
    Path("kept").mkdir()
    for model in "h3", "ltx2":
        decoded(model)
    small_h3_sources()
    for precision in "int8", "fp8", "mxfp8", "nf4":
        converted("h3", "transformer", "small", precision)
    converted("h3", "text-encoder", "qwen.safetensors", "int8")
    converted("ltx2", "transformer", "ltx2/transformer", "fp8")
    converted("ltx2", "text-encoder", "ltx2/text_encoder", "nf4")
    served()
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_LZMA) as packed:
        for file in sorted(Path("kept").rglob("*")):
            packed.write(file)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{version('h3gen')}.zip")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["H3GEN_CACHE"] = "cache"
        write(archive)
