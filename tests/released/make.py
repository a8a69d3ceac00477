"""Add this release's archive: `python -m tests.released.make`. Those of earlier releases are never made again."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import sys
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import httpx2
import numpy as np
from diffusers import MiniMaxH3Transformer3DModel
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.server_load import SMALL, serving
from h3gen.cli import main
from h3gen.pipelines import load
from h3gen.pipelines.h3.synthetic import TINY

from ..media import footage, pattern, picture, tones
from ..pipelines.rewriting.conftest import SUBJECTS, TEMPLATE, save_pairs
from .models import save_models, settled, settled_tensor

SOUND_STRIDE = 16
EXACT = "--precision=fp32", "--device=cpu"
CLIP = "--prompt=a red fox", "--seed=1", "--size=32x32", "--frames=5", "--steps=2", *EXACT
CHANGE = "--prompt=a red fox", "--seed=2", "--steps=2", *EXACT  # its source clip sets the size


def h3gen(*words):
    assert main(words) == 0


def command(file, *words):
    """Run a command, and store it, so that a later release's tests need no part of this script."""
    Path(file).write_text(shlex.join(words))
    h3gen(*words)


def run(name, *words, start=CLIP):
    h3gen(*start, *words, f"--save-latents=kept/{name}.latents", f"--output={name}.npy")
    for record in Path().glob("*.npy.json"):  # one for each take
        record.rename(f"kept/{record.name.replace('.npy', '')}")


def decoded(model):
    run(model, f"--model={model}")
    clip = load(model, device="cpu").decode(f"kept/{model}.latents")
    np.savez(f"kept/{model}.npz", frames=clip.frames, sound=clip.sound[:, ::SOUND_STRIDE])
    h3gen("convert", f"kept/{model}.latents", f"--output=kept/comfyui/{model}.latent")


def converted(model, component, source, precision, *words):
    name = f"{model}-{component}-{precision}" + ("-fasth3" if words else "")
    file = f"kept/{name}.safetensors"
    conversion = f"--model={model}", f"--{component}={source}", f"--precision={precision}", f"--output={file}"
    h3gen("convert", *conversion, *words, "--device=cpu")
    run(name, f"--model={model}", f"--{component}={file}")


def conversions():
    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "hidden_size": 32, "ffn_dim": 32, "text_dim": 32}
    sizes |= {"num_layers": 1, "num_refiner_layers": 1, "rope_freq_dim": 4}
    sizes |= {"freq_dim": 8, "time_embed_hidden_dim": 8, "time_embed_dim": 8}
    settled(MiniMaxH3Transformer3DModel(**sizes)).bfloat16().save_pretrained("small")
    for precision in "int8", "fp8", "mxfp8", "nf4":
        converted("h3", "transformer", "small", precision)

    weights = shutil.copytree("small", Path("gated")) / "diffusion_pytorch_model.safetensors"
    gate = {"transformer_blocks.0.attn.to_gate_compress.weight": settled_tensor("gate", (32, 32)).bfloat16()}
    save_file(load_file(Path("small", weights.name)) | gate, weights)
    converted("h3", "transformer", "gated", "int8", "--recipe=fasth3-v2")

    qwen = load_file("h3/text_encoder/model.safetensors")
    kept = {key: x.sign().bfloat16() / 4 for key, x in qwen.items() if ".layers.0." in key or "embed_tokens" in key}
    save_file(kept, "qwen.safetensors")
    converted("h3", "text-encoder", "qwen.safetensors", "int8")
    converted("ltx2", "transformer", "ltx2/transformer", "fp8")
    converted("ltx2", "text-encoder", "ltx2/text_encoder", "nf4")


def inputs():
    """The user's own files, in formats that every version of a library reads alike."""
    picture("kept/inputs/wide.png", 64, 32)
    picture("kept/inputs/tall.png", 32, 64, 1)
    Image.fromarray(np.tile(np.repeat(np.uint8([255, 0]), 32), (32, 1))).save("kept/inputs/mask.png")
    np.save("kept/inputs/footage.npy", np.stack([pattern(64, 32, phase) for phase in range(5)]))
    footage("kept/inputs/voice.wav", sound=tones(32000, 0.25, 2))
    factors = {"lora_A": (2, 64), "lora_B": (256, 2)}
    lora = {f"transformer_blocks.0.attn.to_q.{x}.weight": settled_tensor(x, shape) for x, shape in factors.items()}
    save_file(lora, "kept/inputs/ink.safetensors")
    upscaler = {key: settled_tensor(key, shape) for key, shape in TINY.upscaler.shapes().items()}
    save_file(upscaler, "kept/inputs/upscaler.safetensors")
    defaults = {"size": "64x32", "frames": 22, "steps": 3, "trained_frames": [5, 39], "trained_pixels": [1024, 65536]}
    defaults |= {"reference_edge": 64, "notice": "a model with its own defaults", "vocabulary": ["a", "red", "fox"]}
    Path("kept/inputs/h3gen.json").write_text(json.dumps(defaults))


def features():
    h3, ltx2 = "--model=h3", "--model=ltx2"
    run("take", h3, "--seed=2,3", "--lora=kept/inputs/ink.safetensors:0.5", "--sampler=res_multistep")
    run("keyframes", h3, "--first-frame=kept/inputs/wide.png", "--last-frame=kept/inputs/tall.png")
    references = "--reference=kept/inputs/wide.png", "--reference=kept/inputs/voice.wav", "--reference-size=256"
    sparse = "--attention=sparse", "--dense-steps=0", "--dense-layers=0", "--route-references=all"
    run("references", h3, *references, *sparse)
    run("extended", h3, "--extend=kept/h3.latents", "--frames=17", "--guide=kept/inputs/tall.png@-1", start=CHANGE)
    run("retaken", h3, "--init=kept/extended.latents", "--retake=0.5-0.9", "--keep=audio", start=CHANGE)
    masked = "--init=kept/inputs/footage.npy", "--mask=kept/inputs/mask.png", "--strength=0.6"
    run("masked", h3, *masked, "--audio=kept/inputs/voice.wav", start=CHANGE)
    upsampler = "--upsampler=kept/inputs/upscaler.safetensors"
    run("upscaled", h3, upsampler, "--seed=2", "--steps=2", *EXACT, start=("upscale", "kept/take-2.latents"))
    run("ltx2-extended", ltx2, "--extend=kept/ltx2.latents", "--frames=8", start=CHANGE)
    run("ltx2-upscaled", ltx2, "--seed=2", "--steps=2", *EXACT, start=("upscale", "kept/ltx2.latents"))


def embedded():
    """One frame in each format that can hold settings, parted from its record. Its input lies beside it."""
    words = *CLIP, "--model=h3", "--frames=1", "--trim", "--first-frame=kept/embedded/first.png", "--embed-settings"
    picture("kept/embedded/first.png", 32, 32)
    for suffix in ".mp4", ".mov", ".mkv", ".gif", "":
        h3gen(*words, f"--output=kept/embedded/clip{suffix}", "--save-latents=kept/embedded/made.latents")
        Path(f"kept/embedded/clip{suffix}.json").unlink()


def batch():
    """The model has no files, since a receipt would hash them, and libraries write their versions into theirs."""
    small = {"prompt": "a red fox", "size": "32x32", "frames": 5}
    first = {"output": "kept/batch/first.mp4", "save_latents": "kept/batch/first.latents"}
    jobs = [
        small | first | {"first_frame": "kept/inputs/wide.png"},
        {"prompt": "it runs", "extend": first["save_latents"], "frames": 17, "output": "kept/batch/film.mp4"},
        {"upscale": first["save_latents"], "upsampler": "kept/inputs/upscaler.safetensors", "size": "64x32"},
        small | {"takes": 2, "attention": "sparse"},
    ]
    Path("kept/batch/shots.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    words = "kept/batch/shots.jsonl", f"--model={TINY.name}", "--steps=1", *EXACT, "--output=kept/batch/shot.mp4"
    command("kept/batch/command.txt", "batch", *words)


def served():
    """A finished job, and one with an upload that the server was killed on."""
    with (
        serving(f"--model={TINY.name}", "--device=cpu", "--folder=kept/videos") as server,
        httpx2.Client(base_url=server.url, trust_env=False, timeout=300) as http,
    ):
        http.post("/v1/videos/sync", json=SMALL | {"prompt": "a red fox"}).raise_for_status()
        upload = {"input_reference": Path("kept/inputs/wide.png").read_bytes()}
        job = http.post("/v1/videos", data=SMALL | {"prompt": "it runs", "n": 2}, files=upload).json()["id"]
    Path("kept/videos/server.lock").unlink(missing_ok=True)
    folder = Path("kept/videos", job).rename(Path("kept/queue", job))
    assert json.loads((folder / "job.json").read_text())["status"] == "queued", "it finished too soon; try again"


def save_rewriter(folder):
    """It knows a few whole words, so what it writes passes for sentences. An adapter knows it by its bytes."""
    words = "<eos>", "clay", "fox", "baker", "kazoo", "tabletop", "wobbles.", "squeaks.", "plays."
    tokenizer = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, "clay"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE)
    fast.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    settled(LlamaForCausalLM(LlamaConfig(vocab_size=len(words), **sizes))).save_pretrained(folder)


def finetuned():
    """A finished adapter, a clip that it rewrote, and the same fine-tune killed before its last step."""
    save_rewriter("kept/rewriting/model")
    pairs, rewriter = save_pairs(Path("kept/rewriting/pairs.jsonl"), SUBJECTS[:2]), "--rewriter=kept/rewriting/model"
    words = "finetune", str(pairs), rewriter, "--steps=3", "--learning-rate=0.02", "--device=cpu"
    command("kept/rewriting/finetune.txt", *words, "--output=kept/rewriting/style")
    with patch("h3gen.pipelines.rewriting.finetune._mean_loss", side_effect=KeyboardInterrupt):
        assert main([*words, "--output=kept/rewriting/killed"]) == 130
    shutil.rmtree("kept/rewriting/killed/checkpoints/checkpoint-3")
    outputs = "--save-latents=kept/rewriting/clip.latents", "--output=clip.npy"
    h3gen(*CLIP, "--model=h3", rewriter, "--rewriter-adapter=kept/rewriting/style", *outputs)
    Path("clip.npy.json").rename("kept/rewriting/clip.json")


def reports():
    """h3gen never reads these again, but users' scripts do."""
    for name, *words in [
        ("info", "kept/upscaled.latents"),
        ("plan", *CLIP, "--model=h3"),
        ("profile", *CLIP, f"--model={TINY.name}", "--seed=1,2", "--attention=dense,sage", "--repeat=1"),
        ("compare", "kept/take-2.latents", "kept/take-3.latents"),
        ("validate-vae", "kept/h3.latents", f"--model={TINY.name}", "--repeat=1", "--device=cpu"),
    ]:
        command(f"kept/reports/{name}.txt", name, *words, f"--json=kept/reports/{name}.json")


def write(archive):
    save_models(Path())
    for folder in "batch", "comfyui", "embedded", "inputs", "queue", "reports", "rewriting":
        Path("kept", folder).mkdir(parents=True)
    for model in "h3", "ltx2":
        decoded(model)
    for part in conversions, inputs, features, embedded, batch, served, finetuned, reports:
        part()
    files = sorted(filter(Path.is_file, Path("kept").rglob("*")))
    private = Path(__file__).resolve().parents[2], f"{Path.home()}/", sys.prefix, f'"{socket.gethostname()}"'
    assert [(file, x) for file in files for x in private if os.fsencode(x) in file.read_bytes()] == []
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_LZMA) as packed:
        for file in files:
            packed.write(file)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{version('h3gen')}.zip")
    # 8-bit attention would turn the last bit of another CPU's sums into a whole step, so nothing is rounded.
    unrounded = patch("h3gen.attention.reference.rounding_for", lambda device: None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), unrounded:
        os.environ["H3GEN_CACHE"] = "cache"
        write(archive)
